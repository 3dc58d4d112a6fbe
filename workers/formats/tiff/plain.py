"""The usual segments, decoded here: whole samples under a general codec, with none left out.

tifffile takes one at a time and gives up the interpreter's lock at each step, which for the thin
strips that most programs write costs more than the codec.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from tifffile import COMPRESSION, TIFF

from haloband.planner.image import Array
from haloband.workers.formats.places import Blob
from haloband.workers.formats.raw import as_bytes
from haloband.workers.formats.stored import Stored
from haloband.workers.formats.tiff import predictors
from haloband.workers.formats.tiff.segments import Page, Segments, decodable_type

CODECS = {COMPRESSION[name] for name in ("NONE", "LZW", "ADOBE_DEFLATE", "DEFLATE", "ZSTD")}
THIN_STRIPS = 256 << 10
"""Strips are decoded into one array of up to this many bytes, which then counts as a segment."""


def open_pages(
    blob: Blob, pages: Sequence[Page], shape: tuple[int, ...], fill: float | None
) -> Stored:
    """`pages` as one array of `shape`. Segments that were never written hold `fill`."""
    return (PlainSegments if _are_plain(pages) else Segments)(blob, pages, shape, fill).stored()


def _are_plain(pages: Sequence[Page]) -> bool:
    key = pages[0].keyframe
    assert key is not None
    dtype = decodable_type(key)
    predictor = predictors.FLOATS if dtype.kind == "f" else predictors.INTEGERS
    return (
        key.compression in CODECS
        and key.bitspersample == 8 * dtype.itemsize
        and key.predictor in (predictors.NONE, predictor)
        and key.fillorder == key.imagedepth == key.tiledepth == 1
        and not key.is_subsampled
        and all(all(page.dataoffsets) and all(page.databytecounts) for page in pages)
    )


class PlainSegments(Segments):
    def __init__(
        self, blob: Blob, pages: Sequence[Page], shape: tuple[int, ...], fill: float | None
    ) -> None:
        super().__init__(blob, pages, shape, fill)
        key, (_, _, rows, *row) = self._key, self._segment
        self._decompress = TIFF.DECOMPRESSORS[key.compression]
        self._stored_as = self._dtype.newbyteorder(key.parent.byteorder)
        self._row_bytes = math.prod(row) * self._dtype.itemsize
        self._size = rows * self._row_bytes
        """Of one of the file's strips or tiles."""
        self._down = self._counts[2]
        """How many of those lie down a plane."""
        self._joined = 1 if key.is_tiled else min(THIN_STRIPS // self._size or 1, self._down)
        self._segment = (1, 1, rows * self._joined, *row)
        self._counts[2] = -(-self._down // self._joined)

    def _members(self, place: int) -> range:
        """The file's strips or tiles that make up a segment."""
        if self._joined == 1:
            return range(place, place + 1)
        plane, number = divmod(place, self._counts[2])
        first = plane * self._down + number * self._joined
        return range(first, min(first + self._joined, (plane + 1) * self._down))

    def _decoded(self, page: Page, places: list[int]) -> Iterator[tuple[int, Array | None]]:
        """Each segment's pixels last only until the next is asked for."""
        key, offsets, sizes = self._key, page.dataoffsets, page.databytecounts
        members = {place: self._members(place) for place in places}
        places = sorted(places, key=lambda place: offsets[members[place].start])
        packed = self._blob.read([(offsets[n], sizes[n]) for at in places for n in members[at]])
        pixels = np.empty(self._segment[1:], self._stored_as)
        room = as_bytes(pixels)
        for place in places:
            if not key.is_tiled:
                self._fill_with_strips(members[place], packed, room)
            elif self._unpack(data := next(packed), room) < self._size:
                # Some programs cut tiles short at the image's edges, which tifffile allows for.
                yield place, self._pixels(data, place, page)
                continue
            yield place, predictors.restored(pixels, key.predictor)

    def _fill_with_strips(self, strips: range, packed: Iterator[bytes], room: memoryview) -> None:
        size, plane = self._size, self._key.imagelength * self._row_bytes
        for start, number in zip(range(0, len(room), size), strips, strict=False):
            needed = min(size, plane - number % self._down * size)
            if self._unpack(next(packed), room[start : start + size]) < needed:
                raise ValueError(f"its strip {number} is truncated or corrupt")

    def _unpack(self, data: bytes, room: memoryview) -> int:
        """Returns how many bytes `data` stands for."""
        if self._key.compression != COMPRESSION.NONE:
            return len(self._decompress(data, out=room))
        room[: len(data)] = data[: len(room)]
        return len(data)
