"""Decoding each chunk once, though the windows of neighbouring strips overlap."""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from haloband.planner.image import Array, Box, Image
from haloband.planner.options import MAX_WORKERS
from haloband.planner.ranges import Span, ceil_to
from haloband.workers.formats import buffers

WASTE = 1 / 8
"""The share of a kept piece that may be rows already passed."""


class Piece(NamedTuple):
    box: Box
    pixels: Array

    def part(self, rows: Span, columns: Span) -> "Piece":
        frames, my_rows, my_columns = self.box
        rows = rows.overlap(my_rows)
        pixels = self.pixels[..., rows.slice(my_rows.start), columns.slice(my_columns.start)]
        return Piece(Box(frames, rows, columns), pixels)

    def below(self, row: int) -> "Piece":
        return self.part(Span(row, self.box.rows.stop), self.box.columns)


class Carry:
    """Reads down to the end of a chunk, and keeps what the strip below or beside will need.

    Each thread keeps the pieces of its last read, and may use those of the others. With `ahead`,
    the rows below are fetched while a strip is computed, which hides a network's delay.
    """

    def __init__(
        self, fetch: Callable[[Box], Array], image: Image, chunk: tuple[int, int], *, ahead: bool
    ) -> None:
        self._fetch, self._image, self._chunk = fetch, image, chunk
        self._whole = chunk[0] >= image.height and chunk[1] >= image.width
        self._kept: dict[int, list[Piece]] = {}
        self._coming: dict[int, tuple[Box, Future[Array]]] = {}
        self._pool = ThreadPoolExecutor(MAX_WORKERS, "haloband-ahead") if ahead else None
        self._locks = weakref.WeakValueDictionary[Span, threading.Lock]()
        self._guard = threading.Lock()

    def read(self, box: Box) -> Array:
        # A frame that is one chunk is decoded by the first thread to ask, while the others wait.
        with self._lock(box.frames) if self._whole else nullcontext():
            pieces = self._reuse(box)
            if not pieces or pieces[-1].box.rows.stop < box.rows.stop:
                pieces[:] = [_trimmed(piece, box.rows.start) for piece in pieces]
                self._extend(pieces, box)
        parts = [piece.part(box.rows, box.columns).pixels for piece in pieces]
        return parts[0] if len(parts) == 1 else _joined(parts)

    def _lock(self, frames: Span) -> threading.Lock:
        with self._guard:
            return self._locks.setdefault(frames, threading.Lock())

    def _reuse(self, box: Box) -> list[Piece]:
        """The kept pieces that run down from the top of `box`. The thread's others are dropped."""
        kept = [piece for pieces in list(self._kept.values()) for piece in pieces]
        found: list[Piece] = []
        row = box.rows.start
        while row < box.rows.stop:
            piece = next((piece for piece in kept if _covers(piece.box, box, row)), None)
            if piece is None:
                break
            found.append(piece.below(row) if found else piece)
            row = piece.box.rows.stop
        self._kept[threading.get_ident()] = found
        return found

    def _extend(self, pieces: list[Piece], box: Box) -> None:
        """Adds pieces down to the end of `box`."""
        row = pieces[-1].box.rows.stop if pieces else 0 if self._whole else box.rows.start
        coming = self._coming.pop(threading.get_ident(), None)
        if coming and _covers(coming[0], box, row):
            pieces.append(Piece(coming[0], coming[1].result()).below(row))
            row = coming[0].rows.stop
        if row < box.rows.stop:
            fresh = self._chunks(box, Span(row, box.rows.stop))
            pieces.append(Piece(fresh, self._fetch(fresh)))
            row = fresh.rows.stop
        if self._pool and row < self._image.height:
            # Rounded down, since a window is a little taller than the step to the next.
            count = max(box.rows.size - box.rows.size % self._chunk[0], 1)
            below = self._chunks(box, Span(row, row + count))
            self._coming[threading.get_ident()] = below, self._pool.submit(self._fetch, below)

    def _chunks(self, box: Box, rows: Span) -> Box:
        """`rows` of `box`, down to the end of a chunk and across one as wide as the image."""
        width = self._image.width
        stop = min(ceil_to(rows.stop, self._chunk[0]), self._image.height)
        columns = Span(0, width) if self._chunk[1] >= width else box.columns
        return Box(box.frames, Span(rows.start, stop), columns)

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        self._kept.clear()
        self._coming.clear()


def _covers(held: Box, box: Box, row: int) -> bool:
    """Whether `held` has all of `box` at `row`."""
    wide = held.columns.overlap(box.columns) == box.columns
    return wide and held.frames == box.frames and held.rows.start <= row < held.rows.stop


def _joined(parts: list[Array]) -> Array:
    """The rows of `parts` in one new array, laid out as they are."""
    first = parts[0]
    shape = (*first.shape[:2], sum(part.shape[2] for part in parts), first.shape[3])
    order = sorted(range(4), key=lambda axis: -abs(first.strides[axis]))
    out = buffers.empty(tuple(shape[axis] for axis in order), first.dtype)
    joined: Array = np.concatenate(parts, axis=2, out=out.transpose(np.argsort(order)))
    return joined


def _trimmed(piece: Piece, start: int) -> Piece:
    """`piece` without the rows above `start`, if they take enough memory to be worth a copy."""
    rows = piece.box.rows
    if start - rows.start <= WASTE * rows.size:
        return piece
    box, pixels = piece.below(start)
    return Piece(box, _joined([pixels]))
