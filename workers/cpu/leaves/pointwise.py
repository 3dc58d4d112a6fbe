"""A formula on its own. Loading and storing a strip are the simplest cases."""

from haloband.workers.cpu.abi import Variant
from haloband.workers.cpu.leaves.emitter import Emitter, Leaf, tile
from haloband.workers.cpu.leaves.finish import Finish
from haloband.workers.cpu.leaves.sweep import sweep
from haloband.workers.cpu.leaves.vector import Scalar, Vector
from haloband.workers.cpu.leaves.view import Call
from haloband.workers.cpu.unit import Unit


def build(unit: Unit, variant: Variant) -> Leaf:
    if variant.along != "channels":
        return sweep(unit, variant, _along_rows, rows=1, vectors=2)

    def pixels(emit: Emitter, at: Scalar, arena: Scalar, y: Scalar) -> None:
        call = Call(emit, variant, at, arena)
        whole = call.channels - call.channels % emit.lanes
        with emit.loop(call.left, call.right) as x:
            finish = Finish(call, y, x, 0)
            with emit.loop(0, whole, emit.lanes) as channel:
                finish(None, channel)
            with emit.when(whole < call.channels):
                finish(None, whole, emit.first_lanes(call.channels - whole))

    row = tile(unit, variant.dtype, pixels)

    def leaf(at: int, arena: int, top: int, bottom: int) -> None:
        for y in range(top, bottom):
            row(at, arena, y)

    return leaf


def _along_rows(
    call: Call, channel: Scalar, y: Scalar, _: Scalar, x: Scalar, vectors: int, mask: Vector | None
) -> None:
    finish = Finish(call, y, x, channel)
    for vector in range(vectors):
        finish(None, vector * call.emit.lanes, mask)
