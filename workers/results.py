"""Memory for the results of array calls.

The system zeroes fresh pages as they are first touched, which takes as long as a small filter
does. So the memory of a large result that has been dropped is kept for a moment, in case the next
call wants as much. The system may take it back at any time, and it is unmapped within `LINGER`.
"""

import _thread
import contextlib
import mmap
import os
import time
import weakref
from collections import deque

import numpy as np

from haloband.planner.errors import RefusedError
from haloband.planner.image import Array, Image
from haloband.workers.cpu.buffers import aligned

ALIGNED_FROM = 1 << 18
"""Results of this many bytes start on a cache line, which their stores repay."""
MAPPED_FROM = 24 << 20
"""The C library recycles smaller blocks itself."""
LINGER = 1.0
"""Seconds."""

_idle: deque[mmap.mmap] = deque(maxlen=1)
_sweeper = _thread.allocate_lock()


def blank(image: Image) -> Array:
    """An uninitialised array for `image`."""
    size = image.nbytes
    try:
        if size < ALIGNED_FROM:
            return np.empty(image.shape, image.dtype)
        raw = aligned(size) if size < MAPPED_FROM else _mapped(size)
    except (MemoryError, OSError, OverflowError):
        raise RefusedError(
            f"a result of shape {image.shape} does not fit in memory: write it to a file with run"
        ) from None
    return raw.view(image.dtype).reshape(image.shape)


def require_apart(out: Array, pixels: Array) -> None:
    """Looks at no sample."""
    if np.may_share_memory(out, pixels):
        try:
            overlaps = np.shares_memory(out, pixels, max_work=10_000)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            overlaps = True
        if overlaps:
            raise RefusedError("out overlaps the input, which is never changed: give another array")


def _mapped(size: int) -> Array:
    pages = None
    with contextlib.suppress(IndexError):
        pages = _idle.pop()
    if pages is None or not size <= len(pages) <= 1.25 * size:
        del pages
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        _advise(pages, "MADV_HUGEPAGE")
    # Every view of the result refers to this array, so it is the last to go.
    raw = np.frombuffer(pages, np.uint8, size)
    weakref.finalize(raw, _dropped, pages).atexit = False
    return raw


def _dropped(pages: mmap.mmap) -> None:
    _advise(pages, "MADV_FREE")
    _idle.append(pages)
    # Unlike a `Thread`, this takes no lock, so it is safe wherever the collector runs.
    if _sweeper.acquire(blocking=False):
        _thread.start_new_thread(_expire, ())


def _expire() -> None:
    time.sleep(LINGER)
    _sweeper.release()
    _idle.clear()


def _forget() -> None:
    """A forked child has no thread to expire its copy."""
    global _sweeper
    _sweeper = _thread.allocate_lock()
    _idle.clear()


os.register_at_fork(after_in_child=_forget)


def _advise(pages: mmap.mmap, advice: str) -> None:
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(getattr(mmap, advice))
