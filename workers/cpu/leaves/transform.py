"""Circular correlation of one complex tile, in place: `transform(work, layout, spectrum, 0)`.

A tile is held as panels one vector wide. A point of a panel is a vector of real parts and one of
imaginary parts, so transforms run down a panel with no shuffles, and across by transposing. The
forward passes leave frequencies in digit-reversed order and the inverse passes take them so.
"""

import cmath
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from haloband.workers.cpu import abi
from haloband.workers.cpu.abi import Variant
from haloband.workers.cpu.leaves.emitter import Emitter, Leaf, Record, tile
from haloband.workers.cpu.leaves.vector import Scalar, Vector, transposed, weighted_sum
from haloband.workers.cpu.unit import Unit


class Complex(NamedTuple):
    real: Vector
    imag: Vector

    def plus(self, other: "Complex", real: float = 1, imag: float = 0) -> "Complex":
        """This plus `other` times a constant, in as few operations as the constant allows."""
        (a, b), (c, d) = self, other
        return Complex(
            weighted_sum([a, c, d], [1, real, -imag]), weighted_sum([b, d, c], [1, real, imag])
        )

    def times(self, other: "Complex") -> "Complex":
        (a, b), (c, d) = self, other
        return Complex(a.fma(c, -(b * d)), a.fma(d, b * c))

    def swapped(self) -> "Complex":
        """Swapping parts before and after a transform makes it the inverse."""
        return Complex(self.imag, self.real)


def dft(points: Sequence[Complex]) -> list[Complex]:
    """A small transform, unrolled. Its length is a power of two, or three times one."""
    count = len(points)
    if count == 1:
        return list(points)
    if count == 3:
        both, gap = points[1].plus(points[2]), points[1].plus(points[2], -1)
        middle, sine = points[0].plus(both, -0.5), math.sqrt(0.75)
        return [points[0].plus(both), middle.plus(gap, 0, -sine), middle.plus(gap, 0, sine)]
    upper, lower = [], []
    for k, (even, odd) in enumerate(zip(dft(points[::2]), dft(points[1::2]), strict=True)):
        turn = cmath.exp(-2j * math.pi * k / count)
        real, imag = turn.real, turn.imag
        if min(abs(real), abs(imag)) > 1e-9:
            odd, imag = odd.plus(odd, 0, imag / real), 0
        upper.append(even.plus(odd, real, imag))
        lower.append(even.plus(odd, -real, -imag))
    return upper + lower


def _load(emit: Emitter, address: Scalar) -> Complex:
    return Complex(emit.load(address), emit.load(address + emit.unit.width))


def _store(emit: Emitter, address: Scalar, point: Complex) -> None:
    emit.store(address, point.real)
    emit.store(address + emit.unit.width, point.imag)


def _butterflies(
    emit: Emitter, panel: Scalar, end: Scalar, step: Record, radix: int, inverse: bool
) -> None:
    point, size = 2 * emit.unit.width, emit.dtype.itemsize
    gap = step.span * point
    with emit.loop(panel, end, gap * radix) as block, emit.loop(0, step.span) as index:
        places = [block + index * point + gap * k for k in range(radix)]
        table = step.turns + index * (2 * size * radix)

        def turned(points: Sequence[Complex]) -> list[Complex]:
            turns = (table + 2 * size * k for k in range(1, radix))
            factors = (Complex(emit.broadcast(at), emit.broadcast(at + size)) for at in turns)
            return [points[0], *map(Complex.times, points[1:], factors)]

        points = [_load(emit, place) for place in places]
        if inverse:
            points = [p.swapped() for p in dft(turned([p.swapped() for p in points]))]
        else:
            points = turned(dft(points))
        for place, result in zip(places, points, strict=True):
            _store(emit, place, result)


def _passes(emit: Emitter, panel: Scalar, length: Scalar, passes: Scalar, inverse: bool) -> None:
    """All passes but the innermost. `passes` is a count, then that many `abi.PASS` records."""
    count, end = emit.read(passes), panel + length * (2 * emit.unit.width)
    with emit.loop(0, count) as number:
        index = count - 1 - number if inverse else number
        step = Record(emit, passes + 8 + index * abi.PASS.itemsize, abi.PASS)
        for radix in abi.RADICES:
            with emit.when(step.radix.compare("==", radix)):
                _butterflies(emit, panel, end, step, radix, inverse)


def _forward(emit: Emitter, panel: Scalar, length: Scalar, passes: Scalar) -> None:
    _passes(emit, panel, length, passes, False)


def _inverse(emit: Emitter, panel: Scalar, length: Scalar, passes: Scalar) -> None:
    _passes(emit, panel, length, passes, True)


def _idft(points: Sequence[Complex]) -> list[Complex]:
    return [point.swapped() for point in dft([point.swapped() for point in points])]


def _innermost(
    emit: Emitter,
    panel: Scalar,
    length: Scalar,
    change: Callable[[list[Complex], Scalar], list[Complex]],
) -> None:
    """The pass over neighbouring points, which has no twiddles. `change` is told their offset."""
    point = 2 * emit.unit.width
    with emit.loop(0, length * point, abi.INNERMOST * point) as offset:
        places = [panel + offset + k * point for k in range(abi.INNERMOST)]
        changed = change([_load(emit, place) for place in places], offset)
        for place, result in zip(places, changed, strict=True):
            _store(emit, place, result)


def _turn_over(
    emit: Emitter, source: Scalar, step: Scalar, target: Scalar, stride: Scalar, count: Scalar
) -> None:
    """Transposes `count` squares of points, that are `step` and `stride` bytes apart."""
    width = emit.unit.width
    with emit.loop(0, count) as square, emit.loop(0, 2 * width, width) as part:
        origin, destination = source + square * step + part, target + square * stride + part
        rows = [emit.load(origin + 2 * width * line) for line in range(emit.lanes)]
        for line, column in enumerate(transposed(rows)):
            emit.store(destination + 2 * width * line, column)


def _correlate(emit: Emitter, work: Scalar, at: Scalar, spectrum: Scalar) -> None:
    layout, lanes, point = Record(emit, at, abi.TILE), emit.lanes, 2 * emit.unit.width
    rows, columns, pitch = layout.rows, layout.columns, layout.pitch
    panels, square = columns // lanes, emit.index(lanes * point)
    kept = (layout.output_columns + lanes - 1) // lanes
    line = work + panels * pitch
    with emit.loop(work, line, pitch) as panel:
        emit.call(_forward, panel, rows, layout.down)
        _innermost(emit, panel, rows, lambda points, _: dft(points))
    with emit.loop(0, rows // lanes) as band:
        factors = spectrum + band * columns * point

        def filtered(points: list[Complex], offset: Scalar) -> list[Complex]:
            gains = [_load(emit, factors + offset + k * point) for k in range(len(points))]
            return _idft(list(map(Complex.times, dft(points), gains)))

        emit.call(_turn_over, work + band * square, pitch, line, square, panels)
        emit.call(_forward, line, columns, layout.across)
        _innermost(emit, line, columns, filtered)
        emit.call(_inverse, line, columns, layout.across)
        emit.call(_turn_over, line, square, work + band * square, pitch, kept)
    with emit.loop(work, work + kept * pitch, pitch) as panel:
        _innermost(emit, panel, rows, lambda points, _: _idft(points))
        emit.call(_inverse, panel, rows, layout.down)


def build(unit: Unit, variant: Variant) -> Leaf:
    correlate = tile(unit, variant.dtype, _correlate, inline=False)

    def transform(work: int, layout: int, spectrum: int, _: int) -> None:
        correlate(work, layout, spectrum)

    return transform
