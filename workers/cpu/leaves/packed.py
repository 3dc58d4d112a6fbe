"""Spatial packing: tiles of consecutive output positions, with vectors along channels.

A tile may lie in one row, continue into the next or span many, so a narrow image still fills it.
"""

from collections.abc import Callable
from typing import NamedTuple

from haloband.workers.cpu.abi import Variant
from haloband.workers.cpu.leaves.emitter import Emitter, Leaf, Variable, call_at, integers_at, tile
from haloband.workers.cpu.leaves.finish import Finish
from haloband.workers.cpu.leaves.vector import Scalar, Vector
from haloband.workers.cpu.leaves.view import Call
from haloband.workers.cpu.unit import Unit

Sums = list[list[Variable[Vector]]]
"""By position, then by vector."""


class Tile(NamedTuple):
    call: Call
    places: Scalar
    """The address of a row and a column for each position."""
    group: Scalar
    channel: Scalar
    """The first output channel."""
    weights: Scalar
    masks: list[Vector | None]
    """For each vector."""

    def place(self, position: Scalar | int) -> tuple[Scalar, Scalar]:
        read = self.call.emit.read
        at = self.places + position * 16
        return read(at, fixed=False), read(at + 8, fixed=False)

    def corner(self, position: int, line: Scalar) -> Scalar:
        """The first input pixel of a position's window, `line` rows down."""
        call, source, (y, x) = self.call, self.call.views[1], self.place(position)
        return source.row(y * call.stride_y + line) + x * (call.stride_x * source.column_pitch)


def packed(unit: Unit, variant: Variant, body: Callable[[Tile], Sums]) -> Leaf:
    """`variant.shape` starts with the tile's positions and vectors, and 1 if channels are ragged.

    `call.count` is the bytes of `call.weights` for each block of output channels.
    """
    positions, vectors, ragged = variant.shape[:3]
    depth = vectors * unit.lanes(variant.dtype)

    def whole_tile(
        emit: Emitter,
        at: Scalar,
        arena: Scalar,
        count: Scalar,
        group: Scalar,
        channel: Scalar,
        last: Scalar,
        weights: Scalar,
    ) -> None:
        call = Call(emit, variant, at, arena)
        masks = [
            emit.first_lanes(last - channel - vector * emit.lanes) if ragged else None
            for vector in range(vectors)
        ]
        this = Tile(call, arena + call.scratch, group, channel, weights, masks)
        for position, sums in enumerate(body(this)):
            with emit.when(count > position):
                finish = Finish(call, *this.place(position), channel)
                for vector, total in enumerate(sums):
                    finish(total.value, vector * emit.lanes, masks[vector])

    whole = tile(unit, variant.dtype, whole_tile)

    def leaf(at: int, arena: int, top: int, bottom: int) -> None:
        call = call_at(at)
        places, weights = integers_at(arena + call.scratch), call.weights
        each = call.channels // call.groups
        for group in range(call.groups):
            last = (group + 1) * each
            for channel in range(group * each, last, depth):
                y, x = top, call.left
                for count in range((bottom - top) * (call.right - call.left), 0, -positions):
                    for position in range(positions):
                        places[2 * position], places[2 * position + 1] = y, x
                        # Past the end, positions repeat the last one and are not stored.
                        if position + 1 < count:
                            x += 1
                            if x == call.right:
                                y, x = y + 1, call.left
                    whole(at, arena, count, group, channel, last, weights)
                weights += call.count

    return leaf
