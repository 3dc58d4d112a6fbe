"""Covering a call's rectangle pixel by pixel, with vectors along channels."""

from collections.abc import Callable

from haloband.workers.cpu.abi import Variant
from haloband.workers.cpu.leaves.emitter import Emitter, Leaf, tile
from haloband.workers.cpu.leaves.finish import Finish
from haloband.workers.cpu.leaves.vector import Scalar, Vector
from haloband.workers.cpu.leaves.view import Call
from haloband.workers.cpu.unit import Unit

Pixel = Callable[[Scalar, Vector | None], Vector | None]
"""Gives the vector that starts at a channel, under a mask."""


def by_pixel(unit: Unit, variant: Variant, body: Callable[[Call, Scalar, Scalar], Pixel]) -> Leaf:
    """`body` takes the call, a row and a column."""

    def pixels(emit: Emitter, at: Scalar, arena: Scalar, y: Scalar) -> None:
        call = Call(emit, variant, at, arena)
        whole = call.channels - call.channels % emit.lanes
        with emit.loop(call.left, call.right) as x:
            pixel, finish = body(call, y, x), Finish(call, y, x, 0)
            with emit.loop(0, whole, emit.lanes) as channel:
                finish(pixel(channel, None), channel)
            with emit.when(whole < call.channels):
                mask = emit.first_lanes(call.channels - whole)
                finish(pixel(whole, mask), whole, mask)

    row = tile(unit, variant.dtype, pixels)

    def leaf(at: int, arena: int, top: int, bottom: int) -> None:
        for y in range(top, bottom):
            row(at, arena, y)

    return leaf
