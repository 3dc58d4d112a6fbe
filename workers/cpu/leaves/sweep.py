"""Covering a call's rectangle with tiles whose vectors run along its rows."""

from collections.abc import Callable
from typing import NamedTuple

from haloband.workers.cpu.abi import LINE, ROWS, Variant
from haloband.workers.cpu.leaves.emitter import Emitter, Leaf, call_at, tile
from haloband.workers.cpu.leaves.finish import Finish
from haloband.workers.cpu.leaves.vector import Overlap, Scalar, Vector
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


def edges(call: Call) -> tuple[Scalar, Scalar]:
    """The call's columns; in a flat row, their samples."""
    samples = call.channels if call.flat else 1
    return call.left * samples, call.right * samples


def cover(
    emit: Emitter,
    left: Scalar,
    right: Scalar,
    vectors: int,
    body: Callable[[Scalar, int, Vector | None], None],
) -> None:
    """Runs `body(x, vectors, mask)` along a row. It may be run twice on a sample."""
    middle = right - (right - left) % (vectors * emit.lanes)
    with emit.loop(left, middle, vectors * emit.lanes) as x:
        body(x, vectors, None)
    _remainder(emit, left, middle, right, lambda x, mask: body(x, 1, mask))


def _remainder(
    emit: Emitter, edge: Scalar, left: Scalar, right: Scalar, body: Callable[[Scalar, Vector], None]
) -> None:
    """Single vectors. Where masks are slow, the last moves back instead, but not past `edge`."""
    if not emit.unit.masks:
        last = right - emit.lanes
        with emit.when(last >= edge, likely=True), emit.loop(left, right, emit.lanes) as x:
            fresh = ~emit.first_lanes(x - last)
            body(x.at_most(last), Overlap(emit.builder, fresh.value))
        left = right.where(last >= edge, left)
    with emit.loop(left, right, emit.lanes) as x:
        body(x, emit.first_lanes(right - x))


def sweep(
    unit: Unit,
    variant: Variant,
    body: Body,
    rows: int,
    vectors: int,
    sliding: Callable[[Tile], Body] | None = None,
    prepare: Callable[[Call, Scalar, Scalar, Scalar], None] | None = None,
) -> Leaf:
    """Wide tiles while they fit, then ragged ones of one vector.

    `sliding` takes the first wide tile and gives a body for them all, which may carry registers
    from one to the next and read a vector further. `prepare` comes before each row of tiles, and
    takes the call, the channel, that row and the call's first. A result that is streamed must be
    swept one row at a time, since each row's wide tiles start at its own first whole cache line.
    """
    flat, streams = variant.along == "flat", variant.views[0].streams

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
        _remainder(
            emit,
            edges(call)[0],
            left,
            right,
            lambda x, mask: body(Tile(call, c, y, end, x, 1, mask)),
        )

    def run(
        emit: Emitter, at: Scalar, arena: Scalar, c: Scalar, y: Scalar, top: Scalar, end: Scalar
    ) -> None:
        call, width = Call(emit, variant, at, arena), emit.lanes * vectors
        left, right = edges(call)
        if prepare:
            prepare(call, c, y, top)
        # A vector that has moved back must not touch a line that is streamed.
        spare = emit.lanes * bool(sliding or (streams and not unit.masks))
        grain = emit.lanes if sliding else width
        if streams:
            result, grain = call.views[0], max(grain, LINE // emit.dtype.itemsize)
            skew = (0 - result.row(y) - result.offset(left, c)) % LINE // result.dtype.itemsize
            if not unit.masks:
                skew = (skew + LINE // result.dtype.itemsize).where(
                    (skew > 0) & (skew < emit.lanes), skew
                )
            head = (left + skew).where(left + skew + grain + spare <= right, right)
            emit.call(ragged, at, arena, c, y, end, left, head)
            # The ends of a row are stored as usual, and a miss there would hold up the stream.
            below = result.row(y + ROWS)
            emit.prefetch(below + result.offset(left, c))
            for back in range(3 if sliding else vectors + 1):
                emit.prefetch(
                    below + result.offset((right - 1 - back * emit.lanes).at_least(left), c)
                )
            left = head
        room = (right - left - spare).at_least(0)
        whole = left + room - room % grain
        middle = whole - (whole - left) % width
        with emit.when(left < whole):
            first = Tile(call, c, y, end, left, vectors)
            wide = sliding(first) if sliding else body
            with emit.loop(left, middle, width) as x:
                wide(first._replace(x=x))
            if sliding:
                with emit.loop(middle, whole, emit.lanes) as x:
                    wide(first._replace(x=x, vectors=1))
        emit.call(ragged, at, arena, c, y, end, whole if sliding else middle, right)

    row_of_tiles = tile(unit, variant.dtype, run, inline=False)

    def leaf(at: int, arena: int, top: int, bottom: int) -> None:
        for channel in range(1 if flat else call_at(at).channels):
            for y in range(top, bottom, rows):
                row_of_tiles(at, arena, channel, y, top, bottom)

    return leaf
