"""Building the graph of a model for an image of any size."""

import math
from contextlib import suppress
from fractions import Fraction

import numpy as np

from haloband.planner.errors import RefusedError
from haloband.planner.graph import FLOAT32, Node
from haloband.planner.image import Array
from haloband.planner.layers.network import Tensor
from haloband.planner.layers.statistics import is_whole_image
from haloband.planner.onnx import (
    elementwise,
    normalizing,
    rearranging,
    reductions,
    reshaping,
    resizing,
    windows,
)
from haloband.planner.onnx.call import Call, Converter, Pixels, Value
from haloband.planner.onnx.folding import FOLDED, fold
from haloband.planner.onnx.model import Model, Operator
from haloband.planner.ops import Input, MisfitError, Pair, pad
from haloband.planner.ranges import AXES

CONVERTERS: dict[str, Converter] = {
    **windows.CONVERTERS,
    **elementwise.CONVERTERS,
    **reductions.CONVERTERS,
    **normalizing.CONVERTERS,
    **resizing.CONVERTERS,
    **reshaping.CONVERTERS,
    **rearranging.CONVERTERS,
}
MOST_FILLING = 256
"""Rows or columns that may be added to make an image fit a model."""

Values = dict[str, Value]
Varying = dict[str, bool | Array]
"""Whether a value depends on the image's size; for a shape, whether each of its lengths does."""


def check_supported(model: Model) -> None:
    """Refuses a model with an operator that cannot run, whatever the image."""
    varying = {model.input}
    for operator in model.operators:
        on_image = operator.kind != "Shape" and bool(varying.intersection(operator.inputs))
        if operator.kind not in (CONVERTERS if on_image else FOLDED):
            where = "an image" if on_image else "constants"
            raise RefusedError(
                f"{operator}: this operator is not supported on {where}; "
                "end the model before it with output, or see the list of operators"
            )
        varying.update(operator.outputs if on_image else ())


def import_model(model: Model, x: Tensor) -> Tensor:
    node = x.node
    if model.channels not in (None, node.channels):
        raise RefusedError(
            f"the model takes {model.channels} channels and the image has {node.channels}: "
            "check axes, or pick some with channels"
        )
    exported: Values | None = None
    if model.size and model.size != node.size:
        exported = {}
        _run(model, Tensor(Node(Input(), (), node.channels, model.size, FLOAT32)), exported, None)
    reached: Values = {}
    try:
        return _run(model, x, reached, exported)
    except MisfitError as misfit:
        for extra in _fillings(node.size, [reached, exported or {}]):
            with suppress(MisfitError):
                mirrored = _run(model, x.but(pad(node, (0, 0), extra, "mirror")), {}, exported)
                rows, columns = (-math.floor(extra[a] / mirrored.grid[a].spacing) for a in AXES)
                return mirrored._replace(
                    node=pad(mirrored.node, (0, 0), (rows, columns), "constant")
                )
        raise misfit from None


def _fillings(size: tuple[int, int], found: list[Values]) -> list[tuple[int, int]]:
    """Rows and columns that might make `size` fit: to a multiple of the model's pooling first."""
    tensors = [v.tensor for values in found for v in values.values() if isinstance(v, Pixels)]
    grids = [tensor.grid for tensor in tensors if not is_whole_image(tensor.node)]
    units = [math.lcm(*(Fraction(grid[a].spacing).numerator for grid in grids)) for a in AXES]
    fillings = [
        (-size[0] % (units[0] * factor), -size[1] % (units[1] * factor))
        for factor in (1, 2, 3, 4, 8, 16, 32, 64)
    ]
    return [extra for extra in dict.fromkeys(fillings) if 0 < max(extra) <= MOST_FILLING]


def _run(model: Model, x: Tensor, values: Values, exported: Values | None) -> Tensor:
    """Fills `values`, as far as it gets."""
    values.update(model.constants)
    values[model.input] = Pixels(x, "NHWC" if model.channels_last else "NCHW")
    varying: Varying = {model.input: True}
    sizes: dict[Pair, Pair] = {}
    for operator in model.operators:
        try:
            inputs, earlier = (
                [v[n] if n else None for n in operator.inputs] for v in (values, exported or values)
            )
            for then, now in zip(earlier, inputs, strict=True):
                if isinstance(then, Pixels) and isinstance(now, Pixels):
                    sizes[then.tensor.node.size] = now.tensor.node.size
            fixed = [not np.any(varying.get(name)) for name in operator.inputs]
            call = Call(operator, model.opset, inputs, fixed, earlier, sizes)
            results = _convert(operator, call)
            varying |= dict.fromkeys(filter(None, operator.outputs), _varies(call, varying))
        except RefusedError as error:
            raise type(error)(f"{operator}: {error}") from None
        except (ValueError, TypeError, LookupError, ArithmeticError, RuntimeError) as error:
            reason = f"{type(error).__name__}: {' '.join(str(error).split())}"
            raise RefusedError(
                f"{operator} is malformed, or uses an option that is not supported ({reason})"
            ) from None
        values.update(zip(operator.outputs, results, strict=False))
    result = values.get(model.output)
    if not isinstance(result, Pixels) or result.split or "WH" in result.axes.replace("C", ""):
        maker = next((each for each in model.operators if model.output in each.outputs), "a weight")
        raise RefusedError(
            f"tensor {model.output!r}, from {maker}, is not an image: pick another with output"
        )
    return result.tensor


def _varies(call: Call, varying: Varying) -> bool | Array:
    """Exporters take the batch and the channels from a shape even beside fixed lengths."""
    operator, x = call.operator, next(iter(call.inputs), None)
    if operator.kind == "Shape" and isinstance(x, Pixels) and not x.split:
        return np.array([axis in "HW" for axis in x.axes][call.get("start", 0) : call.get("end")])
    if operator.kind in ("Gather", "Slice") and all(call.fixed[1:]):
        lengths = varying.get(operator.inputs[0])
        if isinstance(lengths, np.ndarray):
            picks = [call.constant(index) for index in range(1, len(call.inputs))]
            return fold(operator, [lengths, *picks], call.opset)[0]
    return not all(call.fixed)


def _convert(operator: Operator, call: Call) -> list[Value]:
    images = [value for value in call.inputs if isinstance(value, Pixels)]
    if not images:
        constants = [value if isinstance(value, np.ndarray) else None for value in call.inputs]
        return [*fold(operator, constants, call.opset)]
    if operator.kind == "Shape":
        return [np.array(images[0].shape[call.get("start", 0) : call.get("end")], np.int64)]
    result = CONVERTERS[operator.kind](call)
    if isinstance(result, list):
        return result
    return [Pixels(result) if isinstance(result, Tensor) else result]
