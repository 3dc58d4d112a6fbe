"""Writing TIFF: workers compress tiles and append them to one file, and the header comes last."""

import fcntl
import itertools
import math
import os
import struct
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import numpy as np
from isal import isal_zlib
from tifffile import COMPRESSION, TIFF, TiffFile

from haloband.planner.image import Array, Box, Storage
from haloband.workers.formats.places import LocalBlob, sync
from haloband.workers.formats.raw import OpenFile, as_bytes, start_flush, write_at
from haloband.workers.formats.stored import Index, Stored, cells, locate_box
from haloband.workers.formats.target import BUFFER_COPIES, FileTarget, Request, Sink
from haloband.workers.formats.tiff.layout import Layout, choose_layout
from haloband.workers.formats.tiff.log import watching_for_damage
from haloband.workers.formats.tiff.plain import open_pages
from haloband.workers.formats.tiff.predictors import predicted
from haloband.workers.formats.tiff.tables import filled

CLASSIC_LIMIT = 1 << 32
BATCH_BYTES = 1 << 20
"""Compressed tiles are appended once they add up to this."""
GROUP_BYTES = 256 << 10
"""Tiles are cut and predicted this many bytes at a time, which stay in the cache."""
SURELY_CLASSIC = 16
"""Retries and codecs never grow a file to this many times its pixels."""
HEADER_COPIES = 200
"""Bytes for each segment while the header is made."""
ENCODE_RATE = 2e8
FASTEST = 1
_APPENDING = threading.Lock()
"""A lock on a file keeps out other processes only."""


def _compressor(layout: Layout) -> Callable[[Array], Any]:
    if layout.compression == COMPRESSION.NONE:
        return as_bytes
    if layout.compression == COMPRESSION.ADOBE_DEFLATE and not layout.level:
        return partial(isal_zlib.compress, level=FASTEST)
    compress = TIFF.COMPRESSORS[layout.compression]
    if layout.compression == COMPRESSION.PACKBITS:
        return partial(compress, axis=-1)
    if layout.compression == COMPRESSION.LZW:
        return compress
    return partial(compress, level=layout.level or FASTEST)


def _cut(planes: Array, rows: int, columns: int) -> Array:
    """(planes, rows, columns, samples) as a run of tiles, with zeros past the edges."""
    count, height, width, samples = planes.shape
    down, across = -(-height // rows), -(-width // columns)
    if height % rows or width % columns:
        padded = np.zeros((count, down * rows, across * columns, samples), planes.dtype)
        padded[:, :height, :width] = planes
        planes = padded
    grid = planes.reshape(count, down, rows, across, columns * samples).swapaxes(2, 3)
    return np.ascontiguousarray(grid).reshape(-1, rows, columns, samples)


class TiffSink(OpenFile):
    def __init__(self, target: "TiffTarget") -> None:
        super().__init__(target.staging.path())
        self._layout, self._compress = target.layout, _compressor(target.layout)

    def put(self, index: Index, pixels: Array) -> Array:
        """Returns the offset and size of each segment, in C order."""
        planes = pixels if self._layout.interleaved else pixels[..., None]
        extents: list[tuple[int, int]] = []
        batch: list[Any] = []
        held = 0
        for tile in self._tiles(planes.reshape(-1, *planes.shape[-3:])):
            batch.append(self._compress(tile))
            held += len(batch[-1])
            if held >= BATCH_BYTES:
                extents += self._append(batch)
                batch, held = [], 0
        return np.array(extents + self._append(batch), np.int64)

    def _tiles(self, planes: Array) -> Iterator[Array]:
        """Each as rows of bytes, ready to compress. Small ones are made many at a time."""
        layout, (count, height, width, samples) = self._layout, planes.shape
        rows, columns = layout.chunk
        down, across = -(-height // rows), -(-width // columns)
        many = max(GROUP_BYTES // (rows * columns * samples * planes.itemsize), 1)
        group = many // (down * across) or 1, (many // across or 1) * rows, many * columns
        for _, _, part in cells((slice(0, count), slice(0, height), slice(0, width)), group):
            tiles = _cut(planes[part], rows, columns)
            lines = predicted(tiles, layout.predictor).reshape(len(tiles), rows, -1)
            lines = np.packbits(lines, axis=-1) if lines.dtype == bool else lines.view(np.uint8)
            if layout.kind == "imagej":
                # Unlike a tile, a page's last strip is no taller than what it holds.
                tops = itertools.cycle(range(part[1].start, part[1].stop, rows))
                yield from (strip[: height - top] for strip, top in zip(lines, tops, strict=False))
            else:
                yield from lines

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
        self._may_be_big = SURELY_CLASSIC * segments * self._tile_bytes >= CLASSIC_LIMIT
        working = 5 * max(self._tile_bytes, GROUP_BYTES) + 3 * BATCH_BYTES
        resident = working + HEADER_COPIES * segments
        self.storage = Storage(self.layout.chunk, BUFFER_COPIES, resident, ENCODE_RATE)
        self._extents: list[Array] = []
        """By level: the offset and size of each segment. Only the driver has them."""
        self._headers: dict[bool, bytes] = {}

    @property
    def _tile_bytes(self) -> int:
        image = self.request.image
        samples = image.channels if self.layout.interleaved else 1
        return math.prod(self.layout.chunk) * samples * image.dtype.itemsize

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_extents": [], "_headers": {}}

    def can_resume(self, receipts: Iterable[Any]) -> bool:
        """The header must end before the first tile, though it may have gained tags."""
        first = min((np.reshape(each, (-1, 2))[:, 0].min() for each in receipts), default=None)
        return bool((first or self.staging.path().stat().st_size) >= self._room())

    def _room(self) -> int:
        """Which kind of header a large image needs is not known until the end."""
        return len(self._header(big=self._may_be_big))

    def _header(self, *, big: bool) -> bytes:
        if big not in self._headers:
            self._headers[big] = self.layout.header(big=big)
        return self._headers[big]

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
        big = path.stat().st_size >= CLASSIC_LIMIT
        if big and not self._may_be_big:
            raise ValueError("its parts were written too many times over: start the job again")
        with path.open("r+b") as file:
            file.write(filled(self._header(big=big), self.layout, self._extents))

    def reopen(self, stack: ExitStack) -> Stored:
        blob = stack.enter_context(closing(LocalBlob(self.staging.path())))
        with watching_for_damage():
            pages = self.layout.pages(stack.enter_context(TiffFile(blob.stream)), self.level)
        return open_pages(blob, pages, self.shape(self.level), None)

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
        start = len(self._header(big=False))
        if big := start + total >= CLASSIC_LIMIT:
            start = len(self._header(big=True))
        extents = []
        for each in reversed(sizes):
            ends = start + np.cumsum(each + 2 * margin)
            extents.append(np.column_stack([ends - margin - each, each]))
            start = int(ends[-1])
        ordered = self.staging.path("ordered")
        with closing(LocalBlob(self.staging.path())) as parts, ordered.open("wb") as file:
            file.write(filled(self._header(big=big), layout, extents[::-1]))
            for table in reversed(self._extents):
                for data in parts.read([(at, size) for at, size in table.reshape(-1, 2).tolist()]):
                    if margin:
                        data = struct.pack("<I", len(data)) + data + data[-margin:].rjust(margin)
                    file.write(data)
        ordered.replace(self.staging.path())
