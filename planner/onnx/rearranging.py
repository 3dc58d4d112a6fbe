"""Operators that pick, join or repeat samples without changing them."""

import itertools
import math
from fractions import Fraction

import numpy as np

from haloband.planner.errors import RefusedError
from haloband.planner.layers import channels
from haloband.planner.layers.statistics import is_whole_image
from haloband.planner.onnx.call import Call, Converter, Pixels, Value
from haloband.planner.ops import pad, pointwise
from haloband.planner.ranges import Border

BORDERS: dict[str, Border] = {
    "constant": "constant",
    "reflect": "mirror",
    "edge": "nearest",
    "wrap": "wrap",
}
MOST_CHANNELS = 1 << 16


def _few(count: int) -> int:
    """For channels that cost a model nothing to ask for."""
    if count > MOST_CHANNELS:
        raise RefusedError(f"it would make {count} channels, and the limit is {MOST_CHANNELS}")
    return count


def expand(call: Call) -> Pixels:
    x, shape = call.pixels(), call.required(1).tolist()
    old = call.exported_shape() if call.fixed[1] else x.shape
    before = dict(zip(x.axes, old, strict=True))
    after = dict(zip(x.axes, np.broadcast_shapes(old, shape), strict=True))
    if x.tensor.node.channels == 1:
        x = x.but(channels.select(x.tensor.node, [0] * _few(after.get("C", 1))))
    if all(before.get(axis) == after.get(axis) for axis in "HW"):
        return x
    if not is_whole_image(x.tensor.node):
        raise RefusedError("it can only expand one channel, or a statistic")
    return x._replace(tensor=call.spread(x.tensor, (after["H"], after["W"])))


def tile(call: Call) -> Pixels:
    x = call.pixels()
    repeats = dict(zip(x.axes, call.required(1).tolist(), strict=True))
    count, node = repeats.pop("C", 1), x.tensor.node
    if set(repeats.values()) != {1}:
        raise RefusedError("it can only repeat channels")
    return x.but(channels.select(node, np.arange(_few(count * node.channels)) % node.channels))


def concat(call: Call) -> Pixels:
    parts = [call.pixels(index) for index in range(len(call.inputs))]
    if {part.axes[call.get("axis")] for part in parts} != {"C"}:
        raise RefusedError("it can only join channels")
    return parts[0].but(channels.concatenate([part.tensor.node for part in parts]))


def split(call: Call) -> list[Value]:
    x, sizes, count = call.across_channels(0), call.constant(1, "split"), len(call.operator.outputs)
    node = x.tensor.node
    each = [math.ceil(node.channels / count)] * count if sizes is None else sizes.tolist()
    edges = itertools.pairwise([0, *itertools.accumulate(each)])
    return [x.but(channels.select(node, range(node.channels)[a:b])) for a, b in edges]


def gather(call: Call) -> Pixels:
    x, indices = call.across_channels(0), call.required(1)
    if indices.ndim > 1:
        raise RefusedError("it can only pick one channel, or a list of them")
    node = x.tensor.node
    picked = x.but(channels.select(node, np.arange(node.channels)[indices]))
    return picked if indices.ndim else picked._replace(axes=x.axes.replace("C", ""))


def slice_(call: Call) -> Pixels:
    x, starts, ends = call.pixels(), call.required(1, "starts"), call.required(2, "ends")
    axes, steps = call.constant(3, "axes"), call.constant(4)
    exported = dict(zip(x.axes, call.exported_shape(), strict=True))
    picks = dict(zip("NCHW", map(range, Pixels(x.tensor).shape), strict=True))
    for index, axis in enumerate(call.axis_names(range(len(starts)) if axes is None else axes)):
        end = int(ends[index])
        if end > 0 and all(call.fixed[2:3]):
            # A crop exported at a fixed size keeps its distance from the far edge.
            end = max(end + len(picks[axis]) - exported[axis], 0)
        picks[axis] = picks[axis][starts[index] : end : 1 if steps is None else steps[index]]
    batch, chosen, rows, columns = picks.values()
    if not batch or min(rows.step, columns.step) < 0:
        raise RefusedError("it cannot slice the batch, or reverse rows or columns")
    node = channels.subsample(
        channels.select(x.tensor.node, chosen),
        (rows.start, columns.start),
        (rows.stop, columns.stop),
        (rows.step, columns.step),
    )
    spans = (rows, columns)
    firsts, gaps = [Fraction(s.start) for s in spans], [Fraction(s.step) for s in spans]
    return x._replace(tensor=x.tensor.resampled(node, firsts, gaps))


def pad_(call: Call) -> Pixels:
    x, value, axes = call.pixels(), call.constant(2, "value"), call.constant(3)
    names = x.axes if axes is None else call.axis_names(axes)
    amounts = np.zeros((2, 4), np.int64)
    amounts[:, [*map("NCHW".index, names)]] = call.required(1, "pads").reshape(2, -1)
    node, constant = x.tensor.node, 0.0 if value is None else float(value.item())
    border = BORDERS[call.get("mode", "constant")]
    if amounts[:, 0].any() or (amounts[:, 1].any() and border != "constant"):
        raise RefusedError("it cannot pad the batch, and pads channels with a constant only")
    if amounts[:, 1].any():
        _few(node.channels + sum(amounts[:, 1].tolist()))
        filling = pointwise("constant", channels.select(node, [0]), constant)
        numbers = np.pad(np.arange(node.channels), amounts[:, 1], constant_values=node.channels)
        node = channels.select(channels.concatenate([node, filling]), numbers)
    # Cropping comes first, so that what is reflected is what is left.
    for part in (np.minimum(amounts, 0), np.maximum(amounts, 0)):
        (top, left), (bottom, right) = part[:, 2:].tolist()
        node = pad(node, (top, left), (bottom, right), border, constant)
    firsts = [Fraction(-int(n)) for n in amounts[0, 2:]]
    return x._replace(tensor=x.tensor.resampled(node, firsts, [Fraction(1)] * 2))


CONVERTERS: dict[str, Converter] = {
    "Expand": expand,
    "Tile": tile,
    "Concat": concat,
    "Split": split,
    "Gather": gather,
    "Slice": slice_,
    "Pad": pad_,
}
