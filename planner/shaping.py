"""The shape of a phase's strips: as large as is useful, and as small as memory demands."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from haloband.planner.errors import RefusedError
from haloband.planner.image import Storage
from haloband.planner.memory import describe_bytes
from haloband.planner.ranges import COLUMNS, ROWS, Axis, ceil_to
from haloband.planner.stages import Stage

Shape = tuple[int, int, int]
"""Frames, rows and columns."""

STRIP_BYTES = 24 << 20
"""By default, what a strip may take beyond the least, unless deep halos make that wasteful."""
GPU_STRIP_BYTES = 48 << 20
GENEROUS_BYTES = 384 << 20
"""By default, what it may take to keep overlap small."""
CARD_BYTES = 2 << 30
"""By default, what strips may take on a GPU, unless even small ones need over half of it."""


class TooLittleMemoryError(RefusedError):
    def __init__(self, least: int, budget: int, option: str = "memory") -> None:
        each = "a worker" if option == "memory" else "on a GPU"
        # The figure is rounded up, so that it would do as the option's value.
        super().__init__(
            f"the job needs {describe_bytes(1.0005 * least)} {each} and {option} allows "
            f"{describe_bytes(budget)}: raise {option}"
        )
        self.least, self.budget, self.option = least, budget, option

    def __reduce__(self) -> tuple[type["TooLittleMemoryError"], tuple[int, int, str]]:
        return type(self), (self.least, self.budget, self.option)


def unit(stage: Stage, target: Storage, axis: Axis) -> int:
    """The multiple of a target's chunk to cut at, sparing the stage's tiles where that is cheap."""
    chunk, tile = target.chunk[axis], stage.tile[axis]
    both = math.lcm(chunk, tile)
    return both if both <= 2 * max(chunk, tile) else chunk


@dataclass(frozen=True)
class Shaper:
    stage: Stage
    target: Storage
    need: Callable[[Shape], int]
    """Bytes for a strip."""
    narrows: bool
    """Whether strips may be cut into columns."""
    depth: int
    """Strips of fewer frames waste the source's chunks, as do those of under `width` columns."""
    width: int

    def fit(self, largest: Shape, budget: int | None) -> Shape:
        """The largest shape that suits the default allowance and fits in `budget`."""
        usual = GPU_STRIP_BYTES if self.stage.device.gpu else STRIP_BYTES
        if self.need(largest) <= min(usual, budget or usual):
            return largest
        shapes, halo = list(self._shrinking(largest)), self.stage.halo
        least = self.need(shapes[-1])
        if budget is not None and least > budget:
            raise TooLittleMemoryError(least, budget)
        for shape, smaller in itertools.pairwise(shapes):
            floors = (self.depth, 8 * halo(ROWS), max(8 * halo(COLUMNS), self.width))
            thrifty = all(
                n >= min(floor, old) for n, floor, old in zip(smaller, floors, shape, strict=True)
            )
            allowance = least + (usual if thrifty else GENEROUS_BYTES)
            if self.need(shape) <= min(allowance, budget or allowance):
                return shape
        return shapes[-1]

    def fit_card(self, largest: Shape, budget: int | None) -> Shape:
        """The largest shape that fits in a GPU's `budget`."""
        if self.need(largest) <= (budget or CARD_BYTES):
            return largest
        shapes = list(self._shrinking(largest))
        least = self.need(shapes[-1])
        if budget is not None and least > budget:
            raise TooLittleMemoryError(least, budget, "device_memory")
        return next(s for s in shapes if self.need(s) <= (budget or max(CARD_BYTES, 2 * least)))

    def within(self, largest: Shape, pixels: float) -> Shape:
        """`largest` halved along its longer side, where overlap costs least, down to `pixels`."""
        frames, rows, columns = largest
        while frames * rows * columns > pixels:
            lower = ceil_to(-(-rows // 2), unit(self.stage, self.target, ROWS))
            thinner = ceil_to(-(-columns // 2), unit(self.stage, self.target, COLUMNS))
            if self.narrows and rows < columns and self.width <= thinner < columns:
                columns = thinner
            elif lower < rows:
                rows = lower
            else:
                break
        return frames, rows, columns

    def _shrinking(self, shape: Shape) -> Iterator[Shape]:
        """Ever smaller strips, each cut along the axis where overlap wastes least."""
        frames, rows, columns = shape
        while frames > self.depth:
            yield frames, rows, columns
            frames = ceil_to(frames // 2, self.depth)
        row_unit, column_unit = (unit(self.stage, self.target, axis) for axis in (ROWS, COLUMNS))
        narrowest = 64 if self.stage.tiled else 256
        while True:
            yield frames, rows, columns
            lower = ceil_to(rows // 2, row_unit)
            thinner = ceil_to(max(columns // 2, narrowest), column_unit)
            can_lower, can_thin = 0 < lower < rows, self.narrows and thinner < columns
            # Whole rows read and write best, so columns are cut only when rows run short, or
            # when rings, which grow with columns alone, take most of the memory.
            keeps_rows = lower < max(8 * self.stage.halo(ROWS), 16) and thinner >= 4 * lower
            rings = self.need((frames, rows, thinner)) < 0.75 * self.need((frames, lower, columns))
            if can_thin and (keeps_rows or rings or not can_lower):
                columns = thinner
            elif can_lower:
                rows = lower
            elif frames > self.target.depth:
                frames = ceil_to(frames // 2, self.target.depth)
            else:
                return
