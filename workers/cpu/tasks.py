"""The operations of a lowered graph, in which each node is a leaf, a ring or a view of one."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from haloband.planner.graph import Op
from haloband.planner.image import Array
from haloband.planner.ops import Join
from haloband.planner.ranges import COLUMNS, SAME, Axis, Reach, Span
from haloband.workers.cpu.abi import Instruction


class Held(NamedTuple):
    """How an array outside the arena holds its samples. Pitches are in bytes."""

    dtype: np.dtype[Any]
    channel_pitch: int
    column_pitch: int
    marker: float | None = None
    large: bool = False
    """Whether it is a result too large to be worth keeping in cache."""
    counts: bool = False
    """Whether it is a result whose clipped samples are counted."""
    upright: bool = False
    """Whether neighbours in a column lie side by side, as in Fortran order."""

    def dense(self, channels: int) -> bool:
        """Whether a row is one unbroken run of interleaved samples."""
        size = self.dtype.itemsize
        return self.column_pitch == channels * size and (
            channels == 1 or self.channel_pitch == size
        )

    def interleaved(self, channels: int) -> bool:
        """Whether it is best read pixel by pixel. Any array can be read plane by plane."""
        adjacent = self.channel_pitch == self.dtype.itemsize
        return channels > 1 and adjacent and (channels > 8 or self.dense(channels))


@dataclass(frozen=True, eq=False)
class External(Op):
    """A stage's input, read where it lies."""

    held: Held


@dataclass(frozen=True, eq=False)
class Task(Op):
    """One leaf: an operation, if any, and the pointwise formula that rides on its stores."""

    interleaved: bool
    """The layout of its result."""
    formula: tuple[Instruction, ...]
    constants: tuple[Array, ...] = ()
    base: Op | None = None
    """Reads the first input. The formula reads the others."""
    on_load: str = "copy"
    """A pointwise function that rides on the operation's loads."""
    ahead: int | None = None
    """An input that is only prefetched: the stage's input that the first one is a copy of."""

    def reach(self, axis: Axis, index: int) -> Reach:
        return self.base.reach(axis, 0) if self.base and index in (0, self.ahead) else SAME

    def tile(self, axis: Axis) -> int:
        return self.base.tile(axis) if self.base else 1

    def rows_at_once(self) -> int:
        return self.base.rows_at_once() if self.base else 1


@dataclass(frozen=True, eq=False)
class Relayout(Op):
    """The same samples in the other layout."""


@dataclass(frozen=True, eq=False)
class Upright(Op):
    """The same samples, from an array that is best read down its columns."""

    def rows_at_once(self) -> int:
        return 32


@dataclass(frozen=True, eq=False)
class Columns(Join):
    """A tensor whose inputs each write a range of its columns."""

    spans: tuple[Span, ...]

    def reach(self, axis: Axis, index: int) -> Reach:
        return Reach(within=self.spans[index]) if axis == COLUMNS else SAME


COPY = (Instruction("view", (1,)),)
AS_IS = (Instruction("tile"),)
