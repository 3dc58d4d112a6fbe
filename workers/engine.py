"""What a band asks of a device's leaves, and what the devices have in common."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.lib.stride_tricks import as_strided

from haloband.planner.graph import Node, ordered
from haloband.planner.image import Array, Box
from haloband.planner.ops import Rescale
from haloband.planner.ranges import Span
from haloband.planner.stages import Stage
from haloband.workers.once import once


class Window(NamedTuple):
    """Part of an input, in pieces that are each (frames, channels, rows, columns)."""

    rows: tuple[Span, ...]
    """Of each piece, in order."""
    columns: Span
    pieces: Sequence[Array]


class Leaves(Protocol):
    """A device, for the length of one job. Any number of threads may use it."""

    def run(
        self,
        stage: Stage,
        windows: Sequence[Window],
        rows: Span,
        columns: Span,
        out: Array,
        marker: float | None = None,
        counts: bool = False,
    ) -> int:
        """Fills `out`, with `marker` for NaN if it is of integers. Returns the samples clipped."""

    def blank(self, stage: Stage, box: Box) -> Array:
        """An array for `box` of a stage's result, in the memory where the job holds that."""

    def close(self) -> None: ...


def blank(stage: Stage, box: Box, empty: Callable[..., Array] = np.empty) -> Array:
    """An array for `box` of a stage's result. Each of its rows is one run of bytes."""
    node, (frames, rows, columns) = stage.output, (span.size for span in box)
    if stage.interleaves(node):
        return (
            empty((frames, rows, columns, node.channels), node.dtype).swapaxes(2, 3).swapaxes(1, 2)
        )
    return empty((frames, rows, node.channels, columns), node.dtype).swapaxes(1, 2)


def all_weight(op: Rescale, interleaved: bool, run: Callable[..., int]) -> Array:
    """`op.total`, as the leaves behind `run` round it."""

    def measure() -> Array:
        nodes = ordered(op.total)
        source: Node = nodes[0]
        ones = np.broadcast_to(np.ones((), source.dtype), (1, source.channels, *source.size))
        window = Window((Span(0, source.size[0]),), Span(0, source.size[1]), [ones])
        out = np.empty((1, source.channels, 1, 1), source.dtype)
        run(Stage(tuple(nodes), (source,), interleaved), [window], Span(0, 1), Span(0, 1), out)
        return out.ravel()[:1]

    return once(op, None, measure)


def as_real(array: Array) -> Array:
    """Complex channels as twice as many real ones: a view if they are interleaved, else a copy."""
    frames, channels, rows, columns = array.shape
    if channels > 1 and array.strides[1] != array.itemsize:
        array = array.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)
    strides = (array.strides[0], array.itemsize // 2, *array.strides[2:])
    return as_strided(array.real, (frames, 2 * channels, rows, columns), strides)
