"""Depthwise layers on interleaved rows, with vectors along channels.

`call.weights` is packed as (block of channels, kernel row, kernel column, channel).
"""

from haloband.workers.cpu.abi import Variant
from haloband.workers.cpu.leaves.emitter import Leaf
from haloband.workers.cpu.leaves.packed import Sums, Tile, packed
from haloband.workers.cpu.unit import Unit


def build(unit: Unit, variant: Variant) -> Leaf:
    return packed(unit, variant, _tile)


def _tile(tile: Tile) -> Sums:
    call, emit, source = tile.call, tile.call.emit, tile.call.views[1]
    positions, vectors = call.variant.shape[:2]
    width = emit.unit.width
    sums = [[call.total() for _ in range(vectors)] for _ in range(positions)]
    with emit.loop(0, call.kernel_y) as ky:
        starts = [tile.corner(position, ky * call.dilation_y) for position in range(positions)]
        with emit.loop(0, call.kernel_x) as kx:
            offset = source.offset(kx * call.dilation_x, tile.channel)
            weights = tile.weights + (ky * call.kernel_x + kx) * (vectors * width)
            for vector, mask in enumerate(tile.masks):
                factor = emit.load(weights + vector * width)
                for start, row in zip(starts, sums, strict=True):
                    samples = emit.load(start + offset + vector * width, mask)
                    call.take(row[vector], samples, factor)
    return sums
