"""Stencils whose runs of taps go down a column: each vector loaded feeds several output rows.

With runs of one tap it serves any stride and dilation.
"""

from haloband.workers.cpu.abi import ROWS, Variant
from haloband.workers.cpu.leaves.emitter import Leaf
from haloband.workers.cpu.leaves.runs import prefetch, runs
from haloband.workers.cpu.leaves.sweep import Tile, sweep
from haloband.workers.cpu.unit import Unit


def build(unit: Unit, variant: Variant) -> Leaf:
    return sweep(unit, variant, _tile, ROWS, unit.accumulators // 6)


def _tile(tile: Tile) -> None:
    call, emit = tile.call, tile.call.emit
    sums = [[call.total() for _ in range(tile.vectors)] for _ in range(ROWS)]
    if tile.mask is None:
        prefetch(tile, ROWS)
    for run in runs(tile, call.variant.shape):
        taps = [run.tap(index) for index in range(run.length)]
        for line in range(ROWS + run.length - 1):
            for vector in range(tile.vectors):
                samples = run.load(
                    line * call.stride_y if run.length == 1 else line, vector * emit.lanes
                )
                for row in range(max(0, line - run.length + 1), min(ROWS, line + 1)):
                    call.take(sums[row][vector], samples, taps[line - row])
    for row, totals in enumerate(sums):
        with emit.when(tile.y + row < tile.bottom):
            finish = tile.finish(tile.y + row)
            for vector, total in enumerate(totals):
                finish(total.value, vector * emit.lanes, tile.mask)
