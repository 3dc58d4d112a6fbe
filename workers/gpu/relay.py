"""The steps of a script that move an array to or from a card."""

import ctypes
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from haloband.planner.image import Array
from haloband.workers.cpu import abi
from haloband.workers.gpu.script import LANE, STREAM, Address, Word, step

RELAY = abi.Variant("relay")
MEMMOVE = ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0


class Calls(NamedTuple):
    """The addresses of CUDA's functions."""

    queue: int
    """An asynchronous copy."""
    record: int
    wait: int


def lane_record(ring: int, size: int, events: Sequence[int], *, both_ways: bool) -> Array:
    """For `size` pinned bytes at `ring`. With `both_ways`, a move may begin before another ends."""
    upward = len(events) // 2 * both_ways
    return np.array((ring, size // len(events), len(events) - upward, upward, events), abi.LANE)


class Lines(NamedTuple):
    """Samples on the host, and how they lie on the card."""

    array: Array
    outer: int
    """Past so many axes, `array` is one run of bytes."""
    pitch: int
    """Bytes from one run to the next on the card."""
    start: int = 0
    """Bytes into their tensor."""
    copied: bool = False
    """Whether `array` stands in for samples that do not lie in runs."""

    @property
    def whole(self) -> bool:
        """Whether they are one run of bytes on both sides."""
        line = math.prod(self.array.shape[self.outer :]) * self.array.itemsize
        return line == self.pitch and self.array.flags.c_contiguous

    def moves(
        self, calls: Calls, host: Word, there: Word, *, up: bool, pinned: bool
    ) -> list[Array]:
        """`host` and `there` are where they start. Of two steps down, the second waits for them."""
        array, outer, pitch, whole = self.array, self.outer, self.pitch, self.whole
        counts, strides = (1, 1, 1, *array.shape[:outer]), (0, 0, 0, *array.strides[:outer])
        count = 1 if whole else math.prod(counts)
        sizes = (count, array.nbytes // count, array.nbytes if whole else pitch)
        where = (host, *counts[-2:], *strides[-3:], *sizes, there)
        job = (MEMMOVE, *calls, *where, Address(LANE), Address(STREAM), pinned and whole, up)
        return [step(RELAY, (*job, asks, not asks)) for asks in ([False] if up else [True, False])]
