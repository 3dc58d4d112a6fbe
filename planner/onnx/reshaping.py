"""Operators that rename, split or reorder a tensor's axes.

Exporters write depth-to-space, channel shuffles and group norms as a view of an NCHW tensor in
another shape, an operator on that view, and a Reshape back.
"""

import math
from fractions import Fraction

import numpy as np

from haloband.planner.errors import RefusedError
from haloband.planner.layers import channels
from haloband.planner.layers.network import Tensor
from haloband.planner.layers.statistics import is_whole_image
from haloband.planner.onnx.call import Call, Converter, Pixels
from haloband.planner.ops import Pair

VIEW = "view"
MOVES = {
    (0, 3, 4, 1, 5, 2): (True, False, (1, 2)),
    (0, 1, 4, 2, 5, 3): (True, True, (2, 3)),
    (0, 3, 5, 1, 2, 4): (False, False, (3, 5)),
    (0, 1, 3, 5, 2, 4): (False, True, (3, 5)),
}
"""By the order of six split axes: whether depth goes to space, whether a block's channels are
neighbours, and which two axes are the block."""
SHUFFLE = (0, 2, 1, 3, 4)
LAYOUTS = ("NCHW", "NHWC", "NCH", "NHW", "NC")
MIXES = "it mixes pixels, which only depth-to-space and its reverse may do"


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


def _subject(call: Call) -> tuple[Pixels, Pixels]:
    """The first input, which may be a view; and that at the size of the export."""
    x, exported = call.inputs[0], call.exported[0]
    if not (isinstance(x, Pixels) and isinstance(exported, Pixels)):
        raise RefusedError("input 1 must be an image, not a constant")
    return x, exported


def _viewed(call: Call, shape: tuple[int, ...]) -> Pixels:
    x, exported = _subject(call)
    if x.axes not in ("NCHW", VIEW):
        raise RefusedError(MIXES)
    is_whole = shape[1:] in [Pixels(each.tensor).shape[1:] for each in (x, exported)]
    return Pixels(x.tensor) if is_whole else Pixels(x.tensor, VIEW, shape)


def flat_groups(call: Call) -> Pixels | None:
    """The first input, if it is a view of the batch, groups of channels, and their samples."""
    x, _ = _subject(call)
    is_flat = len(x.split) == 3 and x.split[0] == 1 and not x.tensor.node.channels % x.split[1]
    return x if is_flat else None


def reshape(call: Call) -> Pixels:
    (x, exported), asked = _subject(call), call.required(1).tolist()
    # A fixed shape tells what it meant only at the size that it was exported at.
    meant = exported if call.fixed[1] else x
    given = [meant.shape[axis] if length == 0 else length for axis, length in enumerate(asked)]
    shape = tuple(n if n != -1 else -math.prod(meant.shape) // math.prod(given) for n in given)
    return (not x.split and _renamed(x, meant, shape)) or _viewed(call, shape)


def _renamed(x: Pixels, meant: Pixels, shape: tuple[int, ...]) -> Pixels | None:
    """`x`, if `shape` only moves, adds or drops axes whose length is always one."""
    node = x.tensor.node
    long = "C" * (node.channels > 1) + "HW" * (not is_whole_image(node))
    order = [axis for axis in x.axes if axis in long]
    for axes in (x.axes, *LAYOUTS):
        fits = meant._replace(axes=axes).shape[1:] == shape[1:]
        if fits and [axis for axis in axes if axis in long] == order:
            return x._replace(axes=axes)
    return None


def flatten(call: Call) -> Pixels:
    x, axis = call.pixels(), call.get("axis", 1)
    if result := _renamed(x, x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))):
        return result
    raise RefusedError(MIXES)


def squeeze(call: Call) -> Pixels:
    (x, _), numbers = _subject(call), call.constant(1, "axes")
    if x.split and numbers is not None:
        return _viewed(call, tuple(np.delete(x.split, numbers).tolist()))
    ones = np.flatnonzero(np.equal(x.shape, 1))
    gone = call.axis_names(ones if numbers is None else numbers)
    if set(gone) - {"C"} and not is_whole_image(x.tensor.node):
        raise RefusedError("it can only drop the axis of one channel, or those of a statistic")
    return x._replace(axes="".join(axis for axis in x.axes if axis not in gone))


def unsqueeze(call: Call) -> Pixels:
    (x, _), numbers = _subject(call), call.required(1, "axes")
    rank = len(x.shape) + len(numbers)
    kept = np.delete(np.arange(rank), numbers).tolist()
    for axes in LAYOUTS:
        if len(axes) == rank and "".join(axes[place] for place in kept) == x.axes:
            return x._replace(axes=axes)
    lengths = dict(zip(kept, x.shape, strict=True))
    return _viewed(call, tuple(lengths.get(place, 1) for place in range(rank)))


def transpose(call: Call) -> Pixels:
    (x, exported), order = _subject(call), tuple(call.get("perm", ()))
    if not x.split:
        if not (axes := call.axis_names(order)).startswith("N"):
            raise RefusedError("it cannot move the batch")
        return x._replace(axes=axes)
    shape, (rows, columns) = exported.split, exported.tensor.node.size
    if order == SHUFFLE and shape[3:] == (rows, columns):
        numbers = np.arange(x.tensor.node.channels).reshape(shape[1:3])
        tensor = x.tensor.but(channels.select(x.tensor.node, numbers.T))
    elif order in MOVES:
        to_space, channels_first, (down, across) = MOVES[order]
        block = shape[down], shape[across]
        grid = (rows, columns) if to_space else (rows // block[0], columns // block[1])
        if grid != (shape[4:] if to_space else shape[2::2]):
            raise RefusedError(MIXES)
        tensor = _moved(x.tensor, block, to_space=to_space, channels_first=channels_first)
    else:
        raise RefusedError(MIXES)
    return Pixels(tensor, VIEW, tuple(x.split[axis] for axis in order))


CONVERTERS: dict[str, Converter] = {
    "DepthToSpace": blocks,
    "SpaceToDepth": blocks,
    "Reshape": reshape,
    "Flatten": flatten,
    "Squeeze": squeeze,
    "Unsqueeze": unsqueeze,
    "Transpose": transpose,
}
