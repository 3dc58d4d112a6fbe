"""A stage's launches for one kind of strip."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from haloband.planner import cost
from haloband.planner.gpu.chip import ChipFourier
from haloband.planner.gpu.memory import lay_out
from haloband.planner.gpu.schedule import Launch, by_cufft, multiplies, schedule
from haloband.planner.graph import Node
from haloband.planner.image import Array
from haloband.planner.ops import Pair, Rescale
from haloband.planner.ranges import AXES, COLUMNS, ROWS, Span
from haloband.planner.stages import Stage
from haloband.workers.gpu.card import Card
from haloband.workers.gpu.fourier import Transforms
from haloband.workers.gpu.held import packed
from haloband.workers.gpu.kernels import Launches
from haloband.workers.gpu.leaves import chip, convolution, gather, rolling
from haloband.workers.gpu.leaves.code import Call
from haloband.workers.gpu.leaves.site import ARENA, COUNTER, Site
from haloband.workers.gpu.leaves.view import BYTE, View
from haloband.workers.gpu.runtime import INTERPRETED
from haloband.workers.gpu.script import Address
from haloband.workers.gpu.tuning import Tuned, compile_all

WORTH_TUNING = 20.0
"""Tuning compiles for some seconds, so it waits until a program has run for about this many."""


class Program:
    def __init__(
        self,
        card: Card,
        stage: Stage,
        shape: tuple[int, Span, Span],
        inputs: Sequence[View],
        result: View,
        total: Callable[[Rescale], Array],
    ) -> None:
        """`shape` is the number of frames, and the result's rows and columns."""
        frames, rows, columns = shape
        views = dict(zip(stage.inputs, inputs, strict=True))
        planar = [node for node, view in views.items() if not view.interleaved]
        planned = schedule(stage, planar, converts=result.dtype != stage.output.dtype)
        stage = planned.stage
        wanted = stage.demands(rows, ROWS), stage.demands(columns, COLUMNS)
        spans = {node: (wanted[0][node].one(), wanted[1][node].one()) for node in stage.nodes}

        def size_of(node: Node) -> Pair:
            # Strips at the edges take as much as the others, so that all use one block in turn.
            down, across = (
                max(spans[node][axis].size, stage.extent(node, axis, (rows, columns)[axis].size))
                for axis in AXES
            )
            return down, across

        arena = lay_out(planned, frames, size_of)
        for node, dtype in planned.types.items():
            order = (0, 2, 3, 1) if stage.interleaves(node) else (0, 1, 2, 3)
            pitches = packed((frames, node.channels, *(span.size for span in spans[node])), order)
            address = Address(ARENA, arena.offsets[node])
            views[node] = View(address, 0, dtype, pitches, spans[node][:1], spans[node][1])
        site = Site(card, stage, frames, spans, views, result, total)
        launches = [each for each in planned.launches if all(s.size for s in spans[each.target])]
        self._steps = [
            Transforms(site, each)
            if by_cufft(each.node) and each.bases
            else Tuned(card, _choices(site, each))
            for each in launches
        ]
        self._tuned = [step for step in self._steps if isinstance(step, Tuned)]
        compile_all(card, (step.call for step in self._tuned))
        for step in self._tuned:
            step.fit()
        self._card, self.arena = card, arena.size
        self._parts = self._joined()
        self.alone = len(self._steps) == len(self._tuned) and not arena.size
        """Whether it needs no memory of its own."""
        seconds = cost.strip_seconds(stage, frames, rows.size, columns.size)
        self._untuned_runs = -1 if INTERPRETED else 1 + int(WORTH_TUNING / seconds)

    @property
    def launches(self) -> list[Array]:
        """As steps of a script, if it has no transforms."""
        (only,) = self._parts
        assert isinstance(only, Launches)
        return only.steps

    def run(self, slots: list[int]) -> None:
        """Queues its launches on the current stream. `slots` lacks only the arena's address."""
        stream = self._card.stream()
        if self.arena:
            arena = self._card.empty((self.arena,), BYTE)
            slots[ARENA] = arena.data_ptr()
        self._untuned_runs -= 1
        if self._untuned_runs == 0:
            self._tune(slots, stream)
        for part in self._parts:
            part(slots, stream)

    def _tune(self, slots: list[int], stream: int) -> None:
        card, spare = self._card, self._card.empty((1,), np.dtype(np.int64))
        compile_all(card, (c for step in self._tuned if not step.settled for c in step.calls()))
        # Trials count their clipped samples elsewhere.
        slots = [*slots[:COUNTER], spare.data_ptr(), *slots[COUNTER + 1 :]]
        for step in self._steps:
            if isinstance(step, Transforms):
                step(slots, stream)
            elif step.settled:
                Launches(card, [step.call])(slots, stream)
            else:
                step.tune(slots, stream)
        self._parts = self._joined()

    def _joined(self) -> list[Launches | Transforms]:
        """Launches that follow each other are queued together."""
        parts: list[Launches | Transforms] = []
        for kind, group in groupby(self._steps, type):
            steps: list[Any] = list(group)
            parts += [Launches(self._card, (s.call for s in steps))] if kind is Tuned else steps
        return parts


def _choices(site: Site, launch: Launch) -> Iterator[Callable[[], Call]]:
    if not launch.bases:
        return gather.choices(site, launch)
    if isinstance(launch.bases[0].op, ChipFourier):
        return chip.choices(site, launch)
    leaf = convolution.choices if multiplies(launch.bases[0]) else rolling.choices
    return leaf(site, launch)
