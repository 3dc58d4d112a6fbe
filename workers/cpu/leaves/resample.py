"""Interpolating along one axis. `variant.shape` is that axis and the taps of an output.

`call.table` holds each tap's input and `call.weights` its weight, as (tap, output) with
`call.count` outputs.
"""

from collections.abc import Callable

import numpy as np

from haloband.workers.cpu.abi import Variant
from haloband.workers.cpu.leaves.emitter import Leaf
from haloband.workers.cpu.leaves.pixels import Pixel, by_pixel
from haloband.workers.cpu.leaves.sweep import Tile, sweep
from haloband.workers.cpu.leaves.vector import I32, I64, Scalar, Vector
from haloband.workers.cpu.leaves.view import Call
from haloband.workers.cpu.unit import Unit

INDEX = np.dtype(np.int32)


def build(unit: Unit, variant: Variant) -> Leaf:
    if variant.along == "channels":
        return by_pixel(unit, variant, _pixel)
    if variant.shape[0] == 0:
        return sweep(unit, variant, _between_rows, rows=1, vectors=2)
    return sweep(unit, variant, _between_columns, rows=1, vectors=1)


def _taps(call: Call, output: Scalar) -> list[tuple[Scalar, Scalar]]:
    """Where each tap's input and weight are."""
    entries = (call.count * tap + output for tap in range(call.variant.shape[1]))
    return [
        (call.table + at * INDEX.itemsize, call.weights + at * call.emit.dtype.itemsize)
        for at in entries
    ]


def _blend(samples: list[Vector], weights: Callable[[int], Vector]) -> Vector:
    total = samples[0] * weights(0) if len(samples) > 1 else samples[0]
    for tap, sample in enumerate(samples[1:], 1):
        total = sample.fma(weights(tap), total)
    return total


def _scalar_taps(call: Call, output: Scalar) -> tuple[list[Scalar], list[Vector]]:
    emit, taps = call.emit, _taps(call, output)
    inputs = [emit.read(at, INDEX).cast("sext", I64) for at, _ in taps]
    return inputs, [emit.read(at, emit.dtype).splat(emit.lanes) for _, at in taps]


def _pixel(call: Call, y: Scalar, x: Scalar) -> Pixel:
    source, across = call.views[1], call.variant.shape[0]
    inputs, weights = _scalar_taps(call, x if across else y)
    starts = [
        source.row(y if across else at) + source.offset(at if across else x, 0) for at in inputs
    ]
    return lambda channel, mask: _blend(
        [source.load(start + source.lane_pitch * channel, mask) for start in starts],
        weights.__getitem__,
    )


def _between_rows(tile: Tile) -> None:
    source, finish = tile.call.views[1], tile.finish(tile.y)
    inputs, weights = _scalar_taps(tile.call, tile.y)
    starts = [source.row(row) + source.offset(tile.x, tile.channel) for row in inputs]
    for lanes in range(0, tile.vectors * tile.call.emit.lanes, tile.call.emit.lanes):
        samples = [source.load(start + source.lane_pitch * lanes, tile.mask) for start in starts]
        finish(_blend(samples, weights.__getitem__), lanes, tile.mask)


def _between_columns(tile: Tile) -> None:
    emit, source, taps = tile.call.emit, tile.call.views[1], _taps(tile.call, tile.x)
    row = source.row(tile.y) + source.offset(0, tile.channel)
    offsets = [emit.load(at, tile.mask, element=I32) for at, _ in taps]
    samples = [
        emit.gather(row, source.lane_pitch, tile.mask, emit.element, columns) for columns in offsets
    ]
    tile.finish(tile.y)(
        _blend(samples, lambda tap: emit.load(taps[tap][1], tile.mask)), 0, tile.mask
    )
