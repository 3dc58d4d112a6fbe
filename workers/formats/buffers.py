"""Strip-sized arrays that are used again once nothing refers to them.

The C allocator keeps freed blocks of this size where they are, and they fragment. These come
straight from the system and go straight back, so a worker's size is what its plan says.
"""

import contextlib
import math
import mmap
import threading
import weakref
from collections import deque
from typing import Any

import numpy as np

from haloband.planner.image import Array

SMALLEST = 1 << 20
SPARE = 1 / 16
"""How much larger than asked for a block may be."""

_free: deque[mmap.mmap] = deque()
_turn = threading.Lock()

# glibc keeps blocks up to the size of the largest one freed so far. With strips out of its sight,
# it would hand a codec's scratch back to the system after every chunk.
np.empty(3 << 20, np.uint8)


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    count = math.prod(shape)
    size = count * dtype.itemsize
    if size < SMALLEST:
        return np.empty(shape, dtype)
    block = _take(size)
    # Every view of this array keeps it alive.
    array = np.frombuffer(block, dtype, count)
    weakref.finalize(array, _free.append, block).atexit = False
    return array.reshape(shape)


def _take(size: int) -> mmap.mmap:
    with _turn:
        idle = [_free.popleft() for _ in range(len(_free))]
        for block in idle:
            if size <= len(block) <= size * (1 + SPARE):
                _free.extend(other for other in idle if other is not block)
                return block
    # Strips have changed shape, so the idle blocks are let go.
    idle.clear()
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def release() -> None:
    """Gives idle blocks back to the system."""
    with _turn:
        _free.clear()
