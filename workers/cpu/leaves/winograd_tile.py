"""One Winograd tile: into the transformed planes, out of them, and the direct way instead.

Polynomials are sampled at zero, at pairs of opposite points, and at infinity. A pair's two values
share their even and odd halves.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from haloband.planner.layers.winograd import POINTS, TILE
from haloband.workers.butterflies import weighted_sum
from haloband.workers.cpu.leaves.emitter import Index, Variable
from haloband.workers.cpu.leaves.finish import Finish
from haloband.workers.cpu.leaves.vector import Scalar, Vector
from haloband.workers.cpu.leaves.view import Call

Bounds = tuple[Index, Index, Index, Index]
"""Top, bottom, left and right."""
RANGE = 300
"""How far a tile's results may lie above its faintest before their rounding could show in it."""


def _vanishing(points: Sequence[float]) -> list[float]:
    """The coefficients, in x² and from the constant up, of the polynomial with roots ±`points`."""
    return [float(c) for c in np.atleast_1d(np.poly(np.square(points)))[::-1]]


def _forward(samples: Sequence[Vector], points: Sequence[float], part: int) -> dict[int, Vector]:
    """Some transformed values by their index: those of one pair, or of zero and infinity."""
    if part == len(points):
        weights = _vanishing(points)
        ends = {0: 0, 2 * len(points) + 1: 1}
        return {index: weighted_sum(samples[odd::2], weights) for index, odd in ends.items()}
    weights = _vanishing([*points[:part], *points[part + 1 :]])
    odd, even = (weighted_sum(samples[first:-1:2], weights) for first in (1, 2))
    return {
        2 * part + 1 + side: weighted_sum([even, odd], [1, sign * points[part]])
        for side, sign in enumerate((1, -1))
    }


def _backward(values: Sequence[Vector], points: Sequence[float]) -> list[Vector]:
    pairs = list(zip(values[1:-1:2], values[2:-1:2], strict=True))
    halves = [a + b for a, b in pairs], [a - b for a, b in pairs]
    ends = {0: [values[0]], TILE - 1: [values[-1]]}
    return [
        weighted_sum(halves[k % 2] + ends.get(k, []), [p**k for p in points] + [1] * (k in ends))
        for k in range(TILE)
    ]


class Planes:
    """A batch of transformed tiles, as (plane, vector of channels, tile, lane)."""

    def __init__(self, call: Call, start: Scalar) -> None:
        self.start, self.width = start, call.emit.unit.width
        self.vector_pitch = call.count * self.width
        self.plane_pitch = call.plane_pitch

    def at(self, plane: Index, vector: Index, tile: Index) -> Scalar:
        return (
            self.start + self.plane_pitch * plane + self.vector_pitch * vector + tile * self.width
        )


