"""Direct convolution on planar rows: vectors run along x, and weights are broadcast.

It suits any channel count, and needs no change of layout for planar images. `variant.shape` is the
tile's output channels and vectors. `call.weights` is packed as (group, block of outputs, input
channel, kernel row, kernel column, output). All blocks run on `call.count` tiles before the next.
"""

from functools import cache

import numpy as np

from haloband.workers.cpu.abi import Variant
from haloband.workers.cpu.leaves.emitter import Emitter, Leaf, Variable, call_at, integers_at, tile
from haloband.workers.cpu.leaves.finish import Finish
from haloband.workers.cpu.leaves.vector import Scalar, Vector
from haloband.workers.cpu.leaves.view import Call
from haloband.workers.cpu.unit import Unit


def build(unit: Unit, variant: Variant) -> Leaf:
    outputs, vectors = variant.shape
    lanes = unit.lanes(variant.dtype)
    width, size = vectors * lanes, unit.width // lanes

    def wide_tile(
        emit: Emitter,
        at: Scalar,
        arena: Scalar,
        y: Scalar,
        x: Scalar,
        first: Scalar,
        last: Scalar,
        weights: Scalar,
    ) -> None:
        _tile(Call(emit, variant, at, arena), y, x, first, last, weights, vectors, None)

    def ragged_tile(
        emit: Emitter,
        at: Scalar,
        arena: Scalar,
        y: Scalar,
        x: Scalar,
        first: Scalar,
        last: Scalar,
        weights: Scalar,
    ) -> None:
        call = Call(emit, variant, at, arena)
        _tile(call, y, x, first, last, weights, 1, emit.first_lanes(call.right - x))

    wide, ragged = tile(unit, variant.dtype, wide_tile), tile(unit, variant.dtype, ragged_tile)

    def leaf(at: int, arena: int, top: int, bottom: int) -> None:
        call = call_at(at)
        view, taps = call.views[1], integers_at(arena + call.scratch)
        rows = integers_at(arena + view.rows)
        each = call.channels // call.groups
        blocks = (each - 1) // outputs + 1
        for y in range(top, bottom):
            for group in range(call.groups):
                # Where each term of the sum starts, so that the tile has a single loop.
                term = 0
                for channel in range(group * call.inputs, (group + 1) * call.inputs):
                    for ky in range(call.kernel_y):
                        row = rows[y * call.stride_y + ky * call.dilation_y] + view.shift
                        row += channel * view.channel_pitch
                        for kx in range(call.kernel_x):
                            taps[term] = row + kx * call.dilation_x * view.column_pitch
                            term += 1
                last = (group + 1) * each
                for left in range(call.left, call.right, call.count * width):
                    right = min(left + call.count * width, call.right)
                    whole = right - (right - left) % width
                    for block in range(blocks):
                        first = group * each + block * outputs
                        weights = call.weights + (group * blocks + block) * term * outputs * size
                        for x in range(left, whole, width):
                            wide(at, arena, y, x, first, last, weights)
                        for x in range(whole, right, lanes):
                            ragged(at, arena, y, x, first, last, weights)

    return leaf


def _tile(
    call: Call,
    y: Scalar,
    x: Scalar,
    first: Scalar,
    last: Scalar,
    weights: Scalar,
    vectors: int,
    mask: Vector | None,
) -> None:
    emit, source, outputs = call.emit, call.views[1], call.variant.shape[0]
    size = emit.dtype.itemsize
    sums = [[Variable(emit.constant(0)) for _ in range(vectors)] for _ in range(outputs)]
    pitch = source.lane_pitch if source.access.stride else source.column_pitch * call.stride_x
    offset, taps = x * pitch, call.arena + call.scratch
    with emit.loop(0, call.inputs * call.kernel_y * call.kernel_x) as term:
        start = emit.read(taps + term * 8, fixed=False) + offset
        sample = cache(lambda v: source.load(start + pitch * (v * emit.lanes), mask, pitch))
        weight = cache(lambda output: emit.broadcast(weights + (term * outputs + output) * size))
        # The shorter side of the tile stays in registers while the longer one streams past.
        places = sorted(np.ndindex(outputs, vectors), key=lambda place: place[outputs < vectors])
        for output, vector in places:
            emit.accumulate(sums[output][vector], sample(vector), weight(output))
    for output, row in enumerate(sums):
        with emit.when(first + output < last):
            finish = Finish(call, y, x, first + output)
            for vector, total in enumerate(row):
                finish(total.value, vector * emit.lanes, mask)
