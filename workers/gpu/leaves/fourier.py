"""The kernels around cuFFT: filling tiles, emptying them, and the direct sum.

As pairs of tiles move, the kernels note their extremes, by which their results are judged.
"""

import math
from typing import Any

import numpy as np

from haloband.planner.gpu.schedule import Launch
from haloband.planner.graph import FLOAT64, Node
from haloband.planner.ops import Fourier
from haloband.planner.ranges import COLUMNS, ROWS
from haloband.workers.gpu.leaves import gather
from haloband.workers.gpu.leaves.code import INT32, INT64, Call, Value
from haloband.workers.gpu.leaves.pairs import Grid
from haloband.workers.gpu.leaves.reader import Reader
from haloband.workers.gpu.leaves.site import INPUTS, Site
from haloband.workers.gpu.leaves.view import Place
from haloband.workers.gpu.script import Address

WORK, PAIRS, EXTREMES = range(3)
"""Slots, after the inputs': a batch of transforms, its pairs' numbers, and all pairs' extremes."""
PEAK, SMALLEST, FAINTEST, NEGATIVE, HIGHEST, LOWEST = range(6)
"""Of a pair's samples: sizes, the least peak of a cell, and whether any is negative. Then the
sizes of its results. Each is held as an integer's maximum; see `extremes`."""
CELL = 4
"""Rows."""
WARPS = 4


def extremes(table: Any) -> Any:
    """The table's sizes as floats. A minimum is held as the distance from the largest integer."""
    least = [SMALLEST, FAINTEST, LOWEST]
    table[:, least] = np.iinfo(table.dtype).max - table[:, least]
    return table.view(f"f{table.itemsize}").astype(float)


class Pairs:
    """A program takes a block of one pair in the batch."""

    def __init__(self, site: Site, launch: Launch, dtype: np.dtype[Any]) -> None:
        self.reader = reader = Reader(site, launch)
        self.code, self.node, self.dtype = reader.code, launch.node, dtype
        assert isinstance(self.node.op, Fourier)
        self.op, self.grid = self.node.op, Grid(reader, self.node)

    def fill(self) -> Call:
        """One pair's programs. Samples past the image are zero, and are not counted as extremes."""
        code, source = self.code, self.node.inputs[0]
        programs = self._blocks(self.op.transform)
        halves, sizes = [], []
        for place in self._halves(source):
            samples = self.reader.read(source, place).where(place.mask, 0)
            halves.append(samples.to(self.dtype))
            sizes.append((abs(samples).reinterpreted(), place.mask, samples < 0))
        code.do(f"tl.store({self._work()}, tl.join({halves[0]}, {halves[1]}))")
        self._note(PEAK, *(size for size, _, _ in sizes))
        self._note(NEGATIVE, *(negative.to(size.dtype) for size, _, negative in sizes))
        self._note(SMALLEST, *(_distance(size, mask) for size, mask, _ in sizes))
        cells = ((size.most(0), mask.to(INT32).most(0) > 0) for size, mask, _ in sizes)
        self._note(FAINTEST, *(_distance(*cell) for cell in cells))
        return code.call("fill", programs, WARPS)

    def empty(self) -> Call:
        code, reader, op = self.code, self.reader, self.op
        programs = self._blocks((op.outputs(ROWS), op.outputs(COLUMNS)))
        made = (self.y < self.grid.outputs[ROWS]) & (self.x < self.grid.outputs[COLUMNS])
        pair = self._work().load(made.new(f"{made}[:, :, None]"))
        sizes = []
        for place, results in zip(self._halves(self.node), code.halves(pair), strict=True):
            results, real = results.to(self.node.dtype), place.mask & made
            wanted = (place.y >= reader.start(ROWS)) & (place.y < reader.stop(self.node, ROWS))
            wanted &= (place.x >= reader.start(COLUMNS)) & (
                place.x < reader.stop(self.node, COLUMNS)
            )
            reader.site.target(reader.launch).store(place._replace(mask=real & wanted), results)
            sizes.append((abs(results).reinterpreted(), real))
        self._note(HIGHEST, *(size.where(real, 0) for size, real in sizes))
        self._note(LOWEST, *(_distance(*each) for each in sizes))
        return code.call("empty", programs, WARPS)

    def _blocks(self, size: tuple[int, int]) -> int:
        code, wide = self.code, min(self.op.transform[COLUMNS], 256)
        down, across = -(-size[ROWS] // CELL), -(-size[COLUMNS] // wide)
        x, rest = code.program().digit(code.number("across", across))
        y, self.slot = rest.digit(code.number("down", down))
        self.y, self.x = y * CELL + code.lanes(CELL, 0, 2), x * wide + code.lanes(wide, 1, 2)
        self.pair = self._slot(PAIRS, INT32, 4).plus(self.slot).load()
        return down * across

    def _halves(self, node: Node) -> list[Place]:
        (frame, channel, top, left), (height, width) = (
            self.grid.origin(self.pair),
            self.grid.size(node),
        )
        y, x = top + self.y, left + self.x
        return [
            Place(frame, channel, y, each, (y < height) & (each < width))
            for each in (x, x + self.grid.outputs[COLUMNS])
        ]

    def _slot(self, number: int, dtype: np.dtype[Any], aligned: int = 16) -> Value:
        address = Address(INPUTS + len(self.reader.site.stage.inputs) + number)
        return self.code.pointer(address, dtype, aligned)

    def _work(self) -> Value:
        code, (rows, columns) = self.code, self.op.transform
        at = (self.slot.to(INT64) * rows + self.y) * columns + self.x
        work = self._slot(WORK, self.dtype)
        return work.plus(at.new(f"{at}[:, :, None]") * 2 + code.lanes(2, 2, 3))

    def _note(self, figure: int, first: Value, second: Value) -> None:
        table = self._slot(EXTREMES, first.dtype)
        entry = table.plus(self.pair * (LOWEST + 1) + figure)
        self.code.do(f"tl.atomic_max({entry}, {first.at_least(second).most()}, sem='relaxed')")


def _distance(size: Value, mask: Value) -> Value:
    return (int(np.iinfo(size.dtype).max) - size).where(mask, 0)


def direct(site: Site, launch: Launch) -> Call:
    """Replaces each infinite result with its plain sum in float64."""
    reader, view, node = Reader(site, launch), site.target(launch), launch.node
    assert isinstance(node.op, Fourier)
    place, programs = gather.tiling(reader, 512)
    doubtful = abs(view.load(place, node.dtype)).compare("==", math.inf)
    with reader.code.block(f"if {doubtful.to(INT32).most()} > 0"):
        place = place._replace(mask=doubtful)
        view.store(place, reader.window(node, node.op, place, FLOAT64).to(node.dtype))
    return reader.code.call("direct", programs, gather.WARPS)
