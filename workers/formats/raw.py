"""Uncompressed arrays in C order, read and written in place.

Memory maps would count towards the process's size, and a full disk would end it with a signal.
"""

import math
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

from haloband.planner.image import Array, Storage
from haloband.workers.cores import usable_cores
from haloband.workers.formats import buffers
from haloband.workers.formats.places import Blob, LocalBlob, sync
from haloband.workers.formats.stored import Index, Stored, cells, shape_of
from haloband.workers.formats.target import BUFFER_COPIES, FileTarget, Request, Sink

T = TypeVar("T")

BLOCK_BYTES = 512 << 10
"""A draft is encoded in blocks of about this size."""
SHORT_RUN = 1024
"""Last axes of up to this many bytes are read whole, which is faster than picking from them."""
WRITE_RATE = 1.5e9


def runs(shape: tuple[int, ...], itemsize: int, start: int, index: Index) -> list[int]:
    """The offsets of the equally long runs of bytes that make up `index`."""
    sizes = shape_of(index)
    last = max((axis for axis, size in enumerate(sizes) if size < shape[axis]), default=0)
    pitches = [itemsize * math.prod(shape[axis + 1 :]) for axis in range(last + 1)]
    offsets = np.array([start + index[last].start * pitches[last]])
    for span, pitch in zip(index[:last], pitches, strict=False):
        offsets = (offsets[:, None] + np.arange(span.start, span.stop) * pitch).ravel()
    found: list[int] = offsets.tolist()
    return found


def as_bytes(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def open_raw(blob: Blob, start: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Stored:
    blob.require(start + math.prod(shape) * dtype.itemsize)
    short = [math.prod(shape[axis:]) * dtype.itemsize <= SHORT_RUN for axis in range(len(shape))]
    chunks = tuple(length if whole else 1 for length, whole in zip(shape, short, strict=True))

    def read(index: Index) -> Array:
        axes = list(zip(index, shape, short, strict=True))
        wide = tuple(slice(0, length) if whole else span for span, length, whole in axes)
        pixels = buffers.empty(shape_of(wide), dtype)
        blob.fill(as_bytes(pixels), runs(shape, dtype.itemsize, start, wide))
        return pixels[tuple(span if whole else slice(None) for span, _, whole in axes)]

    return Stored(shape, dtype, read, chunks, scratch=blob.overhead, rate=4e9)


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    view = memoryview(data)
    while view:
        count = os.pwrite(descriptor, view, offset)
        view, offset = view[count:], offset + count


def start_flush(descriptor: int, offset: int, size: int) -> None:
    """Has the disk work on these bytes while the next strip is computed."""
    if size and hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)


class OpenFile(Sink):
    """A staged file that several threads and processes write to."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDWR)

    def sync(self) -> None:
        os.fsync(self.descriptor)

    def close(self) -> None:
        os.close(self.descriptor)


class RawSink(OpenFile):
    def __init__(self, target: "RawTarget") -> None:
        super().__init__(target.staging.path())
        self._start, self._shape, self._encode = len(target.header), target.shape(), target.encode
        self._flushes = not target.is_draft

    def put(self, index: Index, pixels: Array) -> None:
        pixels = self._encode(pixels)
        offsets = runs(self._shape, pixels.itemsize, self._start, index)
        data, size = as_bytes(pixels), pixels.nbytes // len(offsets)
        for number, offset in enumerate(offsets):
            write_at(self.descriptor, data[number * size : (number + 1) * size], offset)
            if self._flushes and size >= 1 << 20:
                start_flush(self.descriptor, offset, size)


class RawTarget(FileTarget):
    """A header, then the samples."""

    header = b""
    block = 1
    """The file's size is a multiple of this."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.axes = request.image.axes
        self.storage = Storage(copies=BUFFER_COPIES, rate=WRITE_RATE)

    def encode(self, pixels: Array) -> Array:
        """Samples as the file holds them, as wide as they were. May change `pixels`."""
        return pixels

    def begin(self) -> None:
        size = len(self.header) + self.request.image.nbytes
        with self.staging.path().open("wb") as file:
            file.write(self.header)
            file.truncate(size + -size % self.block)

    def sink(self) -> Sink:
        return RawSink(self)

    def save(self, draft: Stored, file: IO[bytes]) -> None:
        """Writes the result from the parts of a draft, whose samples are as `encode` left them."""
        raise NotImplementedError

    def finish(self) -> None:
        if not self.is_draft:
            return
        path, encoded = self.staging.path(), self.staging.path("encoded")
        with closing(LocalBlob(path)) as blob, encoded.open("wb") as file:
            self.save(
                open_raw(blob, len(self.header), self.shape(), self.request.image.dtype), file
            )
        buffers.release()
        sync([encoded])
        encoded.replace(path)

    def encoded(self, encode: Callable[[Index], T], rows: int) -> Iterator[T]:
        """`encode` of each block of up to `rows` rows of one frame, in order, on threads."""
        shape, y = self.shape(), self.axes.index("Y")
        whole = tuple(slice(0, length) for length in shape)
        blocks = [part for _, _, part in cells(whole, (*[1] * y, rows, *shape[y + 1 :]))]
        threads = min(self.request.options.workers or len(blocks), len(blocks), usable_cores())
        if threads == 1:
            yield from map(encode, blocks)
            return
        with ThreadPoolExecutor(threads, "haloband-encode") as pool:
            coming: deque[Future[T]] = deque()
            for block in blocks:
                coming.append(pool.submit(encode, block))
                if len(coming) > 2 * threads:
                    yield coming.popleft().result()
            yield from (each.result() for each in coming)
