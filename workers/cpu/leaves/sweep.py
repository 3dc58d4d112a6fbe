"""Covering a call's rectangle with tiles whose vectors run along its rows."""

from collections.abc import Callable
from typing import NamedTuple

from haloband.workers.cpu.abi import ROWS, Variant
from haloband.workers.cpu.leaves.emitter import Emitter, Leaf, call_at, tile
from haloband.workers.cpu.leaves.finish import Finish
from haloband.workers.cpu.leaves.vector import Scalar, Vector
from haloband.workers.cpu.leaves.view import Call
from haloband.workers.cpu.unit import Unit


class Tile(NamedTuple):
    call: Call
    channel: Scalar
    y: Scalar
    bottom: Scalar
    """Of the call. Rows from here on are not stored."""
    x: Scalar
    vectors: int
    mask: Vector | None = None
    """Of the only vector, if the tile is ragged."""

    def finish(self, y: Scalar) -> Finish:
        return Finish(self.call, y, self.x, self.channel)


Body = Callable[[Tile], None]


def sweep(
    unit: Unit,
    variant: Variant,
    body: Body,
    rows: int,
    vectors: int,
    sliding: Callable[[Tile], Body] | None = None,
) -> Leaf:
    """Wide tiles while they fit, then masked ones of one vector.

    `sliding` takes the first wide tile and gives a body for them all, which may carry registers
    from one to the next and read a vector further. A result that is streamed must be swept one row
    at a time, since each row's wide tiles start at its own first aligned sample.
    """
    flat = variant.along == "flat"

    def ragged(
        emit: Emitter,
        at: Scalar,
        arena: Scalar,
        c: Scalar,
        y: Scalar,
        end: Scalar,
        left: Scalar,
        right: Scalar,
    ) -> None:
        call = Call(emit, variant, at, arena)
        with emit.loop(left, right, emit.lanes) as x:
            body(Tile(call, c, y, end, x, 1, emit.first_lanes(right - x)))

    def run(emit: Emitter, at: Scalar, arena: Scalar, c: Scalar, y: Scalar, end: Scalar) -> None:
        call, width = Call(emit, variant, at, arena), emit.lanes * vectors
        left, right = (edge * call.channels if flat else edge for edge in (call.left, call.right))
        if variant.views[0].streams:
            result = call.views[0]
            skew = (0 - result.row(y) - result.offset(left, c)) % unit.width
            head = (left + skew // result.dtype.itemsize).at_most(right)
            emit.call(ragged, at, arena, c, y, end, left, head)
            # The ends of a row are stored as usual, and a miss there would hold up the stream.
            below = result.row(y + ROWS)
            emit.prefetch(below + result.offset(left, c))
            for back in range(3 if sliding else vectors + 1):
                emit.prefetch(
                    below + result.offset((right - 1 - back * emit.lanes).at_least(left), c)
                )
            left = head
        room = (right - left - (emit.lanes if sliding else 0)).at_least(0)
        middle = left + room - room % width
        whole = left + room - room % emit.lanes if sliding else middle
        with emit.when(left < whole):
            first = Tile(call, c, y, end, left, vectors)
            wide = sliding(first) if sliding else body
            with emit.loop(left, middle, width) as x:
                wide(first._replace(x=x))
            if sliding:
                with emit.loop(middle, whole, emit.lanes) as x:
                    wide(first._replace(x=x, vectors=1))
        emit.call(ragged, at, arena, c, y, end, whole, right)

    row_of_tiles = tile(unit, variant.dtype, run)

    def leaf(at: int, arena: int, top: int, bottom: int) -> None:
        for channel in range(1 if flat else call_at(at).channels):
            for y in range(top, bottom, rows):
                row_of_tiles(at, arena, channel, y, bottom)

    return leaf
