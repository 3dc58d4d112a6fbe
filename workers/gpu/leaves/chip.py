"""A large kernel by Fourier transforms, in one leaf that reads and writes each sample once.

A program takes a pair of tiles as one complex tile, of which each thread holds 32 points. They are
transformed in three rounds, with a trade through shared memory between one and the next. With
y = 4a + b and x = 16c + d, and capitals for their frequencies:

    round   a thread has every   and is one of
    1       a                    b, c, d
    2       b, c                 A, d
    3       d, half of B         A, the other half of B, C

The second trade stays within a warp. A pair whose rounding could show is summed directly instead.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import chain, product

import numpy as np

from haloband.planner.gpu.chip import CELL, SIDE, ChipFourier
from haloband.planner.gpu.schedule import Launch
from haloband.planner.graph import FLOAT32, FLOAT64
from haloband.planner.image import Array
from haloband.planner.ranges import AXES, COLUMNS, ROWS
from haloband.workers.butterflies import Complex, dft
from haloband.workers.gpu.leaves.code import (
    BOOL,
    INT32,
    INT64,
    RESERVED,
    WARP,
    Call,
    Value,
    Variable,
)
from haloband.workers.gpu.leaves.pairs import Grid, gains_of, spectrum, trusted
from haloband.workers.gpu.leaves.reader import Reader
from haloband.workers.gpu.leaves.site import Site
from haloband.workers.gpu.leaves.view import Place

THREADS, POINTS = 512, 32
REGION = 528
"""Words of shared memory for each A. The two of a warp then lie in different banks."""
TURNS = 10
"""Twiddle factors of a thread in the second round: for each b but the first, and then each C."""
BARRIER, WARP_BARRIER = "bar.sync 0;", "bar.warp.sync -1;"

Points = list[Complex[Value]]
Places = tuple[Value, Sequence[int]]
"""Words of shared memory: a thread's own offset, and that of each of its points."""


def choices(site: Site, launch: Launch) -> Iterator[Callable[[], Call]]:
    yield lambda: Chip(site, launch).call()


