"""Planning one phase: the strips of its stage, and their time and memory."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from haloband.planner import cost, memory
from haloband.planner.gpu.memory import CONVEYOR_RING_BYTES, RING_BYTES, Need
from haloband.planner.image import Storage
from haloband.planner.options import Options
from haloband.planner.plan import Phase
from haloband.planner.ranges import COLUMNS, ROWS, ceil_to
from haloband.planner.recipe import Recipe
from haloband.planner.shaping import Shape, Shaper, unit
from haloband.planner.stages import Stage

STRIP_SECONDS = 0.02
"""Strips take about this long: enough to hide their overhead, little enough to balance."""
BUS_SECONDS = 0.005
"""The same, for arrays on their way through a GPU: the bus idles in the first and last strip."""
CONVEYED_SECONDS = (0.00017, 0.0014)
"""The least and the most on a conveyor. Threads with many strips keep both ways of the bus busy."""
LONGEST_STRIP = 1.0
"""Seconds, unless overlap would then be too costly. Progress and cancelling wait for a strip."""
SHARES = 4
"""Actors differ in speed, so each gets at least this many strips for others to take over."""
WORTH_BALANCE = 0.25
"""That pays in a phase that takes this many seconds."""
BALANCE_COST = 1.04
"""And only while the added overlap makes the phase no more than this much slower."""
ACTOR_THREADS = 4
"""Of an actor with a GPU, so that reading, copying, computing and writing overlap."""


class Phased(NamedTuple):
    phase: Phase
    memory: int
    """Bytes, of one worker."""
    device_memory: int
    """Bytes, of one GPU."""
    strips: int
    computing: float
    """Seconds of one core or card."""
    moving: float
    """Seconds of one core, to read and write."""


def stage_seconds(recipe: Recipe, stage: Stage, strip: tuple[int, int]) -> float:
    """One core's or card's time for a whole stage, in strips of so many rows and columns."""
    height, width = stage.output.size
    rows, columns = min(strip[0], height), min(strip[1], width)
    count = height / rows * width / columns
    return count * cost.strip_seconds(stage, recipe.source.frames, rows, columns)


@dataclass(frozen=True)
class Phaser:
    recipe: Recipe
    options: Options
    source: Storage
    reading: float
    """Seconds of one core, to read the source."""
    workers: int
    bands: int
    conveyed: bool

    @property
    def threads(self) -> int:
        """Of one worker."""
        return ACTOR_THREADS if self.recipe.device.gpu and self.options.cluster else 1

    def phase(
        self, number: int, stage: Stage, target: Storage, on_demand: Sequence[Stage]
    ) -> Phased:
        recipe, options, source, image = self.recipe, self.options, self.source, self.recipe.source
        height, width = stage.output.size
        moving = self._moving(stage, target)
        alone = stage_seconds(recipe, stage, (height, width)) + moving

        # With one writer a chunk, only the target's chunks bind; tiles merely prefer whole rows.
        chunk = unit(stage, target, ROWS)
        aligned = chunk if self.bands * chunk <= height + chunk - 1 else target.chunk[ROWS]
        cuts = zip((aligned, unit(stage, target, COLUMNS)), stage.tile, strict=True)
        down, across = (tile if cut % tile and stage.device.gpu else 0 for cut, tile in cuts)

        def straddling(shape: Shape) -> Shape:
            """A GPU holds every tile that a strip touches."""
            return shape[0], shape[1] + down, shape[2] + across

        ring = self.conveyed * (CONVEYOR_RING_BYTES - RING_BYTES)

        @functools.cache
        def need(shape: Shape) -> int:
            return ring + self.threads * memory.strip_bytes(
                recipe, stage, on_demand, source, target, straddling(shape)
            )

        narrows = not any(each.wraps_columns for each in (stage, *on_demand))
        depth = ceil_to(source.depth, target.depth)
        # Chunks at the sides of a strip are decoded again for the strip beside it.
        tiled = source.chunk[ROWS] > 1 and source.chunk[COLUMNS] < image.width
        shaper = Shaper(stage, target, need, narrows, depth, 16 * source.chunk[COLUMNS] * tiled)
        shape, on_card = shaper.fit(self._timely(shaper, alone), options.memory), 0
        if options.cluster and alone > WORTH_BALANCE * self.workers:
            shape = self._balanced(shaper, shape)
        if recipe.device.gpu:
            sharing = self.threads if options.cluster else self.workers
            buffers = sharing * (not (source.on_card and target.on_card))
            card = Need(recipe, stage, on_demand, buffers, buffers if self.conveyed else 1)
            shaper = replace(shaper, need=lambda shape: card(straddling(shape)))
            shape = shaper.fit_card(shape, options.device_memory)
            on_card = shaper.need(shape)
        frames, rows, columns = shape
        abreast = math.ceil(image.frames / frames) * math.ceil(width / columns)
        return Phased(
            Phase(number, shape, aligned, tiled),
            need(shape),
            on_card,
            abreast * max(self.bands, math.ceil(height / rows)),
            stage_seconds(recipe, stage, (rows, columns)),
            moving,
        )

    def _balanced(self, shaper: Shaper, shape: Shape) -> Shape:
        """Smaller strips for actors to take over from each other, if they cost little more."""
        pixels = self.recipe.source.frames * math.prod(shaper.stage.output.size)
        finer = shaper.within(shape, pixels / (SHARES * self.workers))
        before, after = (stage_seconds(self.recipe, shaper.stage, s[1:]) for s in (shape, finer))
        return finer if after <= BALANCE_COST * before else shape

    def _moving(self, stage: Stage, target: Storage) -> float:
        """One core's time to read a stage's source and write its result."""
        recipe = self.recipe
        kept = 2 * recipe.source.frames * memory.node_bytes(stage.output)
        written = (
            recipe.result.nbytes if stage.output is recipe.output and not stage.statistic else kept
        )
        return written / target.rate + self.reading * (recipe.input in stage.inputs)

    def _timely(self, shaper: Shaper, alone: float) -> Shape:
        """The strip that takes a good time, in a phase that takes one core `alone` seconds."""
        stage, target, image, bands = shaper.stage, shaper.target, self.recipe.source, self.bands
        height, width = stage.output.size
        seconds, halos = STRIP_SECONDS, 32
        if self.conveyed:
            least, most = CONVEYED_SECONDS
            seconds, halos = min(max(alone / (SHARES * self.workers), least), most), 8
        elif stage.device.gpu and not self.source.copies:
            seconds = LONGEST_STRIP if self.source.on_card and target.on_card else BUS_SECONDS
        chunk, row = unit(stage, target, ROWS), alone / (height * image.frames)
        share = ceil_to(math.ceil(height / bands), chunk)
        # Column blocks overlap anyway, so a slow strip is first cut between them.
        deep, blocks = min(halos * stage.halo(ROWS), share), math.ceil(width / stage.block)
        parts = min(blocks, math.ceil(deep * row / LONGEST_STRIP)) if shaper.narrows and deep else 1
        deep = min(deep, max(12 * stage.halo(ROWS), int(LONGEST_STRIP * parts / row)))
        if shaper.narrows and not self.options.bands:
            # An image with too few rows to go round is shared out by its columns.
            parts = max(parts, self.workers // (height * image.frames))
        rows = min(ceil_to(_even(share, max(deep, seconds / row)), chunk), share)
        columns = min(ceil_to(math.ceil(width / parts), unit(stage, target, COLUMNS)), width)
        frames = min(image.batch[-1], int(seconds * image.frames * bands / alone))
        frames = max(1, min(frames, math.ceil(image.frames * bands / self.workers)))
        return min(ceil_to(frames, shaper.depth), image.batch[-1]), rows, columns


def _even(total: int, about: float) -> int:
    """The size of equal pieces of `total` that are no smaller than `about`."""
    return math.ceil(total / max(1, int(total / max(about, 1))))
