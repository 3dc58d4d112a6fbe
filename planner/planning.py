"""Making a plan: how many bands and workers, which stages, and strips of what shape."""

import functools
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from fractions import Fraction

from haloband.planner import cost, memory
from haloband.planner.bands import Cores
from haloband.planner.cutting import cut_stages, exchanges, shared_results
from haloband.planner.errors import RefusedError
from haloband.planner.graph import Node, ordered, scales
from haloband.planner.image import Storage
from haloband.planner.options import Options
from haloband.planner.plan import Phase, Plan
from haloband.planner.ranges import COLUMNS, ROWS, ceil_to
from haloband.planner.recipe import Recipe
from haloband.planner.scaling import cluster_seconds
from haloband.planner.shaping import Shape, Shaper, TooLittleMemoryError, unit
from haloband.planner.stages import Stage

STRIP_SECONDS = 0.02
"""Strips take about this long: enough to hide their overhead, little enough to balance."""
LONGEST_STRIP = 1.0
"""Seconds, unless overlap would then be too costly. Progress and cancelling wait for a strip."""
KEPT_BYTES = 256 << 20
"""By default, what a worker holds of earlier stages' results before it spills them to disk."""
WORTH_EXCHANGE = 1.15
"""Exchanges are tried once recomputed overlap makes a job this much slower."""
SHARES = 4
"""Actors differ in speed, so each gets at least this many strips for others to take over."""
WORTH_BALANCE = 0.25
"""That pays in a phase that takes this many seconds."""
BALANCE_COST = 1.04
"""And only while the added overlap makes the phase no more than this much slower."""
KEPT = Storage(rate=6e9)


def make_plan(
    recipe: Recipe, options: Options, source: Storage, target: Storage, workers: int
) -> Plan:
    """Plans `recipe` for up to `workers` workers. It has as few stages as pay."""
    planner = Planner(recipe, options, source, target, workers)
    plans, refusals = [], []
    for parts in (1, 2, 4, 8, 16):
        chosen = exchanges(planner.fused, parts) if parts > 1 else set()
        if parts > 1 and not chosen:
            break
        try:
            plans.append(planner.plan(chosen))
        except TooLittleMemoryError as refusal:
            refusals.append(refusal)
        if plans and not planner.wasteful(plans[-1]):
            break
    if not plans:
        raise min(refusals, key=lambda refusal: refusal.least)
    best = min(plans, key=lambda plan: plan.seconds)
    if options.cluster:
        return replace(best, seconds=cluster_seconds(best, best.seconds * best.workers))
    return best


