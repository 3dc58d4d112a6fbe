"""A job whose tensors all stay on the card, as a list of programs with nothing to look up.

A small filter or a statistic takes less time on the card than a band takes to find its windows.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from haloband.planner.bands import Strip
from haloband.planner.graph import Spread, Statistic, unspread
from haloband.planner.image import ON_CARD, Box, Image
from haloband.planner.layers.statistics import Ranking
from haloband.planner.plan import Plan
from haloband.planner.ranges import Span
from haloband.workers.band import SOURCE
from haloband.workers.engine import Window, blank
from haloband.workers.executor import Done, Ledger
from haloband.workers.formats.arrays import ArrayImage
from haloband.workers.gpu.card import Card
from haloband.workers.gpu.engine import CardLeaves
from haloband.workers.gpu.program import Program
from haloband.workers.leases import Leases
from haloband.workers.statistics import gatherer

ONE = Span(0, 1)


class TensorImage(ArrayImage):
    def __init__(self, image: Image, tensor: Any) -> None:
        self.image, self.array, self.storage = image, tensor, ON_CARD
        self._arranged = image.arrange(tensor.detach(), torch.permute)


class Link(NamedTuple):
    """One strip."""

    program: Program
    written: int
    """Bytes into its stage's result."""
    reads: list[tuple[int, int]]
    """For each window: a stage, and bytes into its result."""


def chain(plan: Plan, card: Card) -> "Chain | None":
    """None if a window must be joined or parted, or rows are made on demand or kept on the host."""
    if not plan.on_card or plan.recipe.source.dtype.kind == "c":
        return None
    strips = {p.stage: [*iter(partial(Leases(plan, p).take, 0), None)] for p in plan.phases}
    # Stages that are one pixel take as few frames at once as any phase does.
    runs = max(({strip.box.frames for strip in each} for each in strips.values()), key=len)
    for number, stage in enumerate(plan.stages):
        if number not in strips and stage.output.size != (1, 1):
            return None
        pixels = [Strip(number, 0, Box(frames, ONE, ONE)) for frames in sorted(runs)]
        for strip in strips.setdefault(number, pixels):
            if any(len(rows) > 1 for _, rows, _ in stage.windows(*strip.box[1:])):
                return None
    return Chain(plan, card, strips)


class Chain:
    """For tensors of one layout. Each stage's result is one tensor, while others need it."""

    def __init__(self, plan: Plan, card: Card, strips: dict[int, list[Strip]]) -> None:
        self._plan, self._card, self._strips = plan, card, strips
        self._links: dict[Strip, Link] = {}

    def __call__(self, source: torch.Tensor, out: torch.Tensor) -> None:
        plan, last = self._plan, len(self._plan.stages) - 1
        made: dict[int, Any] = {SOURCE: source, last: out}
        ledger = Ledger(plan, TensorImage(plan.recipe.result, out)) if last else None
        for number, stage in enumerate(plan.stages):
            if last and number in plan.needed:
                made = {n: made[n] for n in made if n in plan.needed[number]}
            if ledger and stage.statistic:
                made[number] = self._gathered(number, made, ledger)
                continue
            if number < last:
                made[number] = blank(stage, _whole(plan, number), self._card.empty)
            for strip in self._strips[number]:
                self._run(strip, made)

    def _gathered(self, number: int, made: dict[int, Any], ledger: Ledger) -> torch.Tensor:
        plan, stage = self._plan, self._plan.stages[number]
        assert stage.statistic
        for strip in self._strips[number]:
            samples: Any = blank(stage, strip.box, self._card.empty)
            self._run(strip, {**made, number: samples})
            gathers = gatherer(stage.statistic, strip.box.frames, plan.origins, ledger.statistics)
            part = gathers.part(
                samples if isinstance(stage.statistic.op, Ranking) else samples.cpu().numpy()
            )
            ledger.accept(Done(strip, part))
            del samples, part
        pixels = [ledger.statistics[number, n].pixel for n in range(plan.recipe.source.frames)]
        return torch.from_numpy(np.array(pixels)[..., None, None]).to(self._card.device)

    def _run(self, strip: Strip, made: dict[int, Any]) -> None:
        link = self._links.get(strip) or self._links.setdefault(strip, self._link(strip, made))
        reads = [made[stage].data_ptr() + offset for stage, offset in link.reads]
        link.program.run([0, 0, made[strip.stage].data_ptr() + link.written, *reads])

    def _link(self, strip: Strip, made: dict[int, Any]) -> Link:
        plan, (number, _, box) = self._plan, strip
        stage, last = plan.stages[number], len(plan.stages) - 1

        def part(origin: int, box: Box) -> Any:
            if image := {SOURCE: plan.recipe.source, last: plan.recipe.result}.get(origin):
                return TensorImage(image, made[origin]).read(box)
            return made[origin][box.frames.slice(), :, box.rows.slice(), box.columns.slice()]

        windows, reads = [], []
        for node, (rows,), columns in stage.windows(box.rows, box.columns):
            origin = plan.origins[unspread(node)]
            if isinstance(node.op, Statistic | Spread):
                piece = part(origin, Box(box.frames, ONE, ONE))
                piece = piece.expand(-1, -1, rows.size, columns.size)
            else:
                piece = part(origin, Box(box.frames, rows, columns))
            windows.append(Window((rows,), columns, [piece]))
            reads.append((origin, piece.data_ptr() - made[origin].data_ptr()))
        out = made[number] if stage.statistic else part(number, box)
        marker = plan.recipe.result.nodata if number == last else None
        leaves = CardLeaves(plan, self._card)
        prepared = leaves.prepare(stage, windows, box.rows, box.columns, out, marker, False)
        return Link(prepared.program, out.data_ptr() - made[number].data_ptr(), reads)


def _whole(plan: Plan, stage: int) -> Box:
    return Box(*(Span(0, n) for n in (plan.recipe.source.frames, *plan.stages[stage].output.size)))
