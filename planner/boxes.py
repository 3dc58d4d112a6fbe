"""Sums of rectangles, with no subtraction: no sample is felt beyond its reach."""

import functools
from dataclasses import dataclass

from haloband.planner.ops import Window
from haloband.planner.ranges import ROWS, Axis

DIRECT_ROWS = 4
"""Up to this many rows are simply added up."""
RADICES = (2, 3, 4, 5)
MOST_TERMS = 8
STORE = 2
"""What storing a sum costs, in loads."""


@dataclass(frozen=True, eq=False)
class BoxSum(Window):
    """A sum whose weights are all equal, at a cost that barely grows with the window.

    Down a column, a window is the end of one run of rows plus the start of the next, with runs on a
    grid anchored to the image: the method of van Herk, Gil and Werman. Along a row, it is a sum of
    shorter sums.
    """

    @property
    def in_runs(self) -> bool:
        return self.extent(ROWS) > DIRECT_ROWS

    def tile(self, axis: Axis) -> int:
        return self.extent(ROWS) if axis == ROWS and self.in_runs else 1

    def rows_at_once(self) -> int:
        return max(self.tile(ROWS), 4)

    def work(self) -> float:
        down = 8 if self.in_runs else self.extent(ROWS) + STORE
        return 1.25 * (down + ladder(self.extent(1))[0])

    def scratch(self, itemsize: int) -> int:
        return 0

    def scratch_rows(self) -> int:
        return self.tile(ROWS) + 3 + len(ladder(self.extent(1))[1])

    def __str__(self) -> str:
        return f"box sum {self.extent(0)}x{self.extent(1)}"


@functools.lru_cache(4096)
def ladder(count: int, terms: int = MOST_TERMS) -> tuple[float, tuple[int, ...]]:
    """The fewest loads that sum `count` neighbours, and the radices that do it.

    Each rung sums a radix of neighbours from the rung below. The result has as many terms from each
    rung as that digit of `count`, and no more than `terms` in all.
    """
    best: tuple[float, tuple[int, ...]] = (count if count <= terms else float("inf"), ())
    for radix in RADICES:
        above, digit = divmod(count, radix)
        if above and digit < terms:
            loads, radices = ladder(above, terms - digit)
            best = min(best, (radix + STORE + digit + loads, (radix, *radices)))
    return best
