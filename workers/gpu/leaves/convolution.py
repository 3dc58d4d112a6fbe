"""Convolution as an implicit matrix product on the tensor cores: pixels by output channels.

For float32 accuracy each factor is split into two float16 parts, and three products stand for
one. The tensor cores truncate as they add, so each turn's sum is moved to an ordinary register.
Float16 has a narrow range: a pixel whose results are not finite, or so small that underflow could
show, is made again from three TF32 products. That choice rests on the pixel alone.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from haloband.planner.gpu.schedule import FLOAT16, Launch
from haloband.planner.graph import FLOAT32
from haloband.planner.ops import Conv
from haloband.planner.ranges import COLUMNS, ROWS
from haloband.workers.gpu.leaves.code import INT32, Call, Value, Variable
from haloband.workers.gpu.leaves.gather import in_fours
from haloband.workers.gpu.leaves.reader import Reader
from haloband.workers.gpu.leaves.site import Site
from haloband.workers.gpu.leaves.view import Place, Run
from haloband.workers.gpu.leaves.weights import LOW, Blocking

FAINT = 2.0**-17
"""Splitting loses up to 2**-36 of each input. Results above this times the gain never show it."""
INFINITY = 0x7F800000


class Tile(NamedTuple):
    """None of this changes the bits."""

    rows: int
    pixels: int
    """Of each row."""
    warps: int
    stages: int


def choices(site: Site, launch: Launch) -> Iterator[Callable[[], Call]]:
    (node,) = launch.bases
    op, half = node.op, site.stage.device.half
    assert isinstance(op, Conv)
    blocking = Blocking(op, half)
    for tile in _tiles(blocking):
        yield partial(lambda tile: Convolution(site, launch, blocking, tile).call(), tile)


def _tiles(blocking: Blocking) -> list[Tile]:
    """The first is the best on an H100 for most layers of its kind; the last needs least memory."""
    if not blocking.wide:
        tiles = [(1, 128, 4, 1), (1, 64, 4, 1), (1, 256, 8, 1)]
    elif blocking.down == 1 and blocking.across >= 128:
        first = [(1, 128, 8, 3), (1, 64, 4, 3)]
        tiles = [*(first if blocking.half else first[::-1]), (1, 128, 8, 4)]
    elif blocking.down == 1:
        tiles = [(1, 128, 4, 3), (1, 64, 4, 3), (1, 128, 8, 3)]
    elif blocking.half or blocking.across <= 32:
        first = [(4, 64, 4, 2), (4, 64, 4, 3)]
        deeper = blocking.down <= 2 or (
            blocking.down == 3 and blocking.half and blocking.across == 64
        )
        tiles = [*(first[::-1] if deeper else first), (2, 64, 4, 2), (2, 128, 4, 2)]
    else:
        tiles = [(2, 64, 4, 2), (2, 128, 8, 2), (1, 128, 4, 2), (2, 64, 4, 3)]
    return [Tile(*tile) for tile in dict.fromkeys([*tiles, (1, 64, 4, 1)])]


class Convolution:
    def __init__(self, site: Site, launch: Launch, blocking: Blocking, tile: Tile) -> None:
        self.reader = reader = Reader(site, launch)
        self.code = code = reader.code
        self.node, self.blocking, self.tile, self.op = launch.bases[0], blocking, tile, blocking.op
        self.shape = [tile.pixels, blocking.across]
        width, runs = reader.columns.size, -(-reader.rows.size // tile.rows)
        number, rest = code.program().digit(self.op.groups * blocking.blocks)
        block, self.group = number.digit(blocking.blocks)
        self.column = number * blocking.across + code.lanes(blocking.across, 1, 2)
        channel = block * blocking.across + code.lanes(blocking.across, 1, 2)
        self.real, self.channel = (
            channel < blocking.outputs,
            self.group * blocking.outputs + channel,
        )
        # On a narrow image a tile runs on into the next rows, so that it has no idle pixels.
        packs = -width % tile.pixels > width / 8 and width * runs < 1 << 30
        tiles = -(-width * (runs if packs else 1) // tile.pixels)
        across, rest = rest.digit(code.number("tiles", tiles))
        x = across * tile.pixels + code.lanes(tile.pixels, 0, 2)
        if packs:
            (x, run), self.frame = x.digit(code.number("width", width)), rest
            self.there = run < code.number("runs", runs)
        else:
            run, self.frame = rest.digit(code.number("runs", runs))
            self.there = x < in_fours(reader, width)
        self.run = None if packs else Run(x, reader.columns.start, 1)
        self.y, self.x = run * tile.rows + reader.start(ROWS), x + reader.start(COLUMNS)
        self.programs = (
            site.frames * (1 if packs else runs) * tiles * self.op.groups * blocking.blocks
        )

    def call(self) -> Call:
        if not self.blocking.wide:
            self._finish(self.y, self._careful(self.y), self._written(self.y))
        elif self.blocking.half:
            for row, sums in enumerate(self._quick()):
                self._finish(self.y + row, sums, self._written(self.y + row))
        else:
            self._checked()
        return self.code.call("convolution", self.programs, self.tile.warps, self.tile.stages)

    def _checked(self) -> None:
        code = self.code
        faint = code.number("faint", FAINT * self.blocking.gain, FLOAT32).reinterpreted()
        doubts = code.full(0, INT32)
        for row, sums in enumerate(self._quick()):
            # As integers, NaN is the largest size of all.
            largest, written = abs(sums).reinterpreted().most(1), self._written(self.y + row)
            trusted = (largest >= faint) & (largest < INFINITY)
            self._finish(self.y + row, sums, written & trusted)
            doubts = doubts | ((written & ~trusted).to(INT32) << row)
        with (
            code.block(f"if {doubts.most()} > 0"),
            code.loop(self.tile.rows, num_stages=1) as again,
        ):
            y = self.y + again
            self._finish(y, self._careful(y), ((doubts >> again) & 1) > 0)

    def _written(self, y: Value) -> Value:
        return self.there & (y < self.reader.stop(self.reader.launch.target, ROWS))

    def _finish(self, y: Value, sums: Value, mask: Value) -> None:
        place = Place(self.frame, self.channel, y, self.x, mask & self.real, self.run)
        self.reader.bind(self.node, place, sums)
        self.reader.finish(place)()

    def _quick(self) -> list[Value]:
        """The sums of each row of the tile, from float16 products."""
        code, blocking, rows = self.code, self.blocking, range(self.tile.rows)
        height, width = self.op.weights.shape[2:]
        table = self.reader.site.table(code, self.node, ("split", blocking.half), blocking.split)
        parts, totals = 1 if blocking.half else 2, [self._zeros() for _ in rows]
        with code.loop(self._turns() // blocking.down) as turn:
            top, rest = turn.digit(height // blocking.down)
            left, chunk = rest.digit(width)
            weights = [
                [
                    self._weights(table, (turn * blocking.down + y) * parts + part)
                    for part in range(parts)
                ]
                for y in range(blocking.down)
            ]
            first = self.y * self.op.stride[ROWS] + top * self.op.dilation[ROWS]
            kind = FLOAT16 if blocking.half else FLOAT32
            lines = [
                [
                    self._samples(first + (row * self.op.stride[ROWS] + y), left, chunk, kind)
                    for y in range(blocking.down)
                ]
                for row in rows
            ]
            for total, samples in zip(totals, lines, strict=True):
                total.value = self._product(total.value, samples, weights)
        scales = self.reader.site.table(
            code, self.node, ("scales", blocking.half), lambda: blocking.scales.astype(FLOAT32)
        )
        return [total.value * scales.plus(self.column).load() for total in totals]

    def _product(self, total: Value, samples: list[Value], weights: list[list[Value]]) -> Value:
        if self.blocking.half:
            for each, (weight,) in zip(samples, weights, strict=True):
                total = _dot(each, weight, total)
            return total
        highs, part = [each.to(FLOAT16) for each in samples], None
        for each, high, (upper, lower) in zip(samples, highs, weights, strict=True):
            low = ((each - high.to(FLOAT32)) * LOW).to(FLOAT16)
            part = _dot(high, lower, _dot(low, upper, part))
        assert part
        part = part * (1 / LOW)
        for high, (upper, _) in zip(highs, weights, strict=True):
            part = _dot(high, upper, part)
        return total + part

    def _careful(self, y: Value) -> Value:
        """The sums of one row, from TF32 products, which have the range of float32."""
        code, blocking, op = self.code, self.blocking, self.op
        height, width = op.weights.shape[2:]
        table = self.reader.site.table(code, self.node, ("plain", blocking.half), blocking.plain)
        total = self._zeros()
        with code.loop(self._turns(), num_stages=1) as turn:
            if blocking.wide:
                down, rest = turn.digit(height)
                samples = self._samples(
                    y * op.stride[ROWS] + down * op.dilation[ROWS], *rest.digit(width), FLOAT32
                )
            else:
                channel, tap = (turn * blocking.deep + code.lanes(blocking.deep, 1, 2)).digit(
                    blocking.inputs
                )
                across, down = tap.digit(width)
                samples = self._read(
                    y * op.stride[ROWS] + down * op.dilation[ROWS],
                    across,
                    channel,
                    down < height,
                    FLOAT32,
                )
            # Whole, the largest float32 would round up to an infinite TF32.
            total.value = _dot(samples * 0.5, self._weights(table, turn), total.value, "tf32x3")
        return total.value * 2

    def _turns(self) -> int:
        blocking, taps = self.blocking, int(np.prod(self.op.weights.shape[2:]))
        if blocking.wide:
            return taps * -(-blocking.inputs // blocking.deep)
        return -(-taps * blocking.inputs // blocking.deep)

    def _zeros(self) -> Variable:
        return Variable(self.code.full(0, FLOAT32, self.shape))

    def _weights(self, table: Value, matrix: Value) -> Value:
        deep = self.blocking.deep
        own = table.plus(self.column * deep + self.code.lanes(deep, 0, 2))
        return own.plus(matrix * (self.blocking.columns * deep)).load()

    def _samples(self, y: Value, across: Value, chunk: Value, dtype: np.dtype[Any]) -> Value:
        """A chunk of channels, of row `y` of the input, under one column of the kernel."""
        blocking = self.blocking
        channel = chunk * blocking.deep + self.code.lanes(blocking.deep, 1, 2)
        real = channel < blocking.inputs if blocking.inputs % blocking.deep else None
        return self._read(y, across, channel, real, dtype)

    def _read(
        self, y: Value, across: Value, channel: Value, real: Value | None, dtype: np.dtype[Any]
    ) -> Value:
        reader, source, op = self.reader, self.node.inputs[0], self.op
        x = self.x * op.stride[COLUMNS] + across * op.dilation[COLUMNS]
        mask = self.there & (y < reader.stop(source, ROWS))
        channel = self.group * self.blocking.inputs + channel if op.groups > 1 else channel
        run = self.run if op.weights.shape[-1] == op.stride[COLUMNS] == 1 else None
        place = Place(self.frame, channel, y, x, mask & real if real else mask, run)
        samples = reader.read(source, place, dtype)
        # Padding, or a marker, could make a term that is not there a NaN.
        samples = samples.where(real, 0) if real and not reader.zero_if_masked(source) else samples
        return samples.new(
            f"tl.broadcast_to({samples}, [{self.tile.pixels}, {self.blocking.deep}])"
        )


def _dot(
    samples: Value, weights: Value, total: Value | None, precision: str | None = None
) -> Value:
    return samples.code.let(
        f"tl.dot({samples}, {weights}, {total}, input_precision={precision!r})", FLOAT32
    )
