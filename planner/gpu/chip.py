"""Fourier tiles that never leave one of a GPU's processors."""

from dataclasses import dataclass
from math import prod

from haloband.planner.ops import Fourier, Pair

SIDE = 128
"""A complex tile of float32 fills half of a processor's registers."""
CELL = 13
"""Rows over which the leaf judges how faint a tile is. A shorter kernel could hide between them."""
MOST_TAPS = 4500
"""A doubtful pair is summed directly, which would be too slow with more."""
WORK = 90.0
"""Multiply-adds that take as long as one sample of a tile."""


@dataclass(frozen=True, eq=False)
class ChipFourier(Fourier):
    """One leaf loads a pair of tiles, transforms it there and back, and stores the results."""

    transform: Pair = (SIDE, SIDE)

    def work(self) -> float:
        return WORK * SIDE**2 / (self.outputs(0) * self.outputs(1))

    def __str__(self) -> str:
        return f"fourier {self.extent(0)}x{self.extent(1)} on chip"


def fits_on_chip(shape: tuple[int, ...], itemsize: int) -> bool:
    return itemsize == 4 and shape[0] >= CELL and max(shape) < SIDE and prod(shape) <= MOST_TAPS
