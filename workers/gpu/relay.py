"""The step of a script that moves an array to or from a card."""

import ctypes
import math
from typing import NamedTuple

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

    def move(self, calls: Calls, host: Word, there: Word, *, up: bool, pinned: bool) -> Array:
        """`host` and `there` are where they start. A move down ends once they have arrived."""
        array, outer, pitch = self.array, self.outer, self.pitch
        counts, strides = (1, 1, 1, *array.shape[:outer]), (0, 0, 0, *array.strides[:outer])
        count = 1 if self.whole else math.prod(counts)
        sizes = (count, array.nbytes // count, array.nbytes if self.whole else pitch)
        where = (host, *counts[-2:], *strides[-3:], *sizes, there)
        how = (Address(LANE), Address(STREAM), up, pinned and self.whole)
        return step(RELAY, (MEMMOVE, *calls, *where, *how))
