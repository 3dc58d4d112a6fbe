"""Moving channels into blocks of pixels, or just picking channels.

`call.table` is the input channel for (output channel, row, column) of a block, which is
`call.kernel_y` rows high; `variant.shape` is its width. Interleaved rows need each place in the
block to take consecutive channels.
"""

from haloband.workers.cpu.abi import Variant
from haloband.workers.cpu.leaves.emitter import Emitter, Leaf, call_at, tile
from haloband.workers.cpu.leaves.finish import Finish
from haloband.workers.cpu.leaves.pixels import Pixel, by_pixel
from haloband.workers.cpu.leaves.vector import Scalar, regrouped
from haloband.workers.cpu.leaves.view import Call
from haloband.workers.cpu.unit import Unit


def build(unit: Unit, variant: Variant) -> Leaf:
    if variant.along == "channels":
        return by_pixel(unit, variant, _pixel)

    def row_tile(emit: Emitter, at: Scalar, arena: Scalar, channel: Scalar, y: Scalar) -> None:
        _row(Call(emit, variant, at, arena), channel, y)

    row = tile(unit, variant.dtype, row_tile)

    def leaf(at: int, arena: int, top: int, bottom: int) -> None:
        for y in range(top, bottom):
            for channel in range(call_at(at).channels):
                row(at, arena, channel, y)

    return leaf


def _origin(call: Call, channel: Scalar | int, y: Scalar, column: Scalar | int) -> Scalar:
    """The input row, at the channel for `column` of a block."""
    source, (block,) = call.views[1], call.variant.shape
    entry = (call.kernel_y * channel + y % call.kernel_y) * block + column
    return source.row(y // call.kernel_y) + source.offset(0, call.emit.read(call.table + entry * 8))


def _pixel(call: Call, y: Scalar, x: Scalar) -> Pixel:
    source, (block,) = call.views[1], call.variant.shape
    start = _origin(call, 0, y, x % block) + source.offset(x // block, 0)
    return lambda channel, mask: source.load(start + source.lane_pitch * channel, mask)


def _row(call: Call, channel: Scalar, y: Scalar) -> None:
    emit, source, (block,) = call.emit, call.views[1], call.variant.shape
    lanes, stop = emit.lanes, (call.right + block - 1) // block
    starts = [_origin(call, channel, y, column) for column in range(block)]
    with emit.loop(call.left // block, stop, lanes) as x:
        finish, mask = Finish(call, y, x * block, channel), emit.first_lanes(stop - x)
        planes = [source.load(start + source.offset(x, 0), mask) for start in starts]
        for first in range(0, block * lanes, lanes):
            samples = regrouped(
                planes, [at % block * lanes + at // block for at in range(first, first + lanes)]
            )
            skipped, wanted = (edge - x * block - first for edge in (call.left, call.right))
            whole = (skipped <= 0) & (wanted >= lanes)
            with emit.when(whole, likely=True):
                finish(samples, first)
            with emit.when(~whole):
                finish(samples, first, emit.first_lanes(wanted) & ~emit.first_lanes(skipped))
