"""Stencils whose runs of taps go down a column: each vector loaded feeds several output rows.

With runs of one tap it serves any stride and dilation. `variant.shape` starts with a tile's rows.
"""

from haloband.workers.cpu.abi import Variant
from haloband.workers.cpu.leaves.emitter import Leaf
from haloband.workers.cpu.leaves.runs import prefetch, runs
from haloband.workers.cpu.leaves.sweep import Tile, sweep
from haloband.workers.cpu.unit import Unit


def build(unit: Unit, variant: Variant) -> Leaf:
    rows = variant.shape[0]
    return sweep(unit, variant, _tile, rows, min(unit.accumulators * 2 // 3 // rows, 8))


def _tile(tile: Tile) -> None:
    call, emit, (rows, *lengths) = tile.call, tile.call.emit, tile.call.variant.shape
    sums = [[call.total() for _ in range(tile.vectors)] for _ in range(rows)]
    if tile.mask is None:
        prefetch(tile, rows)
    for run in runs(tile, lengths):
        taps = [run.tap(index) for index in range(run.length)]
        for line in range(rows + run.length - 1):
            for vector in range(tile.vectors):
                samples = run.load(
                    line * call.stride_y if run.length == 1 else line, vector * emit.lanes
                )
                for row in range(max(0, line - run.length + 1), min(rows, line + 1)):
                    call.take(sums[row][vector], samples, taps[line - row])
    for row, totals in enumerate(sums):
        with emit.when(tile.y + row < tile.bottom):
            finish = tile.finish(tile.y + row)
            for vector, total in enumerate(totals):
                finish(total.value, vector * emit.lanes, tile.mask)
