"""Telling a header where its segments lie.

tifffile can overwrite a tag, but parses a whole page to do so, which takes longer than filtering a
small one. Most pages have their tags in the same places, so the last place is tried first.
"""

import itertools
import struct
from collections.abc import Iterator, Sequence

import numpy as np

from haloband.planner.image import Array
from haloband.workers.formats.tiff.layout import Layout

COMPRESSION, CHILDREN = 259, 330
STRIPS, TILES = (273, 279), (324, 325)
"""The tags of offsets and of sizes."""
TYPES = {3: "<u2", 4: "<u4", 13: "<u4", 16: "<u8", 18: "<u8"}


class _Header:
    """A little-endian TIFF or BigTIFF header, changed in place."""

    def __init__(self, blank: bytes) -> None:
        self.data, big = bytearray(blank), blank[2] == 43
        self._count, self._word = map(struct.Struct, ("<Q", "<Q") if big else ("<H", "<I"))
        self._entry = struct.Struct("<HHQQ" if big else "<HHII")
        self._places: dict[tuple[int, int], int] = {}

    def pages(self) -> Iterator[int]:
        """The offset of each page in the main chain."""
        link = self._word.size
        while page := self._word.unpack_from(self.data, link)[0]:
            yield page
            link = self._entries(page).stop

    def values(self, page: int, code: int) -> Array:
        """A view of one tag's integers."""
        entries = self._entries(page)
        known = self._places.get((len(entries), code), 0)
        for at in itertools.chain([entries[known]], entries):
            found, kind, count, offset = self._entry.unpack_from(self.data, at)
            if found == code:
                self._places[len(entries), code] = entries.index(at)
                dtype = np.dtype(TYPES[kind])
                is_inside = count * dtype.itemsize <= self._word.size
                start = at + self._entry.size - self._word.size if is_inside else offset
                return np.frombuffer(self.data, dtype, count, start)
        raise LookupError(f"a page has no tag {code}")

    def _entries(self, page: int) -> range:
        start, (count,) = page + self._count.size, self._count.unpack_from(self.data, page)
        return range(start, start + count * self._entry.size, self._entry.size)


def filled(blank: bytes, layout: Layout, extents: Sequence[Array]) -> bytearray:
    """`blank` is `layout`'s header. `extents` has, by level, each segment's offset and size."""
    header = _Header(blank)
    main, codes = list(header.pages()), STRIPS if layout.kind == "imagej" else TILES
    for level, table in enumerate(extents):
        pages = [main[level]] if layout.chained else main
        if level and not layout.chained:
            pages = [int(header.values(page, CHILDREN)[level - 1]) for page in main]
        for code, columns in zip(
            codes, table.reshape(len(pages), -1, 2).T.swapaxes(1, 2), strict=True
        ):
            if columns.max() > np.iinfo(header.values(pages[0], code).dtype).max:
                raise ValueError("a tile lies beyond what its header can describe")
            for page, values in zip(pages, columns, strict=True):
                header.values(page, code)[:] = values
        for page in pages:
            header.values(page, COMPRESSION)[:] = layout.compression
    return header.data