class WinogradTile:
    """Tile number `tile` of a batch, whose first output is at `y` and `x`."""

    def __init__(self, call: Call, group: Scalar, tile: Scalar, y: Scalar, x: Scalar) -> None:
        self.call, self.emit, self.group, self.tile, self.y, self.x = (
            call,
            call.emit,
            group,
            tile,
            y,
            x,
        )
        self.size, _, _, self.ragged = call.variant.shape
        self.points, self.side = POINTS[self.size], TILE + self.size - 1
        self.patch = call.arena + call.scratch

    @cached_property
    def outputs(self) -> Scalar:
        return self.call.channels // self.call.groups

    def _pixel(self, row: Index, column: Index) -> Scalar:
        call, source = self.call, self.call.views[1]
        line = source.row(self.y + call.phase_y + call.dilation_y * row)
        return line + source.offset(
            self.x + call.phase_x + call.dilation_x * column, self.group * call.inputs
        )

    def _mask(self, count: Scalar) -> Vector | None:
        return self.emit.first_lanes(count) if self.ragged else None

    def _patch(self, vector: Index, position: Index) -> Scalar:
        return self.patch + (vector * TILE**2 + position) * self.emit.unit.width

    def transform(self, planes: Planes) -> None:
        call, emit, side, parts = self.call, self.emit, self.side, range(len(self.points) + 1)
        rows, gap = (
            [self._pixel(row, 0) for row in range(side)],
            call.dilation_x * call.views[1].column_pitch,
        )
        with emit.loop(0, call.inputs, emit.lanes) as channel:
            mask, offset = self._mask(call.inputs - channel), channel * emit.dtype.itemsize
            first = planes.at(0, channel // emit.lanes, self.tile)
            # Two transformed rows at a time fit in registers, and loading again is cheap.
            for part in parts:
                columns = []
                for column in range(side):
                    at = offset + gap * column
                    down = _forward([emit.load(row + at, mask) for row in rows], self.points, part)
                    columns.append({row: emit.pin(value) for row, value in down.items()})
                for row in columns[0]:
                    line = [column[row] for column in columns]
                    for across in parts:
                        for index, value in _forward(line, self.points, across).items():
                            emit.store(first + planes.plane_pitch * (row * side + index), value)

    def restore(self, planes: Planes) -> None:
        """Puts the sums in the patch: from the planes, or directly if those lose too much."""
        call, emit, side = self.call, self.emit, self.side
        total, least = Variable(emit.constant(0)), Variable(emit.constant(0))
        vectors = (self.outputs + emit.lanes - 1) // emit.lanes
        with emit.loop(0, vectors) as vector:
            first, columns = planes.at(0, vector, self.tile), []
            for column in range(side):
                values = [
                    emit.load(first + planes.plane_pitch * (row * side + column))
                    for row in range(side)
                ]
                columns.append([emit.pin(value) for value in _backward(values, self.points)])
            low = emit.constant(math.inf)
            for row in range(TILE):
                sums = _backward([column[row] for column in columns], self.points)
                for column, value in enumerate(sums):
                    emit.store(self._patch(vector, row * TILE + column), value)
                a, b, c, d = map(abs, sums)
                total.value = emit.pin(total.value + ((a + b) + (c + d)))
                low = low.at_most(a.at_most(b).at_most(c.at_most(d)))
            least.value += low
        image = (0, call.output_y, 0, call.output_x)
        with emit.when(~self._all_inside(image), likely=False):
            least.value = self._least_inside(vectors, image)
        size, floor = total.value.reduce("add"), least.value.reduce("add")
        trusted = (size <= floor * (RANGE * TILE**2)) & (size < math.inf)
        with emit.when(~trusted, likely=False):
            self._directly(vectors)

    def _place(self, row: Index, column: Index) -> tuple[Scalar, Scalar]:
        return self.y + self.call.dilation_y * row, self.x + self.call.dilation_x * column

    def _inside(self, position: Index, bounds: Bounds) -> Scalar:
        (y, x), (top, bottom, left, right) = self._place(position // TILE, position % TILE), bounds
        return (y >= top) & (y < bottom) & (x >= left) & (x < right)

    def _all_inside(self, bounds: Bounds) -> Scalar:
        return self._inside(0, bounds) & self._inside(TILE**2 - 1, bounds)

    def _least_inside(self, vectors: Scalar, image: Bounds) -> Vector:
        """Outputs past the image's edge are often zero, and nobody will see them."""
        emit = self.emit
        least = Variable(emit.constant(0))
        with emit.loop(0, vectors) as vector:
            low = Variable(emit.constant(math.inf))
            with emit.loop(0, TILE**2) as at, emit.when(self._inside(at, image)):
                low.value = low.value.at_most(abs(emit.load(self._patch(vector, at))))
            least.value += low.value
        return least.value

    def _directly(self, vectors: Scalar) -> None:
        """`call.table` holds weights as (group, vector, kernel row, kernel column, input, lane)."""
        call, emit, size = self.call, self.emit, self.size
        block = call.inputs * emit.unit.width
        with emit.loop(0, vectors) as vector, emit.loop(0, TILE, 2) as row:
            sums = {(r, c): Variable(emit.constant(0)) for r in range(2) for c in range(TILE)}
            with emit.loop(0, size * size) as tap:
                weights = (
                    call.table + ((self.group * vectors + vector) * (size * size) + tap) * block
                )
                pixels = {
                    (r, c): self._pixel(row + r + tap // size, tap % size + c) for r, c in sums
                }
                with emit.loop(0, call.inputs) as channel:
                    factor = emit.load(weights + channel * emit.unit.width)
                    for place, total in sums.items():
                        emit.accumulate(
                            total,
                            emit.broadcast(pixels[place] + channel * emit.dtype.itemsize),
                            factor,
                        )
            for (r, c), total in sums.items():
                emit.store(self._patch(vector, (row + r) * TILE + c), total.value)

    def finish(self, top: Scalar, bottom: Scalar) -> None:
        call, emit = self.call, self.emit
        first = self.group * self.outputs
        wanted = (top, bottom, call.left, call.right)
        whole = self._all_inside(wanted)
        with (
            emit.when(whole, likely=True),
            emit.loop(0, self.outputs, emit.lanes) as channel,
            emit.loop(0, TILE) as row,
        ):
            for column in range(TILE):
                self._finish(first, channel, row, column)
        with (
            emit.when(~whole),
            emit.loop(0, TILE**2) as at,
            emit.when(self._inside(at, wanted)),
            emit.loop(0, self.outputs, emit.lanes) as channel,
        ):
            self._finish(first, channel, at // TILE, at % TILE)

    def _finish(self, first: Scalar, channel: Scalar, row: Index, column: Index) -> None:
        sums = self.emit.load(self._patch(channel // self.emit.lanes, row * TILE + column))
        Finish(self.call, *self._place(row, column), first)(
            sums, channel, self._mask(self.outputs - channel)
        )
