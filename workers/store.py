"""The results of earlier stages that a worker holds: in memory while they fit, and then on disk."""

import errno
import os
import tempfile
import threading
from collections.abc import Callable, Collection
from typing import IO

import numpy as np

from haloband.planner.errors import JobError
from haloband.planner.image import Array, Box
from haloband.planner.ranges import Span
from haloband.workers.boxes import meeting


class Shelf:
    """The strips of one stage."""

    def __init__(self, blank: Callable[[Box], Array]) -> None:
        self.blank = blank
        self.strips: dict[Box, Array | int] = {}
        """Pixels, or where they start in the file."""
        self.file: IO[bytes] | None = None
        self.end = self.held = 0
        self._index: tuple[list[Box], Array] = [], np.empty((0, 3, 2), np.int64)

    def meeting(self, box: Box) -> list[Box]:
        if len(self._index[0]) != len(self.strips):
            boxes = list(self.strips)
            self._index = boxes, np.array(boxes)
        boxes, edges = self._index
        return [boxes[number] for number in meeting(edges, box)]

    def read(self, strip: Box, part: Box) -> Array:
        pixels, origin = self.strips[strip], strip
        if isinstance(pixels, int):
            assert self.file
            start, origin = pixels, part._replace(columns=strip.columns)
            pixels = self.blank(origin)
            row = pixels[0, :, 0].nbytes
            for frame, rows in enumerate(pixels, part.frames.start - strip.frames.start):
                lines = frame * strip.rows.size + part.rows.start - strip.rows.start
                _transfer(os.preadv, self.file, rows, start + lines * row)
        return pixels[_within(part, origin)]


class Store:
    """Safe for several threads. A spill file has no name, so it goes with its process."""

    def __init__(self, allowance: float, folder: str | None) -> None:
        self._allowance, self._folder = allowance, folder
        self._lock = threading.Lock()
        self._shelves: dict[int, Shelf] = {}

    def put(self, stage: int, blank: Callable[[Box], Array], box: Box, pixels: Array) -> None:
        """Keeps `pixels`, which came from `blank`."""
        try:
            with self._lock:
                shelf = self._shelves.setdefault(stage, Shelf(blank))
                if (
                    sum(each.held for each in self._shelves.values()) + pixels.nbytes
                    <= self._allowance
                ):
                    shelf.strips[box], shelf.held = pixels, shelf.held + pixels.nbytes
                    return
                shelf.file = shelf.file or tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
                start, shelf.end = shelf.end, shelf.end + pixels.nbytes
            _transfer(os.pwritev, shelf.file, pixels, start)
        except OSError as error:
            folder = self._folder or tempfile.gettempdir()
            raise JobError(
                f"cannot spill to {folder}: {error.strerror}; set scratch or raise memory"
            ) from None
        with self._lock:
            shelf.strips[box] = start

    def cuts(self, stage: int, box: Box) -> list[Span]:
        """The rows of `box`, parted where strips part."""
        with self._lock:
            strips = self._shelves[stage].meeting(box) if stage in self._shelves else []
        edges = sorted(
            {*box.rows, *(edge for strip in strips for edge in strip.rows.overlap(box.rows))}
        )
        return list(map(Span, edges, edges[1:]))

    def get(self, stage: int, box: Box) -> Array | None:
        """None unless all of `box` is here."""
        with self._lock:
            shelf = self._shelves.get(stage)
            strips = shelf.meeting(box) if shelf else []
        parts = {strip: Box(*map(Span.overlap, strip, box)) for strip in strips}
        if not shelf or sum(map(_volume, parts.values())) < _volume(box):
            return None
        if len(parts) == 1:
            return shelf.read(*parts.popitem())
        whole = shelf.blank(box)
        for strip, part in parts.items():
            whole[_within(part, box)] = shelf.read(strip, part)
        return whole

    def keep_only(self, stages: Collection[int]) -> None:
        with self._lock:
            for stage in self._shelves.keys() - stages:
                if file := self._shelves.pop(stage).file:
                    file.close()


def _transfer(
    move: Callable[[int, list[memoryview], int], int], file: IO[bytes], pixels: Array, start: int
) -> None:
    rest = pixels.ravel("K").data.cast("B")
    while rest:
        moved = move(file.fileno(), [rest], start)
        if not moved:
            raise OSError(errno.EIO, "the spill file is short")
        rest, start = rest[moved:], start + moved


def _within(part: Box, whole: Box) -> tuple[slice, ...]:
    frames, rows, columns = (
        span.slice(outer.start) for span, outer in zip(part, whole, strict=True)
    )
    return frames, slice(None), rows, columns


def _volume(box: Box) -> int:
    return box.frames.size * box.rows.size * box.columns.size
