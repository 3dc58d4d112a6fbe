"""Reading any part of a run of pages, a tile or strip at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import imagecodecs
import numpy as np
from tifffile import COMPRESSION, TIFF, TiffFrame, TiffPage

from haloband.planner.image import Array
from haloband.workers.formats import buffers
from haloband.workers.formats.places import SMALL_READ, Blob
from haloband.workers.formats.stored import Index, Stored, cells, shape_of

Page = TiffPage | TiffFrame
JPEG_CODECS = (6, 7, 33007, 34892)
DECODE_RATE = 6e8
BEST_RATIO = {1: 1, 5: 4096, 8: 1032, 32773: 128, 32946: 1032}
"""By codec, the most bytes that one stored byte can stand for."""


def decodable_type(key: TiffPage) -> np.dtype[Any]:
    """Refuses layouts that the codecs fail on, or decode to other numbers."""
    if key.dtype is None:
        raise ValueError(f"its {key.bitspersample}-bit samples are not supported")
    if key.compression not in TIFF.DECOMPRESSORS:
        raise ValueError(f"its compression, {key.compression!r}, is not supported")
    if key.dtype.kind == "c" and key.predictor > 1:
        raise ValueError("complex samples under a predictor are not supported: save it with none")
    odd = key.compression == COMPRESSION.LERC if key.dtype.kind == "f" else key.bitspersample == 24
    if odd and key.parent.byteorder == ">":
        raise ValueError("its samples cannot be decoded as big-endian: save it as little-endian")
    return key.dtype


class Segments:
    """`pages` as one array of `shape`, whose last axes are those of a page."""

    def __init__(
        self, blob: Blob, pages: Sequence[Page], shape: tuple[int, ...], fill: float | None
    ) -> None:
        key = pages[0].keyframe
        assert key is not None
        self._dtype = decodable_type(key)
        self._blob, self._pages, self._key, self._fill = blob, pages, key, fill or 0
        self._shape = shape
        # A page is (planes, depth, rows, columns, samples).
        tile = (key.tiledepth, key.tilelength, key.tilewidth)
        size = tile if key.is_tiled else (1, key.rowsperstrip, key.imagewidth)
        self._segment: tuple[int, ...] = (1, *size, key.shaped[4])
        self._counts = [-(-a // b) for a, b in zip(key.shaped, self._segment, strict=True)]
        long = [axis for axis, length in enumerate(shape) if length > 1]
        inner = [axis for axis, length in enumerate(key.shaped) if length > 1]
        self._outer = long[: max(0, len(long) - len(inner))]
        self._inner = dict(zip(inner, long[len(self._outer) :], strict=False))
        """For each long axis of a page, the axis of the array."""
        fits = [shape[axis] for axis in self._inner.values()] == [key.shaped[a] for a in inner]
        if not fits or math.prod(shape[axis] for axis in self._outer) != len(pages):
            raise ValueError(f"its {len(pages)} pages do not make up its shape of {shape}")
        self._check()
        self._decode = key.decode

    def _check(self) -> None:
        key, count = self._key, math.prod(self._counts)
        for page in self._pages:
            if min(len(page.dataoffsets), len(page.databytecounts)) < count:
                raise ValueError(f"its shape of {key.shape} needs more data than it has")
            ends = (
                at + size for at, size in zip(page.dataoffsets, page.databytecounts, strict=False)
            )
            self._blob.require(max(ends))
        held = math.prod(map(min, self._segment, key.shaped)) * key.bitspersample // 8
        ratio = BEST_RATIO.get(key.compression, 1 << 20)
        if not key.is_subsampled and 0 < ratio * max(key.databytecounts) < held:
            raise ValueError(f"its shape of {key.shape} needs more data than it has")

    def stored(self) -> Stored:
        chunks = [1] * len(self._shape)
        for inner, axis in self._inner.items():
            chunks[axis] = self._segment[inner]
        decoded = math.prod(self._segment) * self._dtype.itemsize
        packed = max(max(page.databytecounts) for page in self._pages) + SMALL_READ[1]
        codec = getattr(self._key.compression, "name", "none").lower()
        return Stored(
            self._shape,
            self._dtype,
            self.read,
            tuple(chunks),
            scratch=2 * decoded + 2 * packed + self._blob.overhead,
            rate=DECODE_RATE,
            codec=codec.removeprefix("adobe_"),
        )

    def read(self, index: Index) -> Array:
        part = [index[self._inner[a]] if a in self._inner else slice(0, 1) for a in range(5)]
        sizes = [self._shape[axis] for axis in self._outer]
        numbers = np.arange(len(self._pages)).reshape(sizes)[tuple(index[a] for a in self._outer)]
        out = buffers.empty((numbers.size, *shape_of(tuple(part))), self._dtype)
        touched = list(cells(tuple(part), self._segment))
        corners = tuple(np.transpose([cell for cell, _, _ in touched]))
        places = np.ravel_multi_index(corners, self._counts).tolist()
        overlaps = dict(zip(places, touched, strict=True))
        for number, pixels in zip(numbers.ravel().tolist(), out, strict=True):
            for place, segment in self._decoded(self._pages[number], places):
                _, inside, into = overlaps[place]
                pixels[into] = self._fill if segment is None else segment[None][inside]
        return out.reshape(shape_of(index))

    def _decoded(self, page: Page, places: list[int]) -> Iterator[tuple[int, Array | None]]:
        """The pixels of these segments, in the file's order; None for a sparse one."""
        offsets, sizes = page.dataoffsets, page.databytecounts
        yield from ((place, None) for place in places if not (offsets[place] and sizes[place]))
        present = sorted((p for p in places if offsets[p] and sizes[p]), key=offsets.__getitem__)
        packed = self._blob.read([(offsets[place], sizes[place]) for place in present])
        for place, data in zip(present, packed, strict=True):
            yield place, self._pixels(data, place, page)

    def _pixels(self, data: bytes, place: int, page: Page) -> Array | None:
        """As (depth, rows, columns, samples). tifffile gets two of GDAL's layouts wrong."""
        key, pixels = self._key, None
        if key.compression == COMPRESSION.LERC and self._dtype.kind == "f":
            # NaN is held in a mask. Channels whose masks differ come one after another.
            pixels, valid = imagecodecs.lerc_decode(data, masks=True)
            if valid is not None:
                pixels[~valid] = np.nan
                pixels = pixels.transpose(1, 2, 0) if valid.ndim == 3 else pixels
        elif key.compression in JPEG_CODECS and key.shaped[0] > 1:
            pixels = imagecodecs.jpeg_decode(data, tables=page.jpegtables)
        if pixels is not None:
            return pixels.reshape(1, *pixels.shape[:2], self._segment[-1])
        return self._decode(data, place, jpegtables=page.jpegtables, jpegheader=key.jpegheader)[0]
