"""Small filters, separable passes and depthwise layers, with vectors along rows.

Taps come in runs. The taps of a run are one row apart, or else as far apart as the tile's vectors,
so that each vector loaded feeds several sums. Zero taps are simply in no run.

`variant.shape` is the spacing of the tile's vectors if runs go across, or 0 if they go down; and
then the lengths of run that occur. For each length, `call.table` holds a count and that many pairs
of a first row and column; `call.weights` holds the taps in the same order, `call.count` a channel.
"""

from haloband.workers.cpu.abi import Variant
from haloband.workers.cpu.leaves.emitter import Leaf, Variable
from haloband.workers.cpu.leaves.finish import Finish
from haloband.workers.cpu.leaves.sweep import sweep
from haloband.workers.cpu.leaves.vector import Scalar, Vector
from haloband.workers.cpu.leaves.view import Call
from haloband.workers.cpu.unit import Unit

ROWS = 4
Sums = dict[tuple[int, int], Variable[Vector]]


def build(unit: Unit, variant: Variant) -> Leaf:
    vectors = unit.accumulators // 6
    return sweep(unit, variant, _tile, ROWS, vectors, max(variant.shape[0], 1))


def _tile(
    call: Call,
    channel: Scalar,
    y: Scalar,
    end: Scalar,
    x: Scalar,
    vectors: int,
    mask: Vector | None,
) -> None:
    emit, (across, *lengths) = call.emit, call.variant.shape
    size, gap = emit.dtype.itemsize, emit.lanes * max(across, 1)
    sums = {(r, v): Variable(emit.constant(0)) for r in range(ROWS) for v in range(vectors)}
    plane = emit.read(call.header.field("plane")) + channel
    table, weights = call.table, call.weights + plane * call.count * size
    for length in lengths:
        runs = emit.read(table)
        with emit.loop(0, runs) as run:
            line, column = emit.read(table + run * 16 + 8), emit.read(table + run * 16 + 16)
            taps = [emit.broadcast(weights + (run * length + tap) * size) for tap in range(length)]
            offset = call.views[1].offset(x * call.stride_x + column, channel)
            _add_run(call, sums, taps, y * call.stride_y + line, offset, gap, mask)
        table, weights = table + runs * 16 + 8, weights + runs * (length * size)
    for row in range(ROWS):
        with emit.when(y + row < end):
            finish = Finish(call, y + row, x, channel)
            for vector in range(vectors):
                finish(sums[row, vector].value, vector * gap, mask)


def _add_run(
    call: Call,
    sums: Sums,
    taps: list[Vector],
    line: Scalar,
    offset: Scalar,
    gap: int,
    mask: Vector | None,
) -> None:
    source, across = call.views[1], call.variant.shape[0] > 0
    pitch = source.lane_pitch if source.access.stride else source.column_pitch * call.stride_x
    # What each load feeds: every sum meets the taps in their order.
    feeds: dict[tuple[int, int], list[tuple[Variable[Vector], Vector]]] = {}
    for (row, vector), total in sums.items():
        for index, tap in enumerate(taps):
            place = (row, vector + index) if across else (row + index, vector)
            feeds.setdefault(place, []).append((total, tap))
    step = call.stride_y if len(taps) == 1 else 1
    starts = {row: source.row(line + row * step) + offset for row in sorted({r for r, _ in feeds})}
    for row, vector in sorted(feeds):
        samples = source.load(starts[row] + pitch * (vector * gap), mask, pitch)
        for total, tap in feeds[row, vector]:
            total.value = samples.fma(tap, total.value)
