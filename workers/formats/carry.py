"""Decoding each chunk once, though the windows of neighbouring strips overlap."""

import threading
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from haloband.planner.image import Array, Box, Image
from haloband.planner.ranges import Span, ceil_to

WASTE = 1 / 8
"""The share of a kept piece that may be rows already passed."""


class Piece(NamedTuple):
    box: Box
    pixels: Array

    def covers(self, box: Box, row: int) -> bool:
        """Whether it holds all of `box` at `row`."""
        mine = self.box
        wide = mine.columns.overlap(box.columns) == box.columns
        return wide and mine.frames == box.frames and mine.rows.start <= row < mine.rows.stop

    def part(self, rows: Span, columns: Span) -> "Piece":
        frames, my_rows, my_columns = self.box
        rows = rows.overlap(my_rows)
        pixels = self.pixels[..., rows.slice(my_rows.start), columns.slice(my_columns.start)]
        return Piece(Box(frames, rows, columns), pixels)


class Carry:
    """Reads down to the end of a chunk, and keeps what the strip below or beside will need.

    Each thread keeps the pieces of its last read, and may use those of the others.
    """

    def __init__(self, fetch: Callable[[Box], Array], image: Image, chunk: tuple[int, int]) -> None:
        self._fetch, self._image, self._chunk = fetch, image, chunk
        self._kept: dict[int, list[Piece]] = {}
        self._locks = weakref.WeakValueDictionary[Span, threading.Lock]()
        self._guard = threading.Lock()

    def read(self, box: Box) -> Array:
        height, width = self._image.height, self._image.width
        whole = self._chunk[0] >= height and self._chunk[1] >= width
        # A frame that is one chunk is decoded by the first thread to ask, while the others wait.
        with self._lock(box.frames) if whole else nullcontext():
            pieces = self._reuse(box)
            reached = pieces[-1].box.rows.stop if pieces else 0 if whole else box.rows.start
            if reached < box.rows.stop:
                pieces[:] = [_trimmed(piece, box.rows.start) for piece in pieces]
                rows = Span(reached, min(ceil_to(box.rows.stop, self._chunk[0]), height))
                columns = Span(0, width) if self._chunk[1] >= width else box.columns
                fresh = Box(box.frames, rows, columns)
                pieces.append(Piece(fresh, self._fetch(fresh)))
        parts = [piece.part(box.rows, box.columns).pixels for piece in pieces]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=2)

    def _lock(self, frames: Span) -> threading.Lock:
        with self._guard:
            return self._locks.setdefault(frames, threading.Lock())

    def _reuse(self, box: Box) -> list[Piece]:
        """The kept pieces that run down from the top of `box`. The thread's others are dropped."""
        kept = [piece for pieces in list(self._kept.values()) for piece in pieces]
        found: list[Piece] = []
        row = box.rows.start
        while row < box.rows.stop and (
            piece := next((p for p in kept if p.covers(box, row)), None)
        ):
            found.append(
                piece.part(Span(row, piece.box.rows.stop), piece.box.columns) if found else piece
            )
            row = piece.box.rows.stop
        self._kept[threading.get_ident()] = found
        return found

    def clear(self) -> None:
        self._kept.clear()


def _trimmed(piece: Piece, start: int) -> Piece:
    """`piece` without the rows above `start`, if they take enough memory to be worth a copy."""
    rows = piece.box.rows
    if start - rows.start <= WASTE * rows.size:
        return piece
    box, pixels = piece.part(Span(start, rows.stop), piece.box.columns)
    return Piece(box, pixels.copy(order="K"))
