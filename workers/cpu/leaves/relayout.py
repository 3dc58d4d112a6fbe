"""Turning planar rows into interleaved ones, or back, converting types on the way.

`variant.shape` is 1 to interleave or 0 to separate; and then the channel count if it is small and
the interleaved pixels leave no gaps, or else 0.
"""

from haloband.workers.cpu.abi import Variant
from haloband.workers.cpu.leaves.emitter import Emitter, Leaf, call_at, tile
from haloband.workers.cpu.leaves.vector import Scalar, Vector, regrouped, transposed
from haloband.workers.cpu.leaves.view import Call
from haloband.workers.cpu.unit import Unit


def build(unit: Unit, variant: Variant) -> Leaf:
    move = _few_channels if variant.shape[1] else _square

    def whole_tile(
        emit: Emitter, at: Scalar, arena: Scalar, y: Scalar, x: Scalar, c: Scalar
    ) -> None:
        move(Call(emit, variant, at, arena), y, x, c, False)

    def ragged_tile(
        emit: Emitter, at: Scalar, arena: Scalar, y: Scalar, x: Scalar, c: Scalar
    ) -> None:
        move(Call(emit, variant, at, arena), y, x, c, True)

    whole, ragged = tile(unit, variant.dtype, whole_tile), tile(unit, variant.dtype, ragged_tile)
    lanes = unit.lanes(variant.dtype)
    depth = variant.shape[1] or lanes

    def leaf(at: int, arena: int, top: int, bottom: int) -> None:
        call = call_at(at)
        for y in range(top, bottom):
            for channel in range(0, call.channels, depth):
                for x in range(call.left, call.right, lanes):
                    if x + lanes <= call.right and channel + depth <= call.channels:
                        whole(at, arena, y, x, channel)
                    else:
                        ragged(at, arena, y, x, channel)

    return leaf


def _few_channels(call: Call, y: Scalar, x: Scalar, _: Scalar, ragged: bool) -> None:
    emit, (interleave, channels) = call.emit, call.variant.shape
    lanes, (target, source) = emit.lanes, call.views
    planar, pixels = (source, target) if interleave else (target, source)
    count = (call.right - x).at_most(lanes)
    start = pixels.row(y) + pixels.offset(x, 0)
    runs = [
        (
            start + pixels.lane_pitch * (run * lanes),
            _mask(emit, count * channels - run * lanes, ragged),
        )
        for run in range(channels)
    ]
    planes = [
        (planar.row(y) + planar.offset(x, channel), _mask(emit, count, ragged))
        for channel in range(channels)
    ]
    loaded = [source.load(*place) for place in (planes if interleave else runs)]
    for index, (address, mask) in enumerate(runs if interleave else planes):
        if interleave:
            samples = range(index * lanes, (index + 1) * lanes)
            order = [at % channels * lanes + at // channels for at in samples]
        else:
            order = [lane * channels + index for lane in range(lanes)]
        target.store(address, regrouped(loaded, order), mask)


def _square(call: Call, y: Scalar, x: Scalar, channel: Scalar, ragged: bool) -> None:
    emit, (target, source) = call.emit, call.views
    columns = (call.right - x).at_most(emit.lanes)
    channels = (call.channels - channel).at_most(emit.lanes)
    read, written = (channels, columns) if call.variant.shape[0] else (columns, channels)
    read_pitch, write_pitch = (
        (source.channel_pitch, target.column_pitch)
        if call.variant.shape[0]
        else (source.column_pitch, target.channel_pitch)
    )
    origin, destination = (view.row(y) + view.offset(x, channel) for view in (source, target))
    if not ragged:
        square = [source.load(origin + read_pitch * line) for line in range(emit.lanes)]
        for line, vector in enumerate(transposed(square)):
            target.store(destination + write_pitch * line, vector)
        return
    patch, width = call.arena + call.scratch, emit.unit.width
    with emit.loop(0, read) as at:
        emit.store(
            patch + at * width, source.load(origin + read_pitch * at, emit.first_lanes(written))
        )
    square = [emit.load(patch + line * width) for line in range(emit.lanes)]
    for line, vector in enumerate(transposed(square)):
        emit.store(patch + line * width, vector)
    with emit.loop(0, written) as at:
        target.store(
            destination + write_pitch * at, emit.load(patch + at * width), emit.first_lanes(read)
        )


def _mask(emit: Emitter, count: Scalar, ragged: bool) -> Vector | None:
    return emit.first_lanes(count) if ragged else None
