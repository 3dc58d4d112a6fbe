"""Operators that reduce over channels, or over the whole image."""

from collections.abc import Callable
from fractions import Fraction
from functools import partial

from haloband.planner.errors import RefusedError
from haloband.planner.graph import Node
from haloband.planner.layers import channels, statistics
from haloband.planner.layers.network import Tensor
from haloband.planner.onnx.call import Call, Converter, Pixels
from haloband.planner.onnx.reshaping import flat_groups
from haloband.planner.ops import cast, pointwise

Function = Callable[[Node], Node]


def _same(node: Node) -> Node:
    return node


def _square(node: Node) -> Node:
    return pointwise("mul", node, node)


REDUCTIONS: dict[str, tuple[Function, str, Function]] = {
    "ReduceMean": (_same, "Mean", _same),
    "ReduceSum": (_same, "Sum", _same),
    "ReduceMax": (_same, "Max", _same),
    "ReduceMin": (partial(pointwise, "neg"), "Max", partial(pointwise, "neg")),
    "ReduceL1": (partial(pointwise, "abs"), "Sum", _same),
    "ReduceL2": (_square, "Sum", partial(pointwise, "sqrt")),
    "ReduceSumSquare": (_square, "Sum", _same),
}
"""What is done to each sample, how they are combined, and what is done to the result."""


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
    x, numbers = flat_groups(call), call.constant(1, "axes")
    before, how, after = REDUCTIONS[call.operator.kind]
    if x and x.split[1] == x.tensor.node.channels:
        # The last axis is rows and columns together.
        x = Pixels(x.tensor, "NCH")
        axes = "HW" if numbers is not None and numbers.tolist() in ([2], [-1]) else "H"
    elif numbers is None:
        x = call.pixels()
        axes = "" if call.get("noop_with_empty_axes") else x.axes
    else:
        x, axes = call.pixels(), call.axis_names(numbers)
    if ("H" in axes) != ("W" in axes):
        raise RefusedError("it can only reduce channels, or rows and columns together")
    tensor = x.tensor.but(before(x.tensor.node))
    if "H" in axes:
        tensor = _over_image(tensor, how)
    if "C" in axes:
        node = channels.reduce(tensor.node, "max" if how == "Max" else "sum")
        tensor = tensor.but(pointwise("div", node, tensor.node.channels) if how == "Mean" else node)
    return _without(x, tensor.but(after(tensor.node)), axes, call)


def softmax(call: Call) -> Pixels:
    x = call.across_channels(-1 if call.opset >= 13 else 1)
    if call.opset < 13 and x.axes[-1] != "C":
        raise RefusedError("before opset 13 it spans all pixels too: export with opset 13 or later")
    return x.but(channels.softmax(x.tensor.node, log=call.operator.kind == "LogSoftmax"))


def argmax(call: Call) -> Pixels:
    x = call.across_channels(0)
    node = x.tensor.node
    labels = channels.reduce(node, "last argmax" if call.get("select_last_index") else "argmax")
    return _without(x, Tensor(labels, x.tensor.grid, node.channels), "C", call)


CONVERTERS: dict[str, Converter] = {
    "GlobalAveragePool": global_pool,
    "GlobalMaxPool": global_pool,
    **dict.fromkeys(REDUCTIONS, reduce),
    "Softmax": softmax,
    "LogSoftmax": softmax,
    "ArgMax": argmax,
}
