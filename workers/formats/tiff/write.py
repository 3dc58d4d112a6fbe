"""Writing TIFF: workers compress tiles and append them to one file, and the header comes last."""

import fcntl
import itertools
import math
import os
import struct
import threading
from collections.abc import Iterable
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
from tifffile import COMPRESSION, TIFF, TiffFile

from haloband.planner.image import Array, Box, Storage
from haloband.workers.formats.places import LocalBlob, sync
from haloband.workers.formats.raw import OpenFile, as_bytes, start_flush, write_at
from haloband.workers.formats.stored import Index, Stored, locate_box
from haloband.workers.formats.target import BUFFER_COPIES, FileTarget, Request, Sink
from haloband.workers.formats.tiff.layout import Layout, choose_layout
from haloband.workers.formats.tiff.log import watching_for_damage
from haloband.workers.formats.tiff.segments import Segments

CLASSIC_LIMIT = 1 << 32
BATCH_BYTES = 1 << 20
"""Compressed tiles are appended once they add up to this."""
HEADER_COPIES = 200
"""Bytes for each segment while the header is made."""
ENCODE_RATE = 2e8
FASTEST = 1
_APPENDING = threading.Lock()
"""A lock on a file keeps out other processes only."""


class TiffSink(OpenFile):
    def __init__(self, target: "TiffTarget") -> None:
        super().__init__(target.staging.path())
        self._layout = target.layout

    def put(self, index: Index, pixels: Array) -> Array:
        """Returns the offset and size of each segment, in C order."""
        layout = self._layout
        rows, columns = layout.chunk
        planes = pixels if layout.interleaved else pixels[..., None]
        height, width = planes.shape[-3:-1]
        extents: list[tuple[int, int]] = []
        batch: list[Any] = []
        corners = np.ndindex(planes.shape[:-3]), range(0, height, rows), range(0, width, columns)
        held = 0
        for plane, y, x in itertools.product(*corners):
            batch.append(self._encode(planes[plane][y : y + rows, x : x + columns]))
            held += len(batch[-1])
            if held >= BATCH_BYTES:
                extents += self._append(batch)
                batch, held = [], 0
        return np.array(extents + self._append(batch), np.int64)

    def _encode(self, tile: Array) -> Any:
        layout = self._layout
        rows, columns = layout.chunk
        if layout.kind != "imagej" and tile.shape[:2] != layout.chunk:
            tile = np.pad(tile, [(0, rows - tile.shape[0]), (0, columns - tile.shape[1]), (0, 0)])
        if tile.dtype == bool:
            tile = np.packbits(tile.reshape(len(tile), -1), axis=1)
        tile = np.ascontiguousarray(tile)
        if layout.predictor > 1:
            tile = TIFF.PREDICTORS[layout.predictor](tile, axis=-2)
        if layout.compression == COMPRESSION.NONE:
            return as_bytes(tile)
        compress = TIFF.COMPRESSORS[layout.compression]
        if layout.compression == COMPRESSION.PACKBITS:
            return compress(tile.reshape(len(tile), -1).view(np.uint8), axis=-1)
        if layout.compression == COMPRESSION.LZW:
            return compress(as_bytes(tile))
        return compress(as_bytes(tile), level=layout.level or FASTEST)

    def _append(self, segments: list[Any]) -> list[tuple[int, int]]:
        data, sizes = b"".join(segments), [len(segment) for segment in segments]
        with _APPENDING:
            fcntl.lockf(self.descriptor, fcntl.LOCK_EX)
            try:
                start = os.fstat(self.descriptor).st_size
                write_at(self.descriptor, data, start)
            finally:
                fcntl.lockf(self.descriptor, fcntl.LOCK_UN)
        start_flush(self.descriptor, start, len(data))
        return list(zip(itertools.accumulate(sizes, initial=start), sizes, strict=False))

    def close(self) -> None:
        # Closing any descriptor of a file drops all of this process's locks on it.
        with _APPENDING:
            super().close()


