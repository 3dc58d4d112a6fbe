"""Covering a call's rectangle with tiles whose vectors run along its rows."""

from collections.abc import Callable

from haloband.workers.cpu.abi import Variant
from haloband.workers.cpu.leaves.emitter import Emitter, Leaf, call_at, tile
from haloband.workers.cpu.leaves.vector import Scalar, Vector
from haloband.workers.cpu.leaves.view import Call
from haloband.workers.cpu.unit import Unit

RowTile = Callable[[Call, Scalar, Scalar, Scalar, Scalar, int, Vector | None], None]
"""Takes the call, a channel, the first row, the call's bottom, a column, a count of vectors, and
the mask of the only vector if it is ragged."""


def sweep(
    unit: Unit, variant: Variant, body: RowTile, rows: int, vectors: int, spacing: int = 1
) -> Leaf:
    """Wide tiles while they fit, then masked ones of one vector.

    The vectors of a wide tile lie `spacing` vectors apart, and that many tiles fill the gaps.
    """

    def wide_tile(
        emit: Emitter, at: Scalar, arena: Scalar, c: Scalar, y: Scalar, end: Scalar, x: Scalar
    ) -> None:
        body(Call(emit, variant, at, arena), c, y, end, x, vectors, None)

    def ragged_tile(
        emit: Emitter,
        at: Scalar,
        arena: Scalar,
        c: Scalar,
        y: Scalar,
        end: Scalar,
        x: Scalar,
        count: Scalar,
    ) -> None:
        body(Call(emit, variant, at, arena), c, y, end, x, 1, emit.first_lanes(count))

    wide, ragged = tile(unit, variant.dtype, wide_tile), tile(unit, variant.dtype, ragged_tile)
    lanes, flat = unit.lanes(variant.dtype), variant.along == "flat"
    width = lanes * vectors * spacing

    def leaf(at: int, arena: int, top: int, bottom: int) -> None:
        call = call_at(at)
        samples = call.channels if flat else 1
        left, right = call.left * samples, call.right * samples
        whole = right - (right - left) % width
        for channel in range(call.channels // samples):
            for y in range(top, bottom, rows):
                for x in range(left, whole, width):
                    for gap in range(spacing):
                        wide(at, arena, channel, y, bottom, x + gap * lanes)
                for x in range(whole, right, lanes):
                    ragged(at, arena, channel, y, bottom, x, right - x)

    return leaf
