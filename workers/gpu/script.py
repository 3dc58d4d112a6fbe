"""Launches and moves that are written down once, and then played without the interpreter's lock.

Python takes longer to queue a strip than the bus takes to carry it.
"""

import sys
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from haloband.planner.image import Array
from haloband.workers.cpu import abi
from haloband.workers.cpu.cache import leaf_address, leaf_function

PLAY = abi.Variant("play")
NONE, STREAM, LANE = range(-abi.GIVEN_SLOTS, 0)
"""Slots that every script has: zero, a stream's handle, and the address of an `abi.LANE`."""


class Address(NamedTuple):
    """Bytes past an address that is only known when a strip runs."""

    slot: int
    offset: int = 0


Word = Address | int


def step(leaf: abi.Variant, words: Sequence[Word]) -> Array:
    """A call of `leaf` on a record of `words`."""
    pairs = (word if isinstance(word, Address) else (NONE, word) for word in words)
    return np.array([(leaf_address(leaf), len(words)), *pairs], np.int64)


class Script:
    def __init__(self, *runs: Sequence[Array]) -> None:
        """The steps of a run are played in order, by one thread."""
        self._steps = [each for run in runs for each in run]
        self._scratch = 2 * max(map(len, self._steps), default=0)
        bounds = accumulate(map(len, runs), initial=0)
        addresses = (each.ctypes.data for each in self._steps)
        self._table = np.array([len(runs), self._scratch, *bounds, *addresses], np.int64)
        self._address, self._play = self._table.ctypes.data, leaf_function(PLAY)

    def play(
        self,
        slots: Sequence[int],
        stream: int,
        lane: int = 0,
        taken: int = 0,
        most: int = sys.maxsize,
    ) -> int:
        """Plays up to `most` runs, and gives CUDA's code for a fault, or zero.

        Threads that share the runs each give the address of one count of those `taken`.
        """
        work = np.empty(self._scratch + abi.GIVEN_SLOTS + len(slots), np.int64)
        work[self._scratch :] = (0, stream, lane, *slots)
        self._play(self._address, work.ctypes.data, taken, most)
        return int(work[self._scratch])
