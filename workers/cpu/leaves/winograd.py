"""Winograd layers on interleaved rows: batches of tiles are transformed, multiplied and restored.

`variant.shape` is the kernel's size, the tiles and vectors of a product's registers, and 1 if
channels do not fill their vectors. `call.count` is the most tiles in a batch. `call.weights` is
packed as (group, plane, block of outputs, input, output). The inputs' planes start `call.planes`
into the scratch and the products `call.products`: at the same place if there is one block.
"""

from collections.abc import Callable

from haloband.planner.layers.winograd import TILE
from haloband.workers.cpu.abi import Variant
from haloband.workers.cpu.leaves.emitter import Emitter, Leaf, Variable, call_at, tile
from haloband.workers.cpu.leaves.vector import Scalar
from haloband.workers.cpu.leaves.view import Call
from haloband.workers.cpu.leaves.winograd_tile import Planes, WinogradTile
from haloband.workers.cpu.unit import Unit


def build(unit: Unit, variant: Variant) -> Leaf:
    def planes(call: Call) -> tuple[Planes, Planes]:
        start = call.arena + call.scratch
        return Planes(call, start + call.planes), Planes(call, start + call.products)

    def transform_tile(
        emit: Emitter,
        at: Scalar,
        arena: Scalar,
        group: Scalar,
        number: Scalar,
        y: Scalar,
        x: Scalar,
    ) -> None:
        call = Call(emit, variant, at, arena)
        WinogradTile(call, group, number, y, x).transform(planes(call)[0])

    def multiply_tiles(
        emit: Emitter,
        at: Scalar,
        arena: Scalar,
        group: Scalar,
        count: Scalar,
        y: Scalar,
        x: Scalar,
        top: Scalar,
        bottom: Scalar,
    ) -> None:
        call = Call(emit, variant, at, arena)
        _multiply(call, *planes(call), group, count, _far_rows(call, count, y, x, top, bottom))

    def restore_tile(
        emit: Emitter,
        at: Scalar,
        arena: Scalar,
        group: Scalar,
        number: Scalar,
        y: Scalar,
        x: Scalar,
        top: Scalar,
        bottom: Scalar,
    ) -> None:
        call = Call(emit, variant, at, arena)
        this = WinogradTile(call, group, number, y, x)
        this.restore(planes(call)[1])
        this.finish(top, bottom)

    transform, multiply, restore = (
        tile(unit, variant.dtype, body, inline=False)
        for body in (transform_tile, multiply_tiles, restore_tile)
    )
    least = variant.shape[1] // 2

    def leaf(at: int, arena: int, top: int, bottom: int) -> None:
        call = call_at(at)
        # Under dilation, tiles interlace: each cell of the grid holds one for every offset.
        dy, dx = call.dilation_y, call.dilation_x
        first_y, first_x = (
            top - (top + call.phase_y) % (TILE * dy),
            call.left - (call.left + call.phase_x) % (TILE * dx),
        )
        across = ((call.right - first_x - 1) // (TILE * dx) + 1) * dx
        tiles = ((bottom - first_y - 1) // (TILE * dy) + 1) * dy * across
        even = (tiles - 1) // ((tiles - 1) // call.count + 1) + 1
        batch = ((even - 1) // least + 1) * least
        y = x = 0
        for group in range(call.groups):
            for start in range(0, tiles, batch):
                count = batch if start + batch < tiles else tiles - start
                for turn in range(2):
                    row, column = start // across, start % across
                    for number in range(count):
                        y = first_y + (row * TILE if dy == 1 else row // dy * TILE * dy + row % dy)
                        x = first_x + (
                            column * TILE if dx == 1 else column // dx * TILE * dx + column % dx
                        )
                        if turn == 0:
                            transform(at, arena, group, number, y, x)
                        else:
                            restore(at, arena, group, number, y, x, top, bottom)
                        column += 1
                        if column == across:
                            row, column = row + 1, 0
                    if turn == 0:
                        multiply(at, arena, group, count, y, x, top, bottom)

    return leaf


def _far_rows(
    call: Call, count: Scalar, y: Scalar, x: Scalar, top: Scalar, bottom: Scalar
) -> Callable[[Scalar], Scalar]:
    """For each product in turn, `call.inputs` cache lines to fetch while it keeps the core busy.

    They are where this batch will be stored and what the next will load; `y` and `x` are its end.
    """
    result, source = call.views[:2]
    side, piece = TILE + call.variant.shape[0] - 1, call.inputs * 64
    width, end = count * TILE, x + TILE

    def lines(number: Scalar) -> Scalar:
        row, along = number % (side + TILE), number // (side + TILE) * piece
        line = (y + (row - side) * call.dilation_y).at_least(top).at_most(bottom - 1)
        stored = (
            result.row(line)
            + result.offset(end - width, 0)
            + along.at_most(result.offset(width, 0))
        )
        line = y + call.phase_y + row.at_most(side - 1) * call.dilation_y
        loaded = (
            source.row(line)
            + source.offset(end + call.phase_x, 0)
            + along.at_most(source.offset(width, 0))
        )
        return loaded.where(row < side, stored)

    return lines


def _multiply(
    call: Call,
    inputs: Planes,
    products: Planes,
    group: Scalar,
    count: Scalar,
    far: Callable[[Scalar], Scalar],
) -> None:
    emit, (size, most, vectors, _) = call.emit, call.variant.shape
    width, planes = emit.unit.width, (TILE + size - 1) ** 2
    blocks = (call.channels // call.groups + vectors * emit.lanes - 1) // (vectors * emit.lanes)

    number = Variable(emit.index(0))

    def product(plane: Scalar, block: Scalar, first: Scalar, tiles: int) -> None:
        weights = call.weights + ((group * planes + plane) * blocks + block) * call.inputs * (
            vectors * width
        )
        sums = [[Variable(emit.constant(0)) for _ in range(vectors)] for _ in range(tiles)]
        ahead = far(number.value)
        number.value += 1
        with emit.loop(0, call.inputs, emit.lanes) as channel:
            samples, row = (
                inputs.at(plane, channel // emit.lanes, first),
                weights + channel * (vectors * width),
            )
            with emit.loop(0, (call.inputs - channel).at_most(emit.lanes)) as lane:
                emit.prefetch(ahead + (channel + lane) * 64)
                factors = [emit.load(row + (lane * vectors + v) * width) for v in range(vectors)]
                for index, totals in enumerate(sums):
                    sample = emit.broadcast(samples + lane * emit.dtype.itemsize + index * width)
                    for total, factor in zip(totals, factors, strict=True):
                        emit.accumulate(total, sample, factor)
        for vector in range(vectors):
            start = products.at(plane, block * vectors + vector, first)
            for index, totals in enumerate(sums):
                emit.store(start + index * width, totals[vector].value)

    whole = count + most // 2 - 1
    whole -= whole % most
    with emit.loop(0, planes) as plane, emit.loop(0, blocks) as block:
        with emit.loop(0, whole, most) as first:
            product(plane, block, first, most)
        with emit.when(whole < count):
            product(plane, block, whole, most // 2)
