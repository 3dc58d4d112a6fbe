"""Operators that move samples without changing them."""

import itertools
import math
from fractions import Fraction

import numpy as np

from haloband.planner.errors import RefusedError
from haloband.planner.layers import channels
from haloband.planner.layers.network import Tensor
from haloband.planner.layers.statistics import is_whole_image
from haloband.planner.onnx.call import Call, Converter, Pixels, Value
from haloband.planner.ops import Pair, pad
from haloband.planner.ranges import Border

BORDERS: dict[str, Border] = {
    "constant": "constant",
    "reflect": "mirror",
    "edge": "nearest",
    "wrap": "wrap",
}
SPLITS = {
    (0, 3, 4, 1, 5, 2): (True, False, (1, 2)),
    (0, 1, 4, 2, 5, 3): (True, True, (2, 3)),
    (0, 3, 5, 1, 2, 4): (False, False, (3, 5)),
    (0, 1, 3, 5, 2, 4): (False, True, (3, 5)),
}
"""By the order of six split axes: whether depth goes to space, whether a block's channels are
neighbours, and which two axes are the block."""


def _moved(x: Tensor, block: Pair, *, to_space: bool, channels_first: bool) -> Tensor:
    move = channels.depth_to_space if to_space else channels.space_to_depth
    steps = [Fraction(1, n) if to_space else Fraction(n) for n in block]
    return x.resampled(
        move(x.node, block, channels_first=channels_first), [(s - 1) / 2 for s in steps], steps
    )


def blocks(call: Call) -> Tensor:
    size, to_space = call.get("blocksize"), call.operator.kind == "DepthToSpace"
    return _moved(
        call.image(), (size, size), to_space=to_space, channels_first=call.get("mode") == "CRD"
    )


