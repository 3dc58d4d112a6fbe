"""Overlap-save correlation. Two tiles side by side are the real and imaginary parts of one.

A transform spreads the rounding of its brightest sample over the whole tile. Where that could
show, or a sample is not finite, the tile goes to the exact path instead. The choice rests on the
tile alone. `call.table` is an `abi.TILE`, and `call.weights` the kernel's spectrum.
"""

import math
from collections.abc import Callable, Iterator

from haloband.planner.ops import QUICK_RANGE
from haloband.workers.cpu import abi
from haloband.workers.cpu.abi import Variant
from haloband.workers.cpu.leaves.emitter import (
    Emitter,
    Leaf,
    Record,
    Variable,
    call_at,
    record_at,
    tile,
)
from haloband.workers.cpu.leaves.finish import Finish
from haloband.workers.cpu.leaves.vector import Scalar, Vector
from haloband.workers.cpu.leaves.view import Call
from haloband.workers.cpu.unit import Unit

CELL = 4
"""Rows over which magnitudes are averaged to find how faint a tile gets."""

layout_at = record_at(abi.TILE)


def build(unit: Unit, variant: Variant) -> Leaf:
    def pair_tile(
        emit: Emitter,
        at: Scalar,
        arena: Scalar,
        c: Scalar,
        y: Scalar,
        x: Scalar,
        top: Scalar,
        bottom: Scalar,
    ) -> None:
        pair = Pair(Call(emit, variant, at, arena), c, y, x)
        pair.correlate()
        pair.store(top, bottom)

    pair = tile(unit, variant.dtype, pair_tile, inline=False)

    def leaf(at: int, arena: int, top: int, bottom: int) -> None:
        call = call_at(at)
        layout = layout_at(call.table)
        rows, columns = layout.output_rows, 2 * layout.output_columns
        for channel in range(call.channels):
            for y in range(top - top % rows, bottom, rows):
                for x in range(call.left - call.left % columns, call.right, columns):
                    pair(at, arena, channel, y, x, top, bottom)

    return leaf


