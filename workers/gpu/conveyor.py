"""Light jobs from one array on the host to another, which the bus and the host's memory limit.

Every strip's moves and launches are written down once, as a run of one script. Threads then take
runs from it, each through its own lane and its own memory on the card.
"""

from collections.abc import Hashable
from functools import partial
from itertools import accumulate

import numpy as np

from haloband.planner.image import Array
from haloband.planner.plan import Plan
from haloband.workers import crew
from haloband.workers.gpu import lanes, runtime
from haloband.workers.gpu.card import card_of
from haloband.workers.gpu.engine import CardLeaves, enough_memory
from haloband.workers.gpu.leaves.site import INPUTS, RESULT
from haloband.workers.gpu.leaves.view import BYTE
from haloband.workers.gpu.relay import Lines
from haloband.workers.gpu.script import Address, Script
from haloband.workers.recording import Recorder

SOURCE, TARGET = INPUTS + 1, INPUTS + 2
"""The slots of the arrays on the host."""
RUNS = 16
"""A thread plays so many, and then looks whether the job has been stopped."""


def setting(pixels: Array, out: Array) -> Hashable:
    """What a conveyor rests on besides a plan and the arrays' strides."""
    with (card := card_of()).current():
        return card, runtime.is_pinned(pixels), runtime.is_pinned(out)


def conveyor(plan: Plan, pixels: Array, out: Array) -> "Conveyor | None":
    """None if the samples do not lie in runs, so that they must be copied on their way."""
    card, recorder, calls = card_of(), Recorder(plan, pixels, out), runtime.relay_calls()
    leaves, runs, needs = CardLeaves(plan, card), [], []

    def move(lines: Lines, array: Array, host: int, there: int) -> Array:
        ends = (
            Address(host, lines.array.ctypes.data - array.ctypes.data),
            Address(there, lines.start),
        )
        return lines.move(calls, *ends, up=host == SOURCE, pinned=runtime.is_pinned(array))

    with card.current(), enough_memory(card):
        for work in map(recorder.work, plan.all_strips(plan.phases[0])):
            program, (window, result), _ = leaves.prepare(*work)
            sent, fetched = window.sent(work.windows[0].pieces), result.fetched(work.out)
            if any(lines.copied for lines in (*sent, fetched)):
                return None
            up = [move(lines, pixels, SOURCE, INPUTS) for lines in sent]
            runs.append([*up, *program.launches, move(fetched, out, TARGET, RESULT)])
            needs.append((window.size, result.size, program.arena))
    return Conveyor(Script(*runs), len(runs), plan.workers, np.max(needs, 0).tolist())


class Conveyor:
    def __init__(self, script: Script, strips: int, workers: int, needs: list[int]) -> None:
        """`needs` are a thread's bytes on the card: for a window, a result and an arena."""
        self._script, self._strips, self._workers = script, strips, workers
        self._card, (*self._offsets, self._size) = card_of(), accumulate(needs)

    def run(self, pixels: Array, out: Array) -> None:
        card, taken = self._card, np.zeros(1, np.int64)
        arrays, shared = (pixels.ctypes.data, out.ctypes.data), taken.ctypes.data
        failed: list[BaseException] = []

        def work(window: int) -> None:
            result, arena = (window + offset for offset in self._offsets)
            slots = (arena, 0, result, window, *arrays)
            with lanes.borrowed(card) as lane:
                while taken[0] < self._strips and not failed:
                    fault = self._script.play(slots, lane.stream.handle, lane.address, shared, RUNS)
                    runtime.check(fault, "a strip")

        with card.current(), enough_memory(card):
            block = card.empty((self._workers * self._size,), BYTE)
            # Work that is still queued may be using those bytes.
            card.wait()
        starts = range(block.data_ptr(), block.data_ptr() + len(block), self._size)
        crew.together([partial(work, start) for start in starts], failed)
