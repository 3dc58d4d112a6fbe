"""Operators that reduce over channels, or over the whole image."""

from fractions import Fraction

from haloband.planner.errors import RefusedError
from haloband.planner.layers import channels, statistics
from haloband.planner.layers.network import Tensor
from haloband.planner.onnx.call import Call, Converter, Pixels
from haloband.planner.ops import cast, pointwise


def _over_image(x: Tensor, how: str) -> Tensor:
    node = x.node
    pixel = (
        statistics.mean(node)
        if how == "Mean"
        else statistics.total(node, function="max" if how == "Max" else "sum")
    )
    centres = [Fraction(length - 1, 2) for length in node.size]
    return x.resampled(cast(pixel, node.dtype), centres, [Fraction(n) for n in node.size])


def global_pool(call: Call) -> Tensor:
    return _over_image(call.image(), "Max" if "Max" in call.operator.kind else "Mean")


def _without(x: Pixels, tensor: Tensor, gone: str, call: Call) -> Pixels:
    kept = "".join(axis for axis in x.axes if axis not in gone)
    return Pixels(tensor, x.axes if call.get("keepdims", 1) else kept)


def reduce(call: Call) -> Pixels:
    x, numbers, how = (
        call.pixels(),
        call.constant(1, "axes"),
        call.operator.kind.removeprefix("Reduce"),
    )
    if numbers is None and call.get("noop_with_empty_axes"):
        return x
    axes, tensor = x.axes if numbers is None else call.axis_names(numbers), x.tensor
    if "N" in axes or ("H" in axes) != ("W" in axes):
        raise RefusedError("it can only reduce channels, or rows and columns together")
    if "H" in axes:
        tensor = _over_image(tensor, how)
    if "C" in axes:
        node = channels.reduce(tensor.node, "max" if how == "Max" else "sum")
        tensor = tensor.but(pointwise("div", node, tensor.node.channels) if how == "Mean" else node)
    return _without(x, tensor, axes, call)


def _across_channels(call: Call, default: int) -> Pixels:
    x, axis = call.pixels(), call.get("axis", default)
    if call.axis_names([axis]) != "C":
        raise RefusedError("it can only work across channels")
    return x


def softmax(call: Call) -> Pixels:
    x = _across_channels(call, -1 if call.opset >= 13 else 1)
    if call.opset < 13 and x.axes[-1] != "C":
        raise RefusedError("before opset 13 it spans all pixels too: export with opset 13 or later")
    return x.but(channels.softmax(x.tensor.node, log=call.operator.kind == "LogSoftmax"))


def argmax(call: Call) -> Pixels:
    x = _across_channels(call, 0)
    node = x.tensor.node
    labels = channels.reduce(node, "last argmax" if call.get("select_last_index") else "argmax")
    return _without(x, Tensor(labels, x.tensor.grid, node.channels), "C", call)


def instance_norm(call: Call) -> Tensor:
    x = call.image()
    node = statistics.standardized(x.node, call.get("epsilon", 1e-5))
    return x.but(pointwise("fma", node, call.required(1), call.required(2)))


CONVERTERS: dict[str, Converter] = {
    "GlobalAveragePool": global_pool,
    "GlobalMaxPool": global_pool,
    "ReduceMean": reduce,
    "ReduceSum": reduce,
    "ReduceMax": reduce,
    "Softmax": softmax,
    "LogSoftmax": softmax,
    "ArgMax": argmax,
    "InstanceNormalization": instance_norm,
}