class Chip:
    def __init__(self, site: Site, launch: Launch) -> None:
        self.reader = reader = Reader(site, launch)
        self.code = code = reader.code
        code.bare = True
        (self.node,) = launch.bases
        assert isinstance(self.node.op, ChipFourier)
        self.op, self.kernel = self.node.op, self.node.op.weights[0]
        self.grid = Grid(reader, self.node)
        self.frame, self.channel, self.top, self.left = self.grid.origin(code.program())
        self.thread = code.lanes(THREADS)
        self.every, self.zero = code.full(True, BOOL, [THREADS]), code.full(0, FLOAT32, [THREADS])
        self.x, self.b = self.thread.digit(SIDE)
        self.start = code.ptx("mov.u32 $0, global_smem;") + RESERVED
        self.rows = -(-self.op.outputs(ROWS) // 4)
        """Of a thread's results in each tile."""

    def call(self) -> Call:
        code = self.code
        tiles = self._loaded()
        self._prefetch()
        points = dft(list(map(Complex, *tiles)))
        peak, level = self._extremes(*tiles)
        results = self._correlated(points)[: self.rows]
        sizes = [abs(part) for point in results for part in point]
        extremes = peak, level, _most(sizes), _least(sizes)
        gains = [code.number(("gain", n), g, FLOAT64) for n, g in enumerate(gains_of(self.kernel))]
        with code.block(f"if {trusted(extremes, gains, FLOAT32)}"):
            for half, tile in enumerate(zip(*results, strict=True)):
                self._store(half, tile)
        with code.block("else"), code.apart(), code.loop(2) as each:
            self._store(each, self._summed(each))
        shared = RESERVED + 4 * POINTS * REGION
        return code.call("chip", self.grid.count, THREADS // WARP, shared=shared)

    def _loaded(self) -> list[list[Value]]:
        """A thread's samples of each tile. Most pairs need no look at the borders."""
        code, reader, source = self.code, self.reader, self.node.inputs[0]
        held = [[Variable(self.zero) for _ in range(POINTS)] for _ in range(2)]
        inside, sizes = code.full(True, BOOL), (SIDE, SIDE + self.op.outputs(COLUMNS))
        for axis, at in zip(AXES, (self.top, self.left), strict=True):
            start, stop = reader.behind(source, axis)[2]
            inside &= at >= code.number(("clear from", axis), start)
            inside &= at <= code.number(("clear to", axis), stop - sizes[axis])
        # The compiler steps from row to row only if their numbers have 64 bits.
        y, x = (self.top + self.b).to(INT64), self.left + self.x
        for clear in (True, False):
            with code.block(f"if {inside}" if clear else "else"):
                for a, half in product(range(POINTS), range(2)):
                    across = x + self.grid.outputs[COLUMNS] * half
                    place = Place(
                        self.frame, self.channel, y + 4 * a, across, self.every, inside=AXES
                    )
                    held[half][a].value = (
                        reader.read(source, place) if clear else self._sample(half, a)
                    )
        return [[each.value for each in tile] for tile in held]

    def _sample(self, half: Value | int, a: Value | int) -> Value:
        x = self.left + self.x + self.grid.outputs[COLUMNS] * half
        return self._read(self.frame, self.channel, self.top + self.b + 4 * a, x)

    def _prefetch(self) -> None:
        """The pair that this processor is likely to take next."""
        code, later = self.code, self.code.number("later", self.reader.site.card.processors)
        pair = (code.program() + later).at_most(code.number("last", self.grid.count - 1))
        (frame, channel, top, left), (x, y) = self.grid.origin(pair), self.thread.digit(4)
        for half in range(2):
            across = left + x * (SIDE // 4) + self.grid.outputs[COLUMNS] * half
            self._read(frame, channel, top + y, across, early=True)

    def _read(self, frame: Value, channel: Value, y: Value, x: Value, early: bool = False) -> Value:
        """Past the image, its last row and column stand in. No result that is kept reads them."""
        source = self.node.inputs[0]
        y, x = (
            at.at_most(size - 1) for at, size in zip((y, x), self.grid.size(source), strict=True)
        )
        return self.reader.read(source, Place(frame, channel, y, x, self.every, early=early))

    def _extremes(self, *tiles: Sequence[Value]) -> tuple[Value, Value]:
        """The pair's largest size, and its level. A cell is four of a thread's rows."""
        # They overlap for a short kernel, so that each of its windows holds a whole one.
        gap = max(gap for gap in (1, 2, 4) if CELL + 4 * (gap - 1) <= len(self.kernel))
        cells = {a: [_peak(tile[a : a + 4]) for tile in tiles] for a in range(0, POINTS - 3, gap)}
        rows = self.grid.size(self.node.inputs[0])[ROWS] - self.top - self.b
        level = _least([_smaller(*cells[a]).where(rows > 4 * a + 12, math.inf) for a in cells])
        if self.kernel.min() >= 0:
            least = _least([*chain(*tiles)])
            level = level.where(least < 0, least)
        return _most([cell for a in range(0, POINTS, 4) for cell in cells[a]]), level

    def _correlated(self, points: Points) -> Points:
        """From the end of the first round."""
        d, a = self.thread.digit(16)
        numbers, region = range(POINTS), a * REGION + d
        first = self.thread, [REGION * n for n in numbers]
        second = region, [16 * n for n in numbers]
        second_again = region + d * 32, numbers
        third = region, [n % 16 * 33 + n // 16 * 16 for n in numbers]

        def turned(points: Points, factors: Points) -> Points:
            return [points[0], *map(Complex.times, points[1:], factors)]

        points = self._traded(points, first, second, BARRIER)
        turns = self._table("turns", _turns, TURNS)
        down, across = turns[:3], turns[3:]
        points = _along(4, 8, points, lambda line: dft(turned(line, down)))
        points = _along(8, 1, points, lambda line: turned(dft(line), across))
        points = _along(16, 1, self._traded(points, second_again, third, WARP_BARRIER), dft)
        gains = self._table("gains", self._gains, POINTS)
        points = [point.times(gain).swapped() for point, gain in zip(points, gains, strict=True)]
        points = self._traded(_along(16, 1, points, dft), third, second_again, WARP_BARRIER)
        points = _along(8, 1, points, lambda line: dft(turned(line, across)))
        points = _along(4, 8, points, lambda line: turned(dft(line), down))
        return [point.swapped() for point in dft(self._traded(points, second, first, BARRIER))]

    def _traded(self, points: Points, given: Places, taken: Places, barrier: str) -> Points:
        """Real parts and then imaginary ones, so that any GPU has the room."""
        found = []
        for before, parts in zip((WARP_BARRIER, barrier), zip(*points, strict=True), strict=True):
            self.code.ptx(before)
            self._put(given, parts)
            self.code.ptx(barrier)
            found.append(self._get(taken))
        return list(map(Complex, *found))

    def _put(self, places: Places, values: Sequence[Value]) -> None:
        own, words = self.start + places[0] * 4, places[1]
        for word, value in zip(words, values, strict=True):
            self.code.ptx(f"st.shared.f32 [$1+{4 * word}], $2;", own, value)

    def _get(self, places: Places) -> list[Value]:
        own, words = self.start + places[0] * 4, places[1]
        load = partial(self.code.ptx, dtype=FLOAT32)
        return [load(f"ld.shared.f32 $0, [$1+{4 * word}];", own) for word in words]

    def _table(self, key: str, make: Callable[[], Array], count: int) -> Points:
        """A thread's `count` numbers, of those that `make` gives by thread."""

        def packed() -> Array:
            return make().astype(np.complex64).view(INT64).T

        own = self.reader.site.table(self.code, self.node, key, packed).plus(self.thread)
        words = (own.plus(THREADS * number).load() for number in range(count))
        return [Complex(*(part.to(INT32).reinterpreted() for part in (w, w >> 32))) for w in words]

    def _gains(self) -> Array:
        """The kernel's spectrum, as the third round holds it."""
        a, rest, half, d = np.indices((POINTS, 16, 2, 16), sparse=True)
        b, c = np.divmod(16 * half + rest, 8)
        gains: Array = spectrum(self.op, self.kernel)[a + 32 * b, c + 8 * d]
        return gains.reshape(THREADS, POINTS)

    def _summed(self, half: Value) -> list[Value]:
        """A thread's results, a column of the kernel at a time. Zero weights are passed over."""
        code, (height, width) = self.code, self.kernel.shape
        groups, zero = -(-height // 4), self.zero

        def by_column() -> Array:
            padded = np.pad(self.kernel, [(0, 4 * groups - height), (0, 0)])
            return padded.reshape(groups, 4, width).T.astype(FLOAT32)

        table = self.reader.site.table(code, self.node, "columns", by_column)
        code.ptx(BARRIER)
        with code.loop(POINTS, 4) as first:
            samples = [self._sample(half, first + a) for a in range(4)]
            self._put((self.thread + first * THREADS, range(0, 4 * THREADS, THREADS)), samples)
        code.ptx(BARRIER)
        totals = [Variable(zero) for _ in range(self.rows)]
        with code.loop(code.number("kernel width", width)) as column:
            sums = [Variable(zero) for _ in totals]
            with code.loop(4) as row:
                own = table.plus((column * 4 + row) * groups)
                weights = [own.plus(group).load() for group in range(groups)]
                below = range(0, (self.rows + groups - 1) * THREADS, THREADS)
                line = self._get((self.thread + row * SIDE + column, below))
                for group, weight in enumerate(weights):
                    with code.block(f"if {weight.compare('!=', 0)}"):
                        for each, sample in zip(sums, line[group:], strict=False):
                            each.value = sample.fma(weight, each.value)
            for total, each in zip(totals, sums, strict=True):
                total.value = total.value + each.value
        return [total.value for total in totals]

    def _store(self, half: Value | int, results: Sequence[Value]) -> None:
        reader, (rows, columns), target = self.reader, self.grid.outputs, self.reader.launch.target
        x, y = self.left + self.x + columns * half, self.top + self.b
        across = (
            (self.x < columns) & (x >= reader.start(COLUMNS)) & (x < reader.stop(target, COLUMNS))
        )
        first = reader.start(ROWS) - y
        stop = (reader.stop(target, ROWS).at_most(self.top + rows) - y).where(across, 0)
        for a, result in enumerate(results):
            mask = (first <= 4 * a) & (stop > 4 * a)
            place = Place(self.frame, self.channel, y.to(INT64) + 4 * a, x, mask)
            reader.bind(self.node, place, result)
            reader.finish(place)()


def _turns() -> Array:
    a, d = np.divmod(np.arange(THREADS)[:, None], 16)
    turns: Array = np.exp(-2j * np.pi / SIDE * np.hstack([a * range(1, 4), d * range(1, 8)]))
    return turns


def _along(count: int, gap: int, points: Points, change: Callable[[Points], Points]) -> Points:
    """Changes each line of `count` points that lie `gap` apart."""
    changed = list(points)
    for first in (n for n in range(POINTS) if n % (count * gap) < gap):
        line = slice(first, first + count * gap, gap)
        changed[line] = change(points[line])
    return changed


def _peak(cell: Sequence[Value]) -> Value:
    a, b, c, d = map(abs, cell)
    return _larger(_larger(a, b), _larger(c, d))


def _larger(a: Value, b: Value) -> Value:
    return a.new(f"tl.maximum({a}, {b}, tl.PropagateNan.ALL)")


def _smaller(a: Value, b: Value) -> Value:
    return a.apply("minimum", b)


def _most(sizes: Sequence[Value]) -> Value:
    """Among all threads, in float64. Sizes compare as their bits do, with NaN the largest."""
    return abs(reduce(_larger, sizes)).reinterpreted().most().reinterpreted().to(FLOAT64)


def _least(values: Sequence[Value]) -> Value:
    """The same for the least, though any negative number may stand for that."""
    bits = (reduce(_smaller, values) + 0.0).reinterpreted()
    return bits.new(f"tl.min({bits})").reinterpreted().to(FLOAT64)
