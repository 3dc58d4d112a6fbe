"""The ways over the bus. Each thread borrows one for a strip, so that copies overlap computing."""

import contextlib
import mmap
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from haloband.planner.gpu.memory import CONVEYOR_RING_BYTES, RING_BYTES
from haloband.planner.image import Array
from haloband.workers.cpu.abi import RING_SLOTS
from haloband.workers.gpu import runtime
from haloband.workers.gpu.card import Card, Stream
from haloband.workers.gpu.held import Held
from haloband.workers.gpu.leaves.view import BYTE
from haloband.workers.gpu.porters import Porter
from haloband.workers.gpu.relay import Lines, lane_record
from haloband.workers.gpu.script import Run, Script


class Lane:
    """A stream, a pinned ring and a block on the card. Copies go to the current stream."""

    def __init__(self, card: Card, *, conveys: bool) -> None:
        size = CONVEYOR_RING_BYTES if conveys else RING_BYTES
        self._card, self.stream = card, Stream(card.device)
        self._pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        # After a fork, a write would move this process to pages that the card does not know.
        self._pages.madvise(mmap.MADV_DONTFORK)
        ring = np.frombuffer(self._pages, BYTE).ctypes.data
        runtime.pin(ring, size)
        self.event = runtime.Event(sleeps=True)
        events = [runtime.Event(sleeps=False).handle for _ in range(RING_SLOTS)]
        self._record = lane_record(ring, size, events, both_ways=conveys)
        self.address: int = self._record.ctypes.data
        """As scripts know it."""
        self.release()

    @cached_property
    def porter(self) -> Porter:
        return Porter(lambda: runtime.enter(self._card.context))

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
        for lines in held.sent(pieces):
            self._move(lines, start, up=True)

    def fetch(self, out: Array, held: Held, start: int) -> None:
        """Fills `out` from `start` in the block, once all that is queued has run."""
        lines = held.fetched(out)
        self._move(lines, start, up=False)
        if lines.copied:
            out.transpose(held.order)[...] = lines.array

    def _move(self, lines: Lines, start: int, *, up: bool) -> None:
        ends = lines.array.ctypes.data, self.there + start + lines.start
        pinned = lines.array.nbytes >= RING_BYTES and runtime.is_pinned(lines.array)
        script = Script(Run(lines.moves(runtime.relay_calls(), *ends, up=up, pinned=pinned)))
        runtime.check(script.play((), self._card.stream(), self.address), "a copy")


_idle: dict[tuple[Card, bool], list[Lane]] = defaultdict(list)
_lock = threading.Lock()


@contextlib.contextmanager
def borrowed(card: Card, count: int = 1, *, conveys: bool = False) -> Iterator[list[Lane]]:
    """Lanes last as long as the process. There are as many as have been needed at once."""
    with card.current():
        with _lock:
            idle = _idle[card, conveys]
            idle += (Lane(card, conveys=conveys) for _ in range(count - len(idle)))
            lanes, idle[-count:] = idle[-count:], []
        try:
            yield lanes
        except BaseException:
            # Copies may still be under way, to memory that is about to be freed.
            card.drain()
            raise
        finally:
            with _lock:
                idle += lanes


def release(card: Card) -> None:
    """Gives idle lanes' blocks back to PyTorch."""
    with _lock:
        for lane in _idle[card, False]:
            lane.release()
