"""Circular correlation of one complex tile, in place: `transform(work, layout, spectrum, 0)`.

A tile is held as panels one vector wide. A point of a panel is a vector of real parts and one of
imaginary parts, so transforms run down a panel with no shuffles, and across by transposing. The
forward passes leave frequencies in digit-reversed order and the inverse passes take them so.
"""

from collections.abc import Callable, Sequence

from haloband.workers.butterflies import Complex, dft
from haloband.workers.cpu import abi
from haloband.workers.cpu.abi import Variant
from haloband.workers.cpu.leaves.emitter import Emitter, Leaf, Record, tile
from haloband.workers.cpu.leaves.vector import Scalar, Vector, transposed
from haloband.workers.cpu.unit import Unit


def _load(emit: Emitter, address: Scalar) -> Complex[Vector]:
    return Complex(emit.load(address), emit.load(address + emit.unit.width))


def _store(emit: Emitter, address: Scalar, point: Complex[Vector]) -> None:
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

        def turned(points: Sequence[Complex[Vector]]) -> list[Complex[Vector]]:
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


def _idft(points: Sequence[Complex[Vector]]) -> list[Complex[Vector]]:
    return [point.swapped() for point in dft([point.swapped() for point in points])]


def _innermost(
    emit: Emitter,
    panel: Scalar,
    length: Scalar,
    change: Callable[[list[Complex[Vector]], Scalar], list[Complex[Vector]]],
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

        def filtered(points: list[Complex[Vector]], offset: Scalar) -> list[Complex[Vector]]:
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
