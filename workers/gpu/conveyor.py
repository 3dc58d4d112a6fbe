"""Light jobs from one array on the host to another, which the bus and the host's memory limit.

Every strip's moves and launches are written down once, as a run of one script. Threads then take
runs from it, each through its own lane and its own memory on the card. A thread sends its next
window while its last result comes down.
"""

from itertools import accumulate, count
from typing import NamedTuple

import numpy as np

from haloband.planner.image import Array
from haloband.planner.plan import Plan
from haloband.workers.gpu import lanes, runtime
from haloband.workers.gpu.card import Card, card_of
from haloband.workers.gpu.engine import CardLeaves, enough_memory
from haloband.workers.gpu.leaves.site import ARENA, INPUTS, RESULT
from haloband.workers.gpu.leaves.view import BYTE
from haloband.workers.gpu.relay import Lines
from haloband.workers.gpu.script import Address, Run, Script
from haloband.workers.recording import Recorder

SOURCE, TARGET = INPUTS + 1, INPUTS + 2
"""The slots of the arrays on the host."""


class Setting(NamedTuple):
    """What a conveyor rests on besides a plan and the arrays' strides."""

    card: Card
    pinned: tuple[bool, bool]
    """The source, and the result."""


def setting_of(pixels: Array, out: Array) -> Setting:
    with (card := card_of()).current():
        return Setting(card, (runtime.is_pinned(pixels), runtime.is_pinned(out)))


def conveyor(plan: Plan, pixels: Array, out: Array, setting: Setting) -> "Conveyor | None":
    """None if the samples do not lie in runs, so that they must be copied on their way."""
    card, recorder, calls = setting.card, Recorder(plan, pixels, out), runtime.relay_calls()
    leaves, runs, needs = CardLeaves(plan, card), [], []

    def moves(lines: Lines, array: Array, slot: int, there: int) -> list[Array]:
        host = Address(slot, lines.array.ctypes.data - array.ctypes.data)
        pinned = setting.pinned[slot - SOURCE]
        return lines.moves(
            calls, host, Address(there, lines.start), up=slot == SOURCE, pinned=pinned
        )

    with card.current(), enough_memory(card):
        for work in map(recorder.work, plan.all_strips(plan.phases[0])):
            program, (window, result), _ = leaves.prepare(*work)
            sent, fetched = window.sent(work.windows[0].pieces), result.fetched(work.out)
            if any(lines.copied for lines in (*sent, fetched)):
                return None
            up = [each for lines in sent for each in moves(lines, pixels, SOURCE, INPUTS)]
            asking, taking = moves(fetched, out, TARGET, RESULT)
            runs.append(Run(up, [*program.launches, asking], [taking]))
            needs.append((window.size, result.size, program.arena))
    return Conveyor(card, Script(*runs), plan.workers, np.max(needs, 0).tolist())


class Conveyor:
    def __init__(self, card: Card, script: Script, workers: int, needs: list[int]) -> None:
        """`needs` are a thread's bytes on the card: for a window, a result and an arena."""
        self._script, self._workers, self._card = script, workers, card
        self._result, self._arena, self._size = accumulate(needs)

    def run(self, pixels: Array, out: Array) -> None:
        card, arrays = self._card, (pixels.ctypes.data, out.ctypes.data)
        with lanes.borrowed(card, self._workers, conveys=True) as crew, enough_memory(card):
            block = card.empty((len(crew) * self._size,), BYTE)
            # Work that is still queued may be using those bytes.
            card.wait()
            starts = count(block.data_ptr(), self._size)
            players = [
                (lane.stream.handle, lane.address, *self._slots(start), *arrays)
                for lane, start in zip(crew, starts, strict=False)
            ]
            fault = self._script.share([lane.porter for lane in crew[1:]], players)
            runtime.check(fault, "a strip")

    def _slots(self, start: int) -> list[int]:
        """Those on the card, for a thread whose bytes begin at `start`."""
        slots = [start] * SOURCE
        slots[RESULT] += self._result
        slots[ARENA] += self._arena
        return slots
