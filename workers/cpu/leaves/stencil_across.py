"""Stencils whose runs of taps go along a row.

Rather than load the row again for each tap, it keeps one sum for each place in a run, and shifts
those sums into line at the end. `variant.shape` starts with the samples in a pixel.
"""

from haloband.workers.cpu.abi import Variant
from haloband.workers.cpu.leaves.emitter import Leaf, Variable
from haloband.workers.cpu.leaves.runs import prefetch, runs
from haloband.workers.cpu.leaves.sweep import Body, Tile, sweep
from haloband.workers.cpu.leaves.vector import Vector
from haloband.workers.cpu.unit import Unit


def build(unit: Unit, variant: Variant) -> Leaf:
    longest = variant.shape[1]
    # Registers: the sums and a row of samples, a carry for each shifted sum, and one tap.
    vectors = min((unit.accumulators * 4 // 3 - longest) // (longest + 1), 6)
    return sweep(unit, variant, _ragged, 1, vectors, _sliding)


def _sums(tile: Tile, lanes: int, *, shifted: bool) -> list[list[Vector]]:
    """By place in a run and then by vector, from `lanes` past the tile's first sample."""
    emit, (pixel, *lengths) = tile.call.emit, tile.call.variant.shape
    starts = range(lanes, lanes + tile.vectors * emit.lanes, emit.lanes)
    sums = [[Variable(emit.constant(0)) for _ in starts] for _ in range(lengths[0])]
    for run in runs(tile, lengths):
        for place in range(run.length):
            if shifted or not place:
                samples = [run.load(0, start + place * pixel) for start in starts]
            tap = run.tap(place)
            for total, vector in zip(sums[place], samples, strict=True):
                emit.accumulate(total, vector, tap)
    return [[total.value for total in totals] for totals in sums]


def _added(terms: list[Vector]) -> Vector:
    half = len(terms) // 2
    return _added(terms[:half]) + _added(terms[half:]) if half else terms[0]


def _ragged(tile: Tile) -> None:
    sums = [totals[0] for totals in _sums(tile, 0, shifted=True)]
    tile.finish(tile.y)(_added(sums), 0, tile.mask)


def _sliding(first: Tile) -> Body:
    lanes, pixel = first.call.emit.lanes, first.call.variant.shape[0]
    carries = [Variable(totals[0]) for totals in _sums(first._replace(vectors=1), 0, shifted=False)]

    def wide(tile: Tile) -> None:
        prefetch(tile, 1)
        sums, finish = _sums(tile, lanes, shifted=False), tile.finish(tile.y)
        for vector in range(tile.vectors):
            terms = []
            for place, (carry, totals) in enumerate(zip(carries, sums, strict=True)):
                shift = place * pixel
                terms.append(carry.value.shuffle(totals[vector], range(shift, shift + lanes)))
                carry.value = totals[vector]
            finish(_added(terms), vector * lanes)

    return wide
