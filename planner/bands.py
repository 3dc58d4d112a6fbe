"""Bands and strips: who owns which rows, and what is in memory at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple, overload

from haloband.planner.image import Box
from haloband.planner.ranges import Span, ceil_to


class Strip(NamedTuple):
    """A part of a stage's result: the unit of work, progress and retry."""

    stage: int
    band: int
    box: Box


@dataclass(frozen=True)
class Cores:
    """Source rows dealt out to `count` bands, as evenly as cuts at multiples of `unit` allow."""

    height: int
    count: int
    unit: Fraction = Fraction(1)
    outside: tuple[int, int] = (0, 0)
    """Rows above and below a region of `height` rows. The first and last cores own them too."""

    def __getitem__(self, band: int) -> Span:
        above, below = self.outside
        stop = above + self._edge(band + 1) + below * (band == self.count - 1)
        return Span(band and above + self._edge(band), stop)

    def _edge(self, band: int) -> int:
        units = math.ceil(self.height / self.unit)
        if band >= self.count:
            return self.height
        if units < self.count:
            return band * self.height // self.count
        # Round to the nearest unit, leaving one for each band on either side.
        nearest = round(Fraction(band * self.height, self.count) / self.unit)
        return math.floor(min(max(nearest, band), units - self.count + band) * self.unit)

    def outputs(self, band: int, scale: Fraction, height: int, chunk: int) -> Span:
        """The rows that a core owns, of a result with `scale` rows for each source row.

        A chunk goes whole to the core that owns its first row, so a core may own none.
        """
        edges = self._edge(band), self._edge(band + 1)
        start, stop = (min(ceil_to(math.ceil(edge * scale), chunk), height) for edge in edges)
        return Span(start, height if band == self.count - 1 else stop)


@dataclass(frozen=True)
class Strips(Sequence[Strip]):
    """The strips of one band in one stage, made when asked for."""

    stage: int
    band: int
    batch: tuple[int, ...]
    rows: Span
    width: int
    shape: tuple[int, int, int]
    """Frames, rows and columns of a full strip."""
    downward: bool = False
    """Whether strips go down one column block after another, rather than across."""

    @cached_property
    def _counts(self) -> tuple[int, int, int]:
        frames, rows, columns = self.shape
        return -(-self.batch[-1] // frames), -(-self.rows.size // rows), -(-self.width // columns)

    def __len__(self) -> int:
        return math.prod(self.batch[:-1] + self._counts)

    @overload
    def __getitem__(self, index: int) -> Strip: ...
    @overload
    def __getitem__(self, index: slice) -> list[Strip]: ...
    def __getitem__(self, index: int | slice) -> Strip | list[Strip]:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[number] for number in chosen]
        rest, column = divmod(chosen, self._counts[2])
        rest, row = divmod(rest, self._counts[1])
        if self.downward:
            column, row = divmod(row * self._counts[2] + column, self._counts[1])
        outer, frame = divmod(rest, self._counts[0])
        run = self.batch[-1]
        frames, rows, columns = self.shape
        first, top, left = (
            outer * run + frame * frames,
            self.rows.start + row * rows,
            column * columns,
        )
        box = Box(
            Span(first, min(first + frames, (outer + 1) * run)),
            Span(top, min(top + rows, self.rows.stop)),
            Span(left, min(left + columns, self.width)),
        )
        return Strip(self.stage, self.band, box)