@dataclass
class Planner:
    recipe: Recipe
    options: Options
    source: Storage
    target: Storage
    workers: int

    def __post_init__(self) -> None:
        recipe, options, image = self.recipe, self.options, self.recipe.source
        top, bottom = options.region[ROWS] if options.region else (None, None)
        top, bottom = top or 0, bottom or image.height
        if options.bands and options.bands > bottom - top:
            raise RefusedError(
                f"{options.bands} bands are more than the image's {bottom - top} rows: "
                "ask for fewer"
            )
        self.shared = shared_results(recipe)
        self.fused = cut_stages(recipe, self.shared)
        self.reading = image.nbytes * (bottom - top) / image.height / self.source.rate
        self.computing = sum(self._seconds(stage, stage.output.size) for stage in self.fused)
        if not options.workers and not options.bands:
            alone = self.reading + self.computing + recipe.result.nbytes / self.target.rate
            self.workers = max(1, min(self.workers, int(alone / (2 * cost.HANDOVER))))
        chunk, height = unit(self.fused[-1], self.target, ROWS), recipe.result.height
        by_frames = image.frames >= 4 * self.workers and not options.cluster
        bands = options.bands or (1 if by_frames else min(self.workers, math.ceil(height / chunk)))
        scale = scales(ordered(recipe.output), ROWS).get(recipe.output, Fraction(1))
        step, outside = max(chunk / scale, Fraction(1)), (top, image.height - bottom)
        self.cores = Cores(bottom - top, min(bands, bottom - top), step, outside)

    def _seconds(self, stage: Stage, strip: tuple[int, int]) -> float:
        """One core's time for a whole stage, in strips of so many rows and columns."""
        height, width = stage.output.size
        rows, columns = min(strip[0], height), min(strip[1], width)
        count = self.recipe.source.frames * height / rows * width / columns
        return count * cost.stage_seconds(stage, rows, columns)

    def wasteful(self, plan: Plan) -> bool:
        """Whether exchanging halos might beat recomputing them."""
        phases = ((plan.stages[phase.stage], phase.strip[1:]) for phase in plan.phases)
        seconds = sum(self._seconds(stage, strip) for stage, strip in phases)
        return (
            seconds
            > WORTH_EXCHANGE * self.computing
            + 50 * cost.barrier(self.options.cluster) * plan.workers
        )

    def plan(self, chosen: Collection[Node]) -> Plan:
        """The plan that keeps the `chosen` nodes, besides those that must be kept."""
        kept = shared_results(self.recipe, chosen) if chosen else self.shared
        stages = cut_stages(self.recipe, kept) if chosen else self.fused
        numbers = [
            number
            for number, stage in enumerate(stages)
            if stage.statistic or stage.output in kept or stage is stages[-1]
        ]
        on_demand = [stage for number, stage in enumerate(stages) if number not in numbers]
        phases, needs, counts, seconds = [], [], [], 0.0
        for number in numbers:
            stage = stages[number]
            target = self.target if stage is stages[-1] else KEPT
            need = functools.cache(
                functools.partial(
                    memory.strip_bytes, self.recipe, stage, on_demand, self.source, target
                )
            )
            phases.append(self._phase(number, stage, target, need, on_demand))
            frames, rows, columns = phases[-1].strip
            needs.append(need(phases[-1].strip))
            across = math.ceil(self.recipe.source.frames / frames) * math.ceil(
                stage.output.size[1] / columns
            )
            counts.append(across * max(self.cores.count, math.ceil(stage.output.size[0] / rows)))
            seconds += self._seconds(stage, (rows, columns)) + self._moving(stage, target)
        seconds += sum(self._seconds(stage, stage.output.size) for stage in on_demand)
        workers = min(self.workers, max(counts))
        held = memory.kept_bytes(stages, kept, self.recipe.source.frames) // workers
        room = KEPT_BYTES if self.options.memory is None else self.options.memory - max(needs)
        # Leases move, so a worker may come to hold more than its share.
        allowed = min(held + held // 4, room)
        if held > allowed:
            written = sum(memory.node_bytes(node) for node in kept) * self.recipe.source.frames
            seconds += written * (1 - allowed / held) / cost.SPILL_RATE
        seconds = seconds / workers + (len(phases) - 1) * cost.barrier(self.options.cluster)
        return Plan(
            self.recipe,
            stages,
            tuple(phases),
            self.cores,
            workers,
            max(needs) + allowed,
            seconds,
            allowed,
            self.options.scratch,
        )

    def _moving(self, stage: Stage, target: Storage) -> float:
        """One core's time to read a stage's source and write its result."""
        written = self.recipe.source.frames * memory.node_bytes(stage.output)
        written = self.recipe.result.nbytes if target is self.target else 2 * written
        return written / target.rate + self.reading * (self.recipe.input in stage.inputs)

    def _phase(
        self,
        number: int,
        stage: Stage,
        target: Storage,
        need: Callable[[Shape], int],
        on_demand: list[Stage],
    ) -> Phase:
        image, source, bands = self.recipe.source, self.source, self.cores.count
        height, width = stage.output.size
        chunk = unit(stage, target, ROWS)
        alone = self._seconds(stage, (height, width)) + self._moving(stage, target)
        share = ceil_to(math.ceil(height / bands), chunk)
        row = alone / (height * image.frames)
        narrows = not any(each.wraps_columns for each in (stage, *on_demand))
        # Column blocks overlap anyway, so a slow strip is first cut between them.
        deep, blocks = min(32 * stage.halo(ROWS), share), math.ceil(width / stage.block)
        parts = min(blocks, math.ceil(deep * row / LONGEST_STRIP)) if narrows and deep else 1
        deep = min(deep, max(12 * stage.halo(ROWS), int(LONGEST_STRIP * parts / row)))
        rows = _even(share, max(deep, STRIP_SECONDS / row))
        columns = min(ceil_to(math.ceil(width / parts), unit(stage, target, COLUMNS)), width)
        frames = min(image.batch[-1], int(STRIP_SECONDS * image.frames * bands / alone))
        frames = max(1, min(frames, math.ceil(image.frames * bands / self.workers)))
        depth = ceil_to(source.depth, target.depth)
        frames = min(ceil_to(frames, depth), image.batch[-1])
        # Chunks at the sides of a strip are decoded again for the strip beside it.
        tiled = source.chunk[ROWS] > 1 and source.chunk[COLUMNS] < image.width
        shaper = Shaper(stage, target, need, narrows, depth, 16 * source.chunk[COLUMNS] * tiled)
        shape = shaper.fit((frames, min(ceil_to(rows, chunk), share), columns), self.options.memory)
        if self.options.cluster and alone > WORTH_BALANCE * self.workers:
            finer = shaper.within(shape, image.frames * height * width / (SHARES * self.workers))
            before, after = (self._seconds(stage, each[1:]) for each in (shape, finer))
            shape = finer if after <= BALANCE_COST * before else shape
        # With one writer a chunk, only the target's chunks bind; tiles merely prefer whole rows.
        aligned = chunk if bands * chunk <= height + chunk - 1 else target.chunk[ROWS]
        return Phase(number, shape, aligned, tiled)


def _even(total: int, about: float) -> int:
    """The size of equal pieces of `total` that are no smaller than `about`."""
    return math.ceil(total / max(1, int(total / max(about, 1))))
