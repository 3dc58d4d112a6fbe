"""Launches and moves that are written down once, and then played without the interpreter's lock.

Python takes longer to queue a strip than the bus takes to carry it.
"""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from haloband.planner.image import Array
from haloband.workers.cpu import abi
from haloband.workers.cpu.cache import leaf_address, leaf_function
from haloband.workers.gpu.porters import Porter, together

PLAY = abi.Variant("play")
NONE, STREAM, LANE = range(-abi.GIVEN_SLOTS, 0)
"""Slots that every script has: zero, a stream's handle, and the address of an `abi.LANE`."""
AT_ONCE = 16
"""Threads that share a script each play so many runs before Python can see an interrupt."""


class Address(NamedTuple):
    """Bytes past an address that is only known when a strip runs."""

    slot: int
    offset: int = 0


Word = Address | int


def step(leaf: abi.Variant, words: Sequence[Word]) -> Array:
    """A call of `leaf` on a record of `words`."""
    pairs = (word if isinstance(word, Address) else (NONE, word) for word in words)
    return np.array([(leaf_address(leaf), len(words)), *pairs], np.int64)


class Run(NamedTuple):
    """Steps that one thread plays in order."""

    first: Sequence[Array]
    middle: Sequence[Array] = ()
    last: Sequence[Array] = ()
    """These wait for the card, so they are put off until after the `first` of the next run."""


class Script:
    def __init__(self, *runs: Run) -> None:
        self._runs, parts = len(runs), [*chain(*runs)]
        self._steps = [*chain(*parts)]
        self._scratch = 2 * max(map(len, self._steps), default=0)
        bounds = accumulate(map(len, parts), initial=0)
        addresses = (each.ctypes.data for each in self._steps)
        self._table = np.array([len(runs), self._scratch, *bounds, *addresses], np.int64)
        self._address, self._play = self._table.ctypes.data, leaf_function(PLAY)

    def play(self, slots: Sequence[int], stream: int, lane: int = 0) -> int:
        """Gives CUDA's code for a fault, or zero."""
        work = np.empty(self._scratch + abi.GIVEN_SLOTS + len(slots), np.int64)
        work[self._scratch :] = (0, stream, lane, *slots)
        self._play(self._address, work.ctypes.data, 0, self._runs)
        return int(work[self._scratch])

    def share(self, porters: Sequence[Porter], players: Sequence[Sequence[int]]) -> int:
        """Like `play`, on this thread and `porters`. Each player is a stream, a lane and slots."""
        works = np.zeros((len(players), self._scratch + 1 + len(players[0])), np.int64)
        works[:, self._scratch + 1 :] = players
        faults, taken = works[:, self._scratch], np.zeros(1, np.int64)
        leaf, first, count = leaf_address(PLAY), works.ctypes.data, taken.ctypes.data
        starts = range(first, first + works.nbytes, works.strides[0])
        calls = [(leaf, self._address, start, count, AT_ONCE) for start in starts]
        while taken[0] < self._runs and not faults.any():
            together(porters, calls)
        return int(faults.max())
