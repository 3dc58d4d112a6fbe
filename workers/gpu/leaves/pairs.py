"""What the two ways of transforming share: where pairs of tiles lie, and when to trust them.

Two tiles side by side are the real and imaginary parts of one. A transform spreads the rounding of
its brightest sample over the whole pair.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from haloband.planner.graph import Node
from haloband.planner.image import Array
from haloband.planner.ops import QUICK_RANGE, Fourier
from haloband.planner.ranges import AXES, COLUMNS, ROWS
from haloband.workers.gpu.leaves.code import Value
from haloband.workers.gpu.leaves.reader import Reader


class Grid:
    """The pairs that a strip needs of a `Fourier` node."""

    def __init__(self, reader: Reader, node: Node) -> None:
        op = node.op
        assert isinstance(op, Fourier)
        self._code, self._node, spans = reader.code, node, (reader.rows, reader.columns)
        self._first = [spans[axis].start // op.tile(axis) for axis in AXES]
        self._counts = [-(-spans[axis].stop // op.tile(axis)) - self._first[axis] for axis in AXES]
        self._near = node.channels if reader.site.stage.interleaves(node) else 1
        self.count = reader.site.frames * node.channels * math.prod(self._counts)
        self.outputs = [reader.code.number(("outputs", axis), op.outputs(axis)) for axis in AXES]
        """Of a tile."""

    def origin(self, pair: Value) -> tuple[Value, Value, Value, Value]:
        """Its frame, channel, top and left. Channels that share their memory come together."""
        code = self._code
        near, rest = pair.digit(self._near)
        across, rest = rest.digit(code.number("pairs across", self._counts[COLUMNS]))
        down, rest = rest.digit(code.number("pairs down", self._counts[ROWS]))
        plane, frame = rest.digit(self._node.channels // self._near)
        top = (down + code.number("top", self._first[ROWS])) * self.outputs[ROWS]
        left = (across + code.number("left", self._first[COLUMNS])) * self.outputs[COLUMNS] * 2
        return frame, near + plane, top, left

    def size(self, node: Node) -> list[Value]:
        return [self._code.number((node, "size", axis), node.size[axis]) for axis in AXES]


def spectrum(op: Fourier, kernel: Array) -> Array:
    """What to multiply by between two transforms that are not scaled."""
    return np.fft.fft2(kernel.astype(float), op.transform, norm="forward").conj()


def gains_of(kernel: Array) -> tuple[float, float]:
    """Its L1 and L2 norms."""
    return float(np.abs(kernel).sum()), float(np.linalg.norm(kernel))


def trusted(extremes: Sequence[Any], gains: Sequence[Any], dtype: np.dtype[Any]) -> Any:
    """Whether rounding is small beside each result: for arrays, or for values in a leaf.

    The extremes are a pair's largest sample, its level, and its largest and least result. Its level
    is the least peak of its cells. With no negative number anywhere, a result of zero must be told
    from a small one, so it is then the least sample.
    """
    (peak, level, highest, lowest), (gain, norm) = extremes, gains
    limit, noise = QUICK_RANGE[dtype.itemsize], peak * norm + highest
    clear = (level * gain * limit >= noise) | (lowest * limit >= noise)
    return (noise < math.inf) & ((level * limit >= peak) | clear)
