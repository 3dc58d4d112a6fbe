"""Moving an array to or from a card with one call, which runs without the interpreter's lock."""

import ctypes
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from haloband.planner.gpu.memory import RING_BYTES
from haloband.planner.image import Array
from haloband.workers.cpu import abi
from haloband.workers.cpu.cache import leaf_function

RELAY = abi.Variant("relay")
SLOTS = 4


class Calls(NamedTuple):
    """The addresses of CUDA's functions."""

    queue: int
    """An asynchronous copy."""
    record: int
    wait: int


class Relay:
    def __init__(self, calls: Calls, ring: int, events: Sequence[int]) -> None:
        """`ring` is the address of pinned bytes. There is an event for each slot."""
        self._events, self._job = np.array(events, np.int64), np.zeros(1, abi.RELAY)
        self._move, self._address = leaf_function(RELAY), self._job.ctypes.data
        copy = ctypes.cast(ctypes.memmove, ctypes.c_void_p).value
        self._fixed = (copy, *calls, self._events.ctypes.data, ring, SLOTS, RING_BYTES // SLOTS)

    def move(
        self, lines: Array, outer: int, pitch: int, there: int, stream: int, *, up: bool
    ) -> None:
        """Past its first `outer` axes, `lines` is one run of bytes. Runs go `pitch` apart."""
        counts, strides = (1, 1, 1, *lines.shape[:outer]), (0, 0, 0, *lines.strides[:outer])
        count = math.prod(counts)
        line = lines.nbytes // count
        if line == pitch and lines.flags.c_contiguous:
            count, line, pitch = 1, lines.nbytes, lines.nbytes
        where = (lines.ctypes.data, *counts[-2:], *strides[-3:], count, line, pitch)
        self._job[0] = (*self._fixed, *where, there, stream, up)
        self._move(self._address, 0, 0, 0)
