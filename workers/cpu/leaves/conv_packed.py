"""Direct convolution on interleaved rows: samples are broadcast against vectors of weights.

`call.weights` is packed as (group, block of outputs, kernel row, kernel column, input, output).
"""

from haloband.workers.cpu.abi import Variant
from haloband.workers.cpu.leaves.emitter import Leaf, Variable
from haloband.workers.cpu.leaves.packed import Sums, Tile, packed
from haloband.workers.cpu.unit import Unit


def build(unit: Unit, variant: Variant) -> Leaf:
    return packed(unit, variant, _tile)


def _tile(tile: Tile) -> Sums:
    call, emit = tile.call, tile.call.emit
    positions, vectors = call.variant.shape[:2]
    size, width = emit.dtype.itemsize, emit.unit.width
    sums = [[Variable(emit.constant(0)) for _ in range(vectors)] for _ in range(positions)]
    pixel, gap = call.inputs * size, call.views[1].column_pitch * call.dilation_x
    # Where the pixels of a kernel row touch, they are one long run of samples.
    touching = pixel.compare("==", gap)
    runs, length = call.kernel_x.unless(touching, 1), pixel.unless(touching, pixel * call.kernel_x)
    weights = Variable(tile.weights)
    with emit.loop(0, call.kernel_y) as ky, emit.loop(0, runs) as kx:
        shift = kx * gap + tile.group * pixel
        starts = [tile.corner(p, ky * call.dilation_y) + shift for p in range(positions)]
        with emit.loop(0, length, size) as at:
            factors = [emit.load(weights.value + vector * width) for vector in range(vectors)]
            weights.value += vectors * width
            for start, row in zip(starts, sums, strict=True):
                sample = emit.broadcast(start + at)
                for total, factor in zip(row, factors, strict=True):
                    emit.accumulate(total, sample, factor)
    return sums
