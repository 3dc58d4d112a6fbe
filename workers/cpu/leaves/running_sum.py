"""Window sums whose cost does not grow with the window, by the method of van Herk, Gil and Werman.

`variant.shape` is the axis. The window's length is `call.count`. Sums across a row are made on a
transposed patch, where each lane is a row.
"""

from collections.abc import Callable, Sequence

from haloband.workers.cpu.abi import Variant
from haloband.workers.cpu.leaves.emitter import Emitter, Index, Leaf, Variable, call_at, tile
from haloband.workers.cpu.leaves.finish import Finish
from haloband.workers.cpu.leaves.sweep import Tile, sweep
from haloband.workers.cpu.leaves.vector import Scalar, Vector, transposed
from haloband.workers.cpu.leaves.view import Call
from haloband.workers.cpu.unit import Unit

FLUSH = 32
"""Terms are added up in batches of this many, which keeps a long sum accurate."""


def build(unit: Unit, variant: Variant) -> Leaf:
    if variant.shape[0] == 0:
        return sweep(unit, variant, _down, rows=1 << 40, vectors=unit.accumulators // 6)

    def patch_tile(
        emit: Emitter,
        at: Scalar,
        arena: Scalar,
        c: Scalar,
        y: Scalar,
        end: Scalar,
        left: Scalar,
        right: Scalar,
    ) -> None:
        _across(Call(emit, variant, at, arena), c, y, end, left, right)

    patch = tile(unit, variant.dtype, patch_tile)
    lanes, flat = unit.lanes(variant.dtype), variant.along == "flat"

    def leaf(at: int, arena: int, top: int, bottom: int) -> None:
        call = call_at(at)
        # `call.inputs` is the columns in a patch: whole runs, few enough to stay in cache.
        first = call.left - call.left % call.count
        for channel in range(1 if flat else call.channels):
            for y in range(top, bottom, lanes):
                for x in range(first, call.right, call.inputs):
                    left = x if x > call.left else call.left
                    right = x + call.inputs if x + call.inputs < call.right else call.right
                    patch(at, arena, channel, y, bottom, left, right)

    return leaf


class _Total:
    def __init__(self, emit: Emitter, vectors: int) -> None:
        self.emit = emit
        self.sums = [[Variable(emit.constant(0)) for _ in range(2)] for _ in range(vectors)]

    def add(self, terms: Sequence[Vector], number: Scalar) -> list[Vector]:
        totals = []
        for (earlier, batch), term in zip(self.sums, terms, strict=True):
            batch.value += term
            totals.append(earlier.value + batch.value)
        with self.emit.when((number % FLUSH).compare("==", FLUSH - 1), likely=False):
            for (earlier, batch), total in zip(self.sums, totals, strict=True):
                earlier.value, batch.value = total, self.emit.constant(0)
        return totals


def _scan(
    call: Call,
    start: Scalar,
    stop: Scalar,
    vectors: int,
    load: Callable[[Scalar], list[Vector]],
    keep: Callable[[Scalar, Scalar], Scalar],
    put: Callable[[Scalar, list[Vector]], None],
) -> None:
    """Puts sums `start` to `stop`. `keep` says where the first part of a sum in a run may wait."""
    emit, length = call.emit, call.count
    places = range(0, vectors * emit.unit.width, emit.unit.width)
    with emit.loop(start - start % length, stop, length) as run:
        first, end = run.at_least(start), run + length
        total = _Total(emit, vectors)
        with emit.loop(0, end - first) as number:
            at = end - 1 - number
            for place, tail in zip(places, total.add(load(at), number), strict=True):
                emit.store(keep(at, run) + place, tail)
        total = _Total(emit, vectors)
        heads = [Variable(emit.constant(0)) for _ in places]
        with emit.loop(run, end.at_most(stop)) as at:
            with emit.when(at > run):
                for head, value in zip(
                    heads, total.add(load(at + length - 1), at - run), strict=True
                ):
                    head.value = value
            with emit.when(at >= first):
                tails = [emit.load(keep(at, run) + place) for place in places]
                put(at, [tail + head.value for tail, head in zip(tails, heads, strict=True)])


def _down(tile: Tile) -> None:
    call, channel, top, end, x, vectors, mask = tile
    emit, source = call.emit, call.views[1]

    def load(y: Scalar) -> list[Vector]:
        start = source.row(y) + source.offset(x, channel)
        return [
            source.load(start + source.lane_pitch * (v * emit.lanes), mask) for v in range(vectors)
        ]

    def keep(y: Scalar, run: Scalar) -> Scalar:
        return call.arena + call.scratch + (y - run) * (vectors * emit.unit.width)

    def put(y: Scalar, sums: list[Vector]) -> None:
        finish = Finish(call, y, x, channel)
        for vector, total in enumerate(sums):
            finish(total, vector * emit.lanes, mask)

    _scan(call, top, end, vectors, load, keep, put)


def _across(
    call: Call, channel: Scalar, y: Scalar, end: Scalar, left: Scalar, right: Scalar
) -> None:
    emit, source, lanes, width = call.emit, call.views[1], call.emit.lanes, call.emit.unit.width
    samples: Index = call.channels if call.variant.along == "flat" else 1
    first, last, needed = left * samples, right * samples, (right + call.count - 1) * samples
    terms = call.arena + call.scratch
    sums = terms + (needed - first + lanes) * width

    with emit.loop(first, needed, lanes) as x:
        mask, offset = emit.first_lanes(needed - x), source.offset(x, channel)
        rows = [source.row((y + lane).at_most(end - 1)) + offset for lane in range(lanes)]
        for lane, column in enumerate(transposed([source.load(row, mask) for row in rows])):
            emit.store(terms + (x - first + lane) * width, column)

    with emit.loop(0, samples) as sample:

        def place(x: Scalar) -> Scalar:
            return (x * samples + sample - first) * width

        _scan(
            call,
            left,
            right,
            1,
            lambda x: [emit.load(terms + place(x))],
            lambda x, _: sums + place(x),
            lambda x, totals: emit.store(sums + place(x), totals[0]),
        )

    # Back to rows, in place, so that each row is then stored in one sweep.
    with emit.loop(sums, sums + (last - first) * width, lanes * width) as square:
        for lane, row in enumerate(
            transposed([emit.load(square + k * width) for k in range(lanes)])
        ):
            emit.store(square + lane * width, row)
    whole = (last - first) // lanes * lanes
    with emit.loop(0, (end - y).at_most(lanes)) as line:
        finish = Finish(call, y + line, first, channel)
        with emit.loop(0, whole, lanes) as x:
            finish(emit.load(sums + (x + line) * width), x)
        with emit.when(first + whole < last):
            mask = emit.first_lanes(last - first - whole)
            finish(emit.load(sums + (whole + line) * width), whole, mask)
