"""Copying planar rows whose columns lie far apart, as in Fortran order.

Where a run of rows lies side by side, it is read down the columns and transposed.
"""

from haloband.workers.cpu.abi import Variant
from haloband.workers.cpu.leaves.emitter import Emitter, Leaf, call_at, tile
from haloband.workers.cpu.leaves.vector import Scalar, transposed
from haloband.workers.cpu.leaves.view import Call, View
from haloband.workers.cpu.unit import Unit

AHEAD = 16
"""Columns. The processor does not foresee such long steps by itself."""


def build(unit: Unit, variant: Variant) -> Leaf:
    def columns_tile(
        emit: Emitter, at: Scalar, arena: Scalar, c: Scalar, top: Scalar, bottom: Scalar, x: Scalar
    ) -> None:
        _columns(Call(emit, variant, at, arena), c, top, bottom, x)

    columns, lanes = tile(unit, variant.dtype, columns_tile), unit.lanes(variant.dtype)

    def leaf(at: int, arena: int, top: int, bottom: int) -> None:
        call = call_at(at)
        for channel in range(call.channels):
            for x in range(call.left, call.right, lanes):
                columns(at, arena, channel, top, bottom, x)

    return leaf


def _columns(call: Call, channel: Scalar, top: Scalar, bottom: Scalar, x: Scalar) -> None:
    emit, (target, source), lanes = call.emit, call.views, call.emit.lanes
    down = View(call, source.address, source.access._replace(stride=1))
    origin, destination = source.offset(x, channel), target.offset(x, channel)
    with emit.loop(top, bottom, lanes) as y:
        end = (y + lanes).at_most(bottom)
        run = (source.row(end - 1) - source.row(y)).compare("==", (lanes - 1) * down.lane_pitch)
        square = run & (y + lanes <= bottom) & (x + lanes <= call.right)
        with emit.when(square, likely=True):
            starts = [source.row(y) + origin + source.column_pitch * k for k in range(lanes)]
            for start in starts:
                emit.prefetch(start + source.column_pitch * AHEAD)
            for line, row in enumerate(transposed([down.load(start) for start in starts])):
                target.store(target.row(y + line) + destination, row)
        with emit.when(~square), emit.loop(y, end) as each:
            mask = emit.first_lanes(call.right - x)
            target.store(
                target.row(each) + destination, source.load(source.row(each) + origin, mask), mask
            )
