"""The ways over the bus. Each thread borrows one for a strip, so that copies overlap computing."""

import contextlib
import mmap
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from haloband.planner.gpu.memory import RING_BYTES
from haloband.planner.image import Array
from haloband.workers.gpu import runtime
from haloband.workers.gpu.card import Card, Stream
from haloband.workers.gpu.held import Held
from haloband.workers.gpu.leaves.view import BYTE
from haloband.workers.relay import SLOTS, Relay


class Lane:
    """A stream, a pinned ring and a block on the card. Copies go to the current stream."""

    def __init__(self, card: Card) -> None:
        self._card, self.stream = card, Stream(card.device)
        self._pages = mmap.mmap(-1, RING_BYTES, mmap.MAP_PRIVATE)
        # After a fork, a write would move this process to pages that the card does not know.
        self._pages.madvise(mmap.MADV_DONTFORK)
        ring = np.frombuffer(self._pages, BYTE).ctypes.data
        with card.current():
            runtime.pin(ring, RING_BYTES)
            self.event = runtime.Event(sleeps=True)
            events = [runtime.Event(sleeps=False).handle for _ in range(SLOTS)]
        self._relay = Relay(runtime.relay_calls(), ring, events)
        self.release()

    def release(self) -> None:
        self._block, self._size = None, 0
        self.there = 0
        """The address of its block."""

    def reserve(self, size: int) -> None:
        if self._size < size:
            self.release()
            block = self._card.empty((size,), BYTE)
            self._block, self._size, self.there = block, size, block.data_ptr()

    def send(self, pieces: Sequence[Array], held: Held, start: int) -> None:
        """Queues a window's copy to `start` in the block."""
        frames, channels, rows, columns = held.shape
        pieces = [piece[:frames, :channels, :rows, :columns] for piece in pieces]
        if len(pieces) > 1 and (held.pitches[2] < max(held.pitches) or rows == 1):
            pieces = [np.concatenate(pieces, 2)[:, :, :rows]]
        for piece in pieces:
            lines = piece.transpose(held.order)
            if not _in_runs(lines, held):
                lines = np.ascontiguousarray(lines, held.dtype)
            self._move(lines, held, start, up=True)
            start += piece.shape[2] * held.pitches[2] * held.dtype.itemsize

    def fetch(self, out: Array, held: Held, start: int) -> None:
        """Fills `out` from `start` in the block, once all that is queued has run."""
        lines = out.transpose(held.order)
        filled = lines if _in_runs(lines, held) else np.empty(lines.shape, held.dtype)
        self._move(filled, held, start, up=False)
        if filled is not lines:
            lines[...] = filled

    def _move(self, lines: Array, held: Held, start: int, *, up: bool) -> None:
        stream, there, size = self._card.stream(), self.there + start, lines.nbytes
        whole = size >= RING_BYTES and lines.flags.c_contiguous and held.pitch == held.line
        if whole and runtime.is_pinned(here := lines.ctypes.data, size):
            runtime.copy(*((there, here) if up else (here, there)), size, stream)
            if not up:
                self.event.wait(stream)
        else:
            self._relay.move(lines, held.order.index(3), held.pitch, there, stream, up=up)
            runtime.check()


def _in_runs(lines: Array, held: Held) -> bool:
    """Whether each line of the card's copy is one run of bytes here."""
    return lines.dtype == held.dtype and lines[(0,) * held.order.index(3)].flags.c_contiguous


_idle: dict[Card, list[Lane]] = defaultdict(list)
_lock = threading.Lock()


@contextlib.contextmanager
def borrowed(card: Card) -> Iterator[Lane]:
    """Lanes last as long as the process. There are as many as have been needed at once."""
    with _lock:
        lane = _idle[card].pop() if _idle[card] else Lane(card)
    try:
        yield lane
    except BaseException:
        # Copies may still be under way, to memory that is about to be freed.
        card.drain()
        raise
    finally:
        with _lock:
            _idle[card].append(lane)


def release(card: Card) -> None:
    """Gives idle lanes' blocks back to PyTorch."""
    with _lock:
        for lane in _idle[card]:
            lane.release()