def reshape(call: Call) -> Pixels:
    x, asked = call.inputs[0], call.required(1).tolist()
    assert isinstance(x, Pixels)
    # A fixed shape tells what it meant only at the size that it was exported at.
    old = call.exported_shape() if call.fixed[1] else x.shape
    shape = [old[axis] if length == 0 else length for axis, length in enumerate(asked)]
    shape = [length if length != -1 else -math.prod(old) // math.prod(shape) for length in shape]
    if x.axes == "NCHW" and len(shape) == 6 and not x.split:
        return x._replace(split=tuple(shape), axes="split")
    if x.axes == "moved" and len(shape) == 4 and shape[1] == x.tensor.node.channels:
        return Pixels(x.tensor)
    if x.axes == "NCHW" and len(shape) == 5 and tuple(shape[3:]) == old[2:]:
        return x._replace(split=(*shape[:3], *x.shape[2:]), axes="grouped")
    if x.axes == "grouped" and len(shape) == 4 and shape[1] == x.tensor.node.channels:
        return Pixels(x.tensor)
    if not x.split and tuple(shape) == old:
        return x
    return _as_pixel(call, shape)


def _as_pixel(call: Call, shape: list[int]) -> Pixels:
    """Only a tensor of one pixel can change its shape freely."""
    x = call.pixels()
    count, axes = x.tensor.node.channels, {2: "NC", 3: "NCH", 4: "NCHW"}.get(len(shape))
    if (
        not is_whole_image(x.tensor.node)
        or not axes
        or shape[1] != count
        or math.prod(shape[1:]) != count
    ):
        raise RefusedError("it mixes pixels, which only depth-to-space and its reverse may do")
    return x._replace(axes=axes)


def flatten(call: Call) -> Pixels:
    shape, axis = call.pixels().shape, call.get("axis", 1)
    return _as_pixel(call, [math.prod(shape[:axis]), math.prod(shape[axis:])])


def squeeze(call: Call) -> Pixels:
    x, numbers = call.pixels(), call.constant(1, "axes")
    gone = "N" if numbers is None else call.axis_names(numbers)
    if "N" in gone or ({"H", "W"} & set(gone) and not is_whole_image(x.tensor.node)):
        raise RefusedError("it can only drop the axis of one channel, or those of a statistic")
    return x._replace(axes="".join(axis for axis in x.axes if axis not in gone))


def unsqueeze(call: Call) -> Pixels:
    x, numbers = call.pixels(), call.required(1, "axes")
    axes = "NCHW"[: len(x.axes) + len(numbers)]
    added = {axes[number] for number in numbers}
    if "".join(axis for axis in axes if axis not in added) != x.axes:
        raise RefusedError("it can only restore the axes NCHW")
    return x._replace(axes=axes)


def transpose(call: Call) -> Pixels:
    x, order = call.inputs[0], tuple(call.get("perm", ()))
    assert isinstance(x, Pixels)
    if x.axes == "split" and order in SPLITS:
        to_space, channels_first, (down, across) = SPLITS[order]
        tensor = _moved(
            x.tensor,
            (x.split[down], x.split[across]),
            to_space=to_space,
            channels_first=channels_first,
        )
        return Pixels(tensor, "moved", tuple(x.split[axis] for axis in order))
    if x.axes == "grouped" and order == (0, 2, 1, 3, 4):
        shuffled = channels.select(
            x.tensor.node, np.arange(x.tensor.node.channels).reshape(x.split[1:3]).T
        )
        return Pixels(x.tensor.but(shuffled), "grouped", tuple(x.split[axis] for axis in order))
    axes = call.axis_names(order)
    if axes not in ("NCHW", "NHWC"):
        raise RefusedError("it can only move channels first or last")
    return x._replace(axes=axes)


def expand(call: Call) -> Pixels:
    """Arithmetic broadcasts by itself."""
    x, shape = call.pixels(), call.required(1).tolist()
    if x.axes != "NCHW" or len(shape) != 4:
        raise RefusedError("it can only expand the axes NCHW")
    node = x.tensor.node
    return x.but(channels.select(node, [0] * shape[1])) if node.channels == 1 else x


def concat(call: Call) -> Pixels:
    parts = [call.pixels(index) for index in range(len(call.inputs))]
    if call.axis_names([call.get("axis")]) != "C":
        raise RefusedError("it can only join channels")
    return parts[0].but(channels.concatenate([part.tensor.node for part in parts]))


def split(call: Call) -> list[Value]:
    x, sizes, count = call.pixels(), call.constant(1, "split"), len(call.operator.outputs)
    if call.axis_names([call.get("axis", 0)]) != "C":
        raise RefusedError("it can only split channels")
    node = x.tensor.node
    each = [math.ceil(node.channels / count)] * count if sizes is None else sizes.tolist()
    edges = itertools.pairwise([0, *itertools.accumulate(each)])
    return [x.but(channels.select(node, range(node.channels)[a:b])) for a, b in edges]


def slice_(call: Call) -> Tensor:
    x, starts, ends = call.image(), call.required(1, "starts"), call.required(2, "ends")
    axes, steps = call.constant(3, "axes"), call.constant(4)
    shape, exported = call.pixels().shape, call.exported_shape()
    picks = [range(length) for length in shape]
    for index, axis in enumerate(range(len(starts)) if axes is None else axes % 4):
        end = int(ends[index])
        if axis >= 2 and end > 0 and all(call.fixed[2:3]):
            # A crop exported at a fixed size keeps its distance from the far edge.
            end = max(end + shape[axis] - exported[axis], 0)
        picks[axis] = picks[axis][starts[index] : end : 1 if steps is None else steps[index]]
    batch, chosen, rows, columns = picks
    if not batch or min(rows.step, columns.step) < 0:
        raise RefusedError("it cannot slice the batch, or reverse rows or columns")
    node = channels.subsample(
        channels.select(x.node, chosen),
        (rows.start, columns.start),
        (rows.stop, columns.stop),
        (rows.step, columns.step),
    )
    spans = (rows, columns)
    return x.resampled(node, [Fraction(s.start) for s in spans], [Fraction(s.step) for s in spans])


def pad_(call: Call) -> Tensor:
    x, value, axes = call.image(), call.constant(2, "value"), call.constant(3)
    amounts = np.zeros((2, 4), np.int64)
    amounts[:, slice(None) if axes is None else axes] = call.required(1, "pads").reshape(2, -1)
    if amounts[:, :2].any():
        raise RefusedError("it can only pad rows and columns")
    node, constant = x.node, 0.0 if value is None else float(value.item())
    border = BORDERS[call.get("mode", "constant")]
    # Cropping comes first, so that what is reflected is what is left.
    for part in (np.minimum(amounts, 0), np.maximum(amounts, 0)):
        (top, left), (bottom, right) = part[:, 2:].tolist()
        node = pad(node, (top, left), (bottom, right), border, constant)
    return x.resampled(node, [Fraction(-int(n)) for n in amounts[0, 2:]], [Fraction(1)] * 2)


CONVERTERS: dict[str, Converter] = {
    "DepthToSpace": blocks,
    "SpaceToDepth": blocks,
    "Reshape": reshape,
    "Flatten": flatten,
    "Squeeze": squeeze,
    "Unsqueeze": unsqueeze,
    "Transpose": transpose,
    "Expand": expand,
    "Concat": concat,
    "Split": split,
    "Slice": slice_,
    "Pad": pad_,
}
