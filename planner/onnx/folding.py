"""Operators whose inputs are all constants, such as arithmetic on shapes, are run at once."""

import math

import numpy as np

from haloband.planner.errors import RefusedError
from haloband.planner.image import Array
from haloband.planner.onnx.model import Operator

FOLDED = frozenset(
    [
        "Abs",
        "Add",
        "And",
        "Cast",
        "CastLike",
        "Ceil",
        "Clip",
        "Concat",
        "Constant",
        "ConstantOfShape",
        "Div",
        "Equal",
        "Exp",
        "Expand",
        "Flatten",
        "Floor",
        "Gather",
        "Greater",
        "Identity",
        "Less",
        "Log",
        "Max",
        "Min",
        "Mod",
        "Mul",
        "Neg",
        "Not",
        "Or",
        "Pow",
        "Range",
        "Reciprocal",
        "ReduceL2",
        "ReduceMean",
        "ReduceProd",
        "ReduceSum",
        "Relu",
        "Reshape",
        "Round",
        "Shape",
        "Sigmoid",
        "Size",
        "Slice",
        "Softplus",
        "Split",
        "Sqrt",
        "Squeeze",
        "Sub",
        "Tanh",
        "Tile",
        "Transpose",
        "Unsqueeze",
        "Where",
    ]
)
MOST_SAMPLES = 1 << 26
"""In a constant that is made rather than stored."""


def fold(operator: Operator, inputs: list[Array | None], opset: int) -> list[Array]:
    if not operator.proto:
        return [operator.attributes["value"]]
    from onnx import NodeProto, helper
    from onnx.reference import ReferenceEvaluator

    given = {
        name: value
        for name, value in zip(operator.inputs, inputs, strict=True)
        if value is not None
    }
    if _samples(operator.kind, [value for value in inputs if value is not None]) > MOST_SAMPLES:
        raise RefusedError(f"it would make a constant of over {MOST_SAMPLES} samples")
    ends = (
        [helper.make_empty_tensor_value_info(name) for name in names]
        for names in (given, operator.outputs)
    )
    graph = helper.make_graph([NodeProto.FromString(operator.proto)], "constant", *ends)
    with np.errstate(all="ignore"):
        results = ReferenceEvaluator(graph, opsets={"": opset}).run(None, given)
    return [np.asarray(result) for result in results]


def _samples(kind: str, inputs: list[Array]) -> float:
    """A bound on the size of an operator's result, found before it is made."""
    if kind == "ConstantOfShape":
        return float(math.prod(inputs[0].tolist()))
    if kind in ("Expand", "Tile"):
        shape = inputs[1].tolist()
        grown = (
            np.broadcast_shapes(inputs[0].shape, shape)
            if kind == "Expand"
            else [inputs[0].size, *shape]
        )
        return float(math.prod(grown))
    if kind == "Range":
        return abs((float(inputs[1]) - float(inputs[0])) / float(inputs[2]))
    if kind == "Gather":
        return inputs[0].size * inputs[1].size / min(inputs[0].shape)
    if kind in [
        "Add",
        "And",
        "Div",
        "Equal",
        "Greater",
        "Less",
        "Max",
        "Min",
        "Mod",
        "Mul",
        "Or",
        "Pow",
        "Sub",
        "Where",
    ]:
        return math.prod(np.broadcast_shapes(*(value.shape for value in inputs)))
    return sum(value.size for value in inputs)
