"""Operators with a sliding window: convolutions and pooling."""

import numpy as np

from haloband.planner.errors import RefusedError
from haloband.planner.graph import FLOAT32
from haloband.planner.layers.convolution import convolution, transposed
from haloband.planner.layers.network import Tensor
from haloband.planner.layers.pooling import Pool
from haloband.planner.onnx.call import Call, Converter, Pixels
from haloband.planner.ops import Conv, Pair, Window, pointwise
from haloband.planner.ranges import AXES


def _margins(call: Call, totals: list[int]) -> tuple[Pair, Pair]:
    """`totals` is the padding of each axis that `auto_pad` asks for, if it is set."""
    auto = call.get("auto_pad", "NOTSET")
    if auto.startswith("SAME") or call.get("output_shape"):
        top, left = (total // 2 if auto == "SAME_UPPER" else total - total // 2 for total in totals)
        return (top, left), (totals[0] - top, totals[1] - left)
    top, left, bottom, right = call.get("pads", [0] * 4) if auto != "VALID" else [0] * 4
    return (top, left), (bottom, right)


def _padding(call: Call, op: Window) -> tuple[Pair, Pair]:
    size = call.image().node.size
    return _margins(call, [max(op.extent(a) - 1 - (size[a] - 1) % op.stride[a], 0) for a in AXES])


def _layer(call: Call) -> Conv:
    weights = call.required(1)
    if weights.ndim != 4 or call.get("group", 1) < 1:
        raise RefusedError("only 2-D convolutions are supported")
    return Conv(
        weights.astype(FLOAT32, copy=False),
        call.pair("strides"),
        call.pair("dilations"),
        call.get("group", 1),
    )


def conv(call: Call) -> Tensor:
    x, op = call.image(), _layer(call)
    before, after = _padding(call, op)
    return x.windowed(convolution(x.node, op, before, after, bias=call.constant(2)), op, before)


def conv_transpose(call: Call) -> Tensor:
    x, op, extra = call.image(), _layer(call), call.pair("output_padding", 0)
    totals = [op.extent(a) + extra[a] - op.stride[a] for a in AXES]
    if shape := call.get("output_shape"):
        size = call.exported_shape()[2:]
        totals = [totals[a] + size[a] * op.stride[a] - shape[a - 2] for a in AXES]
    # A result larger than the layer makes is filled out at its end.
    before, after = _margins(call, [max(total, 0) for total in totals])
    short = [
        min(total, 0) if shape or call.get("auto_pad", "").startswith("SAME") else 0
        for total in totals
    ]
    rows, columns = (after[a] - extra[a] + short[a] for a in AXES)
    return x.scattered(
        transposed(x.node, op, before, (rows, columns), call.constant(2)), op, before
    )


def pool(call: Call) -> Tensor:
    x = call.image()
    pool = Pool(call.pair("kernel_shape"), call.pair("strides"), call.pair("dilations"))
    before, after = _padding(call, pool.window())
    ceil = bool(call.get("ceil_mode")) and call.get("auto_pad", "NOTSET") == "NOTSET"
    pool = pool._replace(before=before, after=after, ceil=ceil)
    if call.operator.kind == "MaxPool":
        node = pool.maximum(x.node)
    else:
        node = pool.mean(x.node, counts_padding=bool(call.get("count_include_pad")))
    return x.windowed(node, pool.window(), before)


def dense(call: Call) -> Pixels:
    """A fully connected layer across the channels of each pixel."""
    x, weights, bias = call.pixels(), call.required(1), call.constant(2)
    if x.axes[-1] != "C" or weights.ndim != 2 or call.get("transA"):
        raise RefusedError("only products across channels with a constant matrix are supported")
    weights = (weights if call.get("transB") else weights.T) * call.get("alpha", 1.0)
    node = convolution(
        x.tensor.node, Conv(weights.astype(FLOAT32)[..., None, None]), (0, 0), (0, 0)
    )
    return x.but(
        node if bias is None else pointwise("add", node, np.multiply(bias, call.get("beta", 1.0)))
    )


CONVERTERS: dict[str, Converter] = {
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "MaxPool": pool,
    "AveragePool": pool,
    "Gemm": dense,
    "MatMul": dense,
}