class Pair:
    """The two tiles whose first output is at `y` and `x`."""

    def __init__(self, call: Call, channel: Scalar, y: Scalar, x: Scalar) -> None:
        self.call, self.emit, self.channel, self.y, self.x = call, call.emit, channel, y, x
        self.layout = Record(call.emit, call.table, abi.TILE)
        self.work = call.arena + call.scratch

    def _halves(self) -> Iterator[tuple[Scalar, Scalar]]:
        """A loop over the first column of each tile, and where it is kept."""
        with self.emit.loop(0, 2) as half:
            yield (
                self.x + half * self.layout.output_columns,
                self.work + half * self.emit.unit.width,
            )

    def _place(self, start: Scalar, row: Scalar, column: Scalar) -> Scalar:
        return (
            start + column // self.emit.lanes * self.layout.pitch + row * (2 * self.emit.unit.width)
        )

    def _figure(self, name: str) -> Scalar:
        return self.emit.read(self.layout.field(name), abi.TILE[name]).cast(
            "fptrunc", self.emit.element
        )

    def correlate(self) -> None:
        call, emit, layout = self.call, self.emit, self.layout
        limit = QUICK_RANGE[emit.dtype.itemsize]
        # The second turn, if there is one, loads the samples again for the exact path.
        turns = Variable(emit.index(1))
        with emit.loop(0, 2) as turn, emit.when(turn < turns.value):
            total, peak, lowest, faintest = self._load()
            finite = total < math.inf
            with emit.when((turn > 0) | ~finite):
                emit.store(call.header.field("unfinished"), call.header.unfinished + 1)
                emit.invoke(layout.exact, self.work, call.arena, *self._outputs(self.x))
            with emit.when((turn < 1) & finite & (peak > 0)):
                emit.invoke(layout.transform, self.work, call.table, call.weights, emit.index(0))
                # With no negative number, a result of zero must be told from a small one.
                level = lowest.where((lowest >= 0) & (layout.signed < 1), faintest)
                with emit.when(level * limit < peak):
                    low, high = self._extremes()
                    spread = (total / self._figure("area")).apply("sqrt") * peak.apply("sqrt")
                    noise = spread.fma(self._figure("norm"), high)
                    trusted = (level * self._figure("gain")).at_least(low) * limit >= noise
                    turns.value = emit.index(1).where(trusted, 2)

    def _outputs(self, x: Scalar) -> tuple[Scalar, Scalar]:
        """The rows and columns of the result from this tile's corner on."""
        call = self.call
        rows = (call.height - call.kernel_y + 1 - self.y).at_most(self.layout.output_rows)
        return rows, call.width - call.kernel_x + 1 - x

    def _load(self) -> tuple[Scalar, Scalar, Scalar, Scalar]:
        """Returns the sum and the peak of magnitudes, the lowest sample and the faintest cell."""
        call, emit, layout, source = self.call, self.emit, self.layout, self.call.views[1]
        total, peak = Variable(emit.constant(0)), Variable(emit.constant(0))
        lowest, faintest = Variable(emit.constant(math.inf)), Variable(emit.constant(math.inf))
        last = call.height - self.y - 1
        with emit.loop(0, layout.rows, CELL) as row:
            # Rows past the image repeat its last one; no output that is stored reads them.
            lines = [source.row(self.y + (row + k).at_most(last)) for k in range(CELL)]
            for x, start in self._halves():
                with emit.loop(0, layout.columns, emit.lanes) as column:
                    mask = emit.first_lanes((call.width - x - column).at_most(emit.lanes))
                    offset = source.offset(x + column, self.channel)
                    cell = [source.load(line + offset, mask).where(mask, 0) for line in lines]
                    for k, samples in enumerate(cell):
                        emit.store(self._place(start, row + k, column), samples)
                    sizes = [abs(samples) for samples in cell]
                    size = _combined(sizes, Vector.__add__)
                    total.value += size
                    peak.value = peak.value.at_least(_combined(sizes, Vector.at_least))
                    least = _combined(cell, Vector.at_most)
                    lowest.value = lowest.value.at_most(least.where(mask, math.inf))
                    # Only a tall window is sure to hold a whole cell.
                    faint = (size / CELL).where(
                        call.kernel_y >= 2 * CELL - 1, _combined(sizes, Vector.at_most)
                    )
                    faintest.value = faintest.value.at_most(faint.where(mask, math.inf))
        return (
            total.value.reduce("add"),
            peak.value.reduce("max"),
            lowest.value.reduce("min"),
            faintest.value.reduce("min"),
        )

    def _extremes(self) -> tuple[Scalar, Scalar]:
        """The least and greatest magnitude of a result."""
        emit = self.emit
        low, high = Variable(emit.constant(math.inf)), Variable(emit.constant(0))
        for x, start in self._halves():
            rows, columns = self._outputs(x)
            columns = columns.at_most(self.layout.output_columns)
            with emit.loop(0, columns, emit.lanes) as column, emit.loop(0, rows) as row:
                size = abs(emit.load(self._place(start, row, column)))
                low.value = low.value.at_most(
                    size.where(emit.first_lanes(columns - column), math.inf)
                )
                high.value = high.value.at_least(size)
        return low.value.reduce("min"), high.value.reduce("max")

    def store(self, top: Scalar, bottom: Scalar) -> None:
        call, emit, layout = self.call, self.emit, self.layout
        with emit.loop(top.at_least(self.y), bottom.at_most(self.y + layout.output_rows)) as y:
            for x, start in self._halves():
                first = (call.left - x).at_least(0)
                stop = (call.right - x).at_most(layout.output_columns)
                finish = Finish(call, y, x, self.channel)
                with emit.loop(first - first % emit.lanes, stop, emit.lanes) as column:
                    sums = emit.load(self._place(start, y - self.y, column))
                    whole = (column >= first) & (column + emit.lanes <= stop)
                    with emit.when(whole, likely=True):
                        finish(sums, column)
                    with emit.when(~whole):
                        finish(
                            sums,
                            column,
                            emit.first_lanes(stop - column) & ~emit.first_lanes(first - column),
                        )


def _combined(cell: list[Vector], combine: Callable[[Vector, Vector], Vector]) -> Vector:
    return combine(combine(cell[0], cell[1]), combine(cell[2], cell[3]))
