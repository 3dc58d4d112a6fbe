"""Operators whose inputs are all constants, such as arithmetic on shapes, are run at once."""

import math

import numpy as np

from haloband.planner.errors import RefusedError
from haloband.planner.image import Array
from haloband.planner.onnx.model import Operator

BROADCASTING = {
    *("Add", "Div", "Max", "Min", "Mod", "Mul", "Pow", "Sub"),
    *("And", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Or", "Where"),
}
FOLDED = {
    *BROADCASTING,
    *("Abs", "Cast", "CastLike", "Ceil", "Clip", "Exp", "Floor", "Identity", "Log", "Neg", "Not"),
    *("Reciprocal", "Relu", "Round", "Sigmoid", "Softplus", "Sqrt", "Tanh"),
    *("Concat", "Expand", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Tile"),
    *("Transpose", "Unsqueeze", "ReduceL2", "ReduceMean", "ReduceProd", "ReduceSum"),
    *("DequantizeLinear", "MatMul", "ReduceMax", "ReduceMin", "Sign"),
    *("Constant", "ConstantOfShape", "Range", "Shape", "Size"),
}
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
    empty = helper.make_empty_tensor_value_info
    sources, results = [empty(name) for name in given], [empty(name) for name in operator.outputs]
    graph = helper.make_graph([NodeProto.FromString(operator.proto)], "constant", sources, results)
    with np.errstate(all="ignore"):
        values = ReferenceEvaluator(graph, opsets={"": opset}).run(None, given)
    return [np.asarray(result) for result in values]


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
        return float(inputs[0].size * inputs[1].size / min(inputs[0].shape))
    if kind == "MatMul":
        return float(inputs[0].size * inputs[1].size / inputs[0].shape[-1] ** 2)
    if kind in BROADCASTING:
        return math.prod(np.broadcast_shapes(*(value.shape for value in inputs)))
    return sum(value.size for value in inputs)
