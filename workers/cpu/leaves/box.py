"""Window sums, as `BoxSum` describes them: down the columns into a row of scratch, then along it.

`variant.shape` is the window's rows, or 0 if they are summed in runs, and the terms of a result.
`call.table` holds the rung and the offset of each term, and then the radix and the gap of each of
`call.count` rungs above the first. Offsets and gaps are in bytes. `call.weights` is the weight.

The rows of scratch are the rungs, two for the start of a run, and one for each end of a run.
"""

import operator
from collections.abc import Callable
from functools import reduce

from haloband.planner.boxes import RADICES
from haloband.workers.cpu.abi import Variant
from haloband.workers.cpu.leaves.emitter import Emitter, Index, Leaf
from haloband.workers.cpu.leaves.sweep import Tile, cover, edges, sweep
from haloband.workers.cpu.leaves.vector import Scalar, Vector
from haloband.workers.cpu.leaves.view import Call
from haloband.workers.cpu.unit import Unit

VECTORS = 4


def build(unit: Unit, variant: Variant) -> Leaf:
    def prepare(call: Call, channel: Scalar, y: Scalar, top: Scalar) -> None:
        rows = Rows(call, channel)
        if variant.shape[0]:
            rows.add(y, variant.shape[0], None, rows.storing(rows.row(0)))
        else:
            rows.in_runs(y, top)
        rows.climb()

    return sweep(unit, variant, _tile, 1, VECTORS, prepare=prepare)


class Rows:
    def __init__(self, call: Call, channel: Scalar) -> None:
        self.call, self.emit, self.channel = call, call.emit, channel
        self.left, right = edges(call)
        self.right = right + (call.kernel_x - 1) * (call.channels if call.flat else 1)

    def row(self, number: Index) -> Scalar:
        return self.call.arena + self.call.scratch + self.call.plane_pitch * number

    def place(self, x: Scalar) -> Scalar:
        """Bytes along a row of scratch."""
        return (x - self.left) * self.emit.dtype.itemsize

    def storing(self, row: Scalar) -> Callable[[Scalar, Vector], None]:
        return lambda at, sums: self.emit.store(row + at, sums)

    def add(
        self, y: Scalar, count: int, before: Scalar | None, use: Callable[[Scalar, Vector], None]
    ) -> None:
        """Gives `use` each place, and there the row `before` plus `count` weighted input rows."""
        emit, source = self.emit, self.call.views[1]
        lines = [source.row(y + line) for line in range(count)]
        weight = emit.broadcast(self.call.weights)

        def body(x: Scalar, vectors: int, mask: Vector | None) -> None:
            for lanes in range(0, vectors * emit.lanes, emit.lanes):
                offset = source.offset(x + lanes, self.channel)
                at = self.place(x + lanes)
                total = emit.load(before + at) if before else emit.constant(-0.0)
                for line in lines:
                    total = source.load(line + offset, mask).fma(weight, total)
                use(at, total)

        cover(emit, self.left, self.right, 2, body)

    def in_runs(self, y: Scalar, top: Scalar) -> None:
        call, emit, height = self.call, self.emit, self.call.kernel_y
        place, first = y % height, self.call.count + 3
        run, zeros = y - place, self.row(first + height - 1)

        def start(before: Scalar) -> Scalar:
            """Holds the last row of the run, and those after it, up to the window of `before`."""
            return zeros.where(before < 0, self.row(call.count + 1 + (before & 1)))

        with emit.when((place < 1) | (y <= top)):
            with emit.loop(0, self.place(self.right), emit.unit.width) as at:
                emit.store(zeros + at, emit.constant(0))
            # Ends go up the run. A call that begins inside one then catches up on the start.
            with emit.loop(1, height) as step:
                end, early = height - 1 - step, step - (height - place)
                ending = early < 0
                target = self.row(first + end).where(ending, start(early))
                earlier = self.row(first + end + 1).where(ending, start(early - 1))
                line = run + end.where(ending, height - 1 + early)
                self.add(line, 1, earlier, self.storing(target))
        before, after, ends = start(place - 1), start(place), self.row(first + place)

        def join(at: Scalar, begun: Vector) -> None:
            emit.store(after + at, begun)
            emit.store(self.row(0) + at, emit.load(ends + at) + begun)

        self.add(y + height - 1, 1, before, join)

    def climb(self) -> None:
        call, emit, width = self.call, self.emit, self.emit.unit.width
        with emit.loop(0, call.count) as rung:
            radix, gap = _entry(emit, call.table, rung + call.variant.shape[1])
            below, above = self.row(rung), self.row(rung + 1)
            length = self.place(self.right) - (radix - 1) * gap
            for terms in RADICES:
                with emit.when(radix.compare("==", terms)), emit.loop(0, length, 2 * width) as at:
                    for place in (at, at + width):
                        sums = (emit.load(below + gap * term + place) for term in range(terms))
                        emit.store(above + place, reduce(operator.add, sums))


def _entry(emit: Emitter, table: Scalar, number: Index) -> tuple[Scalar, Scalar]:
    return emit.read(table + number * 16), emit.read(table + number * 16 + 8)


def _tile(tile: Tile) -> None:
    call, emit, finish = tile.call, tile.call.emit, tile.finish(tile.y)
    rows = Rows(call, tile.channel)
    entries = (_entry(emit, call.table, term) for term in range(call.variant.shape[1]))
    starts = [rows.row(rung) + offset for rung, offset in entries]
    for lanes in range(0, tile.vectors * emit.lanes, emit.lanes):
        terms = (emit.load(start + rows.place(tile.x + lanes)) for start in starts)
        finish(reduce(operator.add, terms), lanes, tile.mask)