class TiffTarget(FileTarget):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.layout: Layout = choose_layout(request)
        self.axes, self.levels = self.layout.axes, list(self.layout.levels)
        self.compressed = self.layout.compression != COMPRESSION.NONE
        segments = sum(math.prod(self.layout.grid(level)) for level in range(len(self.levels)))
        resident = 4 * self._tile_bytes + 3 * BATCH_BYTES + HEADER_COPIES * segments
        self.storage = Storage(self.layout.chunk, BUFFER_COPIES, resident, ENCODE_RATE)
        self._extents: list[Array] = []
        """By level: the offset and size of each segment. Only the driver has them."""

    @property
    def _tile_bytes(self) -> int:
        image = self.request.image
        samples = image.channels if self.layout.interleaved else 1
        return math.prod(self.layout.chunk) * samples * image.dtype.itemsize

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_extents": []}

    def can_resume(self, receipts: Iterable[Any]) -> bool:
        """The header must end before the first tile, though it may have gained tags."""
        first = min((np.reshape(each, (-1, 2))[:, 0].min() for each in receipts), default=None)
        return bool((first or self.staging.path().stat().st_size) >= self._room())

    def _room(self) -> int:
        """For the larger kind of header: which is needed is not known until the end."""
        return len(self.layout.header(big=True).getvalue())

    def resume(self) -> None:
        grids = map(self.layout.grid, range(len(self.levels)))
        self._extents[:] = [np.zeros((*grid, 2), np.int64) for grid in grids]

    def begin(self) -> None:
        self.resume()
        self.staging.path().write_bytes(bytes(self._room()))

    def sink(self) -> Sink:
        return TiffSink(self)

    def accept(self, box: Box, receipt: Any) -> None:
        spans = locate_box(self.levels[self.level], box)
        for name, size in zip("YX", self.layout.chunk, strict=True):
            spans[name] = slice(spans[name].start // size, -(-spans[name].stop // size))
        cells = self._extents[self.level][tuple(spans[n] for n in self.axes.removesuffix("C"))]
        cells[...] = np.reshape(receipt, cells.shape)

    def settle(self) -> None:
        path = self.staging.path()
        header = self.layout.filled_header(self._extents, big=path.stat().st_size >= CLASSIC_LIMIT)
        with path.open("r+b") as file:
            file.write(header)

    def reopen(self, stack: ExitStack) -> Stored:
        blob = stack.enter_context(closing(LocalBlob(self.staging.path())))
        with watching_for_damage():
            pages = self.layout.pages(stack.enter_context(TiffFile(blob.stream)), self.level)
        return Segments(blob, pages, self.shape(self.level), None).stored()

    def finish(self) -> None:
        if not all(table[..., 1].all() for table in self._extents):
            raise ValueError("some tiles were never written")
        if self.layout.kind in ("cog", "imagej"):
            self._put_in_order()
        else:
            self.settle()
        sync([self.staging.path()])

    def _put_in_order(self) -> None:
        """COG and ImageJ want segments in reading order, and COG the smallest level first."""
        layout, margin = self.layout, 4 * self.layout.framed
        sizes = [table[..., 1].ravel() for table in self._extents]
        total = sum(int(each.sum()) + 2 * margin * len(each) for each in sizes)
        start = len(layout.header(big=False).getvalue())
        if big := start + total >= CLASSIC_LIMIT:
            start = len(layout.header(big=True).getvalue())
        extents = []
        for each in reversed(sizes):
            ends = start + np.cumsum(each + 2 * margin)
            extents.append(np.column_stack([ends - margin - each, each]))
            start = int(ends[-1])
        ordered = self.staging.path("ordered")
        with closing(LocalBlob(self.staging.path())) as parts, ordered.open("wb") as file:
            file.write(layout.filled_header(extents[::-1], big=big))
            for table in reversed(self._extents):
                for data in parts.read([(at, size) for at, size in table.reshape(-1, 2).tolist()]):
                    if margin:
                        data = struct.pack("<I", len(data)) + data + data[-margin:].rjust(margin)
                    file.write(data)
        ordered.replace(self.staging.path())
