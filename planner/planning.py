"""Making a plan: how many bands and workers, and which stages."""

import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import islice

from haloband.planner import cost, memory
from haloband.planner.bands import Cores
from haloband.planner.cutting import cut_stages, exchanges, shared_results
from haloband.planner.errors import RefusedError
from haloband.planner.gpu.schedule import by_cufft
from haloband.planner.graph import Node, ordered, scales
from haloband.planner.image import IN_MEMORY, ON_CARD, Storage
from haloband.planner.options import Options
from haloband.planner.phasing import Phaser, stage_seconds
from haloband.planner.plan import Plan
from haloband.planner.ranges import ROWS
from haloband.planner.recipe import Recipe
from haloband.planner.scaling import cluster_seconds
from haloband.planner.shaping import STRIP_BYTES, TooLittleMemoryError, unit

KEPT_BYTES = 256 << 20
"""By default, what a worker holds of earlier stages' results before it spills them to disk."""
WORTH_EXCHANGE = 1.15
"""Exchanges are tried once recomputed overlap makes a job this much slower."""
KEPT = Storage(rate=6e9)
CONVEYED_STRIPS = 4096
"""A conveyor writes its strips down, so it has fewer than this."""


def make_plan(
    recipe: Recipe, options: Options, source: Storage, target: Storage, workers: int
) -> Plan:
    """Plans `recipe` for up to `workers` workers. It has as few stages as pay."""
    planner = Planner(recipe, options, source, target, workers)
    if planner.suits_a_conveyor:
        with suppress(TooLittleMemoryError):
            plan = Planner(recipe, options, source, target, workers, conveyed=True).plan(())
            if len([*islice(plan.all_strips(plan.phases[0]), CONVEYED_STRIPS)]) < CONVEYED_STRIPS:
                return plan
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
    conveyed: bool = False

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
        reading = image.nbytes * (bottom - top) / image.height / self.source.rate
        self.computing = sum(stage_seconds(recipe, s, s.output.size) for s in self.fused)
        self.moving = reading + recipe.result.nbytes / self.target.rate
        self.workers = self._useful_workers()
        chunk, height = unit(self.fused[-1], self.target, ROWS), recipe.result.height
        # Cutting a small frame among actors would only give them halos to exchange.
        small = not options.cluster or image.nbytes // image.frames < STRIP_BYTES
        by_frames = small and image.frames >= 4 * self.workers
        bands = options.bands or (1 if by_frames else min(self.workers, math.ceil(height / chunk)))
        scale = scales(ordered(recipe.output), ROWS).get(recipe.output, Fraction(1))
        step, outside = max(chunk / scale, Fraction(1)), (top, image.height - bottom)
        self.cores = Cores(bottom - top, min(bands, bottom - top), step, outside)
        self.phaser = Phaser(
            recipe, options, self.source, reading, self.workers, self.cores.count, self.conveyed
        )

    @property
    def _shares_a_card(self) -> bool:
        return self.recipe.device.gpu and not self.options.cluster

    @property
    def suits_a_conveyor(self) -> bool:
        """Whether a GPU would only launch leaves between two arrays, and wait for the bus."""
        recipe, stage = self.recipe, self.fused[0]
        return (
            self._shares_a_card
            and self.source is self.target is IN_MEMORY
            and len(self.fused) == 1
            and stage.inputs == (recipe.input,)
            and recipe.source.dtype.kind != "c"
            and not any(map(by_cufft, stage.nodes))
            and self.computing < self.moving + 10 * cost.GPU_LAUNCH
        )

    def _useful_workers(self) -> int:
        if self.source.on_card or self.target.on_card:
            # The caller's own stream orders the work.
            return 1
        if self.options.workers or self.options.bands:
            return self.workers
        handover = cost.GPU_HANDOVER if self.recipe.device.gpu else cost.HANDOVER
        useful = (self.moving + self.computing) / (2 * handover)
        if self.conveyed:
            useful = min(useful * handover / cost.CONVEYOR_HANDOVER, cost.CONVEYOR_THREADS)
        if self._shares_a_card:
            useful = min(useful, 2 + 2 * self.moving / self.computing)
        return max(1, min(self.workers, int(useful)))

    def wasteful(self, plan: Plan) -> bool:
        """Whether exchanging halos might beat recomputing them."""
        strips = ((plan.stages[phase.stage], phase.strip[1:]) for phase in plan.phases)
        seconds = sum(stage_seconds(self.recipe, stage, strip) for stage, strip in strips)
        waiting = 50 * cost.barrier(self.options.cluster) * plan.workers
        return seconds > WORTH_EXCHANGE * self.computing + waiting

    def plan(self, chosen: Collection[Node]) -> Plan:
        """The plan that keeps the `chosen` nodes, besides those that must be kept."""
        kept = shared_results(self.recipe, chosen) if chosen else self.shared
        if self.source.on_card and self.target.on_card:
            with suppress(TooLittleMemoryError):
                plan = self._plan(kept, ON_CARD)
                if plan.device_memory <= (self.options.device_memory or math.inf):
                    return plan
        return self._plan(kept, KEPT)

    def _plan(self, kept: set[Node], between: Storage) -> Plan:
        """`between` is where the `kept` results are held."""
        recipe, options, frames = self.recipe, self.options, self.recipe.source.frames
        stages = self.fused if kept is self.shared else cut_stages(recipe, kept)
        on_demand = [s for s in stages[:-1] if not s.statistic and s.output not in kept]
        phaser = self.phaser
        if kept and not between.on_card:
            phaser = replace(phaser, source=replace(self.source, on_card=False))
        phases = [
            phaser.phase(number, stage, self.target if stage is stages[-1] else between, on_demand)
            for number, stage in enumerate(stages)
            if stage not in on_demand
        ]
        workers = min(self.workers, max(each.strips for each in phases))
        need = max(each.memory for each in phases)
        held = memory.kept_bytes(stages, kept, frames) // workers
        pixels = (stage.statistic or stage.output for stage in stages[:-1])
        held_on_card = held + frames * sum(memory.node_bytes(n) for n in pixels if n.size == (1, 1))
        room = KEPT_BYTES if options.memory is None else options.memory - need
        # Leases move, so a worker may come to hold more than its share.
        allowed = held if between.on_card else min(held + held // 4, room)
        computing = sum(each.computing for each in phases)
        computing += sum(stage_seconds(recipe, stage, stage.output.size) for stage in on_demand)
        moving = sum(each.moving for each in phases)
        if held > allowed:
            written = sum(memory.node_bytes(node) for node in kept) * frames
            moving += written * (1 - allowed / held) / cost.SPILL_RATE
        seconds = max((computing + moving) / workers, computing * self._shares_a_card)
        return Plan(
            recipe,
            stages,
            tuple(each.phase for each in phases),
            self.cores,
            workers,
            need + allowed * (not between.on_card),
            seconds + (len(phases) - 1) * cost.barrier(options.cluster),
            allowed,
            options.scratch,
            max(each.device_memory for each in phases) + held_on_card * between.on_card,
            phaser.threads,
            between.on_card,
            self.conveyed,
        )
