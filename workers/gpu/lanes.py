"""The ways over the bus. Each thread borrows one for a strip, so that copies overlap computing."""

import contextlib
import mmap
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from haloband.planner.image import Array
from haloband.planner.ranges import ceil_to
from haloband.workers.gpu.card import INTERPRETED, Card, Stream
from haloband.workers.gpu.held import Held
from haloband.workers.gpu.leaves.view import BYTE

PAGE = 2 << 20
KEPT_BYTES = 32 << 20
"""An idle lane keeps buffers of up to this size for good, and larger ones for a moment."""
LINGER = 2.0
"""Seconds."""


class Lane:
    """A stream, pinned memory and memory on the card."""

    def __init__(self, card: Card) -> None:
        self._card, self.stream = card, Stream(card.device)
        self.used = 0.0
        self.release()

    def release(self) -> None:
        self.host: Array = np.empty(0, BYTE)
        self.pinned = self.there = torch.empty(0)

    def reserve(self, here: int, there: int) -> None:
        """So many bytes on the host and on the card."""
        if len(self.host) < here:
            self.host, self.pinned = np.empty(0, BYTE), torch.empty(0)
            self.host = _pinned(ceil_to(here, PAGE))
            self.pinned = torch.from_numpy(self.host)
        if len(self.there) < there:
            self.there = torch.empty(0)
            self.there = self._card.empty((ceil_to(there, PAGE),), BYTE)

    def send(self, pieces: Sequence[Array], held: Held, start: int) -> None:
        """Queues a window's copy to `start` on the card."""
        whole = held.within(self.host, start)
        source = _own_pinned(pieces[0], whole) if len(pieces) == 1 else None
        if source is None:
            source, top, (frames, channels, rows, columns) = (
                self.pinned[start : start + held.size],
                0,
                held.shape,
            )
            for piece in pieces:
                part = piece[:frames, :channels, : max(rows - top, 0), :columns]
                whole[:, :, top : top + piece.shape[2]] = part
                top += piece.shape[2]
        self.there[start : start + len(source)].copy_(source, non_blocking=True)

    def fetch(self, out: Array, held: Held, start: int) -> None:
        """Fills `out` from `start` on the card, once all that is queued has run."""
        whole = held.within(self.host, 0)
        own = _own_pinned(out, whole)
        target = self.pinned[: held.size] if own is None else own
        target.copy_(self.there[start : start + len(target)])
        if own is None:
            out[...] = whole


def _own_pinned(array: Array, like: Array) -> torch.Tensor | None:
    """The bytes of `array`, if its owner has pinned them and they lie in one run, as in `like`."""
    if (
        array.nbytes < PAGE
        or not array.flags.writeable
        or (array.shape, array.dtype) != (like.shape, like.dtype)
    ):
        return None
    order = np.argsort(like.strides)[::-1]
    ours, theirs = like.transpose(order), array.transpose(order)
    if not (ours.flags.c_contiguous and theirs.flags.c_contiguous):
        return None
    run = torch.from_numpy(theirs.reshape(-1).view(BYTE))
    return run if run.is_pinned() else None


def _pinned(size: int) -> Array:
    """PyTorch's own pinned memory is rounded up to a power of two, and is never given back."""
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    # After a fork, a write would move this process to pages that the card does not know.
    pages.madvise(mmap.MADV_DONTFORK)
    array = np.frombuffer(pages, BYTE)
    if not INTERPRETED:
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(array.ctypes.data, size, 0))
        weakref.finalize(array, _unpin, array.ctypes.data, pages).atexit = False
    return array


def _unpin(address: int, pages: mmap.mmap) -> None:
    """`pages` stay mapped until this is done."""
    torch.cuda.cudart().cudaHostUnregister(address)


_idle: dict[Card, list[Lane]] = defaultdict(list)
_lock = threading.Lock()


@contextlib.contextmanager
def borrowed(card: Card) -> Iterator[Lane]:
    """A lane that fails is not used again: copies may still be under way in it."""
    with _lock:
        lane = _idle[card].pop() if _idle[card] else Lane(card)
    yield lane
    lane.used = time.monotonic()
    with _lock:
        _idle[card].append(lane)


def trim(card: Card) -> None:
    """Called when a job ends. Pinning is slow, so the next job may find the buffers still there."""

    def large() -> list[Lane]:
        return [lane for lane in _idle[card] if len(lane.host) > KEPT_BYTES]

    def expire() -> None:
        with _lock:
            for lane in large():
                if time.monotonic() - lane.used >= LINGER:
                    lane.release()

    if large():
        timer = threading.Timer(LINGER, expire)
        timer.daemon = True
        timer.start()
