"""A shard: a file of chunks, and a table of their offsets and sizes with its checksum."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
import zarr
from zarr.codecs import BytesCodec, Crc32cCodec, ShardingCodec

from haloband.planner.image import Array
from haloband.workers.formats.places import LocalBlob
from haloband.workers.formats.stored import Index, cells

Packed = tuple[bytes | None, Index, Index]
"""A chunk's bytes, or None if it was never written; the part of it wanted; and where that goes."""
ABSENT = 2**64 - 1
CHECKSUM = 4


@dataclass(frozen=True)
class Shards:
    chunks: tuple[int, ...]
    grid: tuple[int, ...]
    """How many chunks a shard has along each axis."""
    table_first: bool

    @classmethod
    def of(cls, array: "zarr.Array[Any]") -> "Shards | None":
        """None unless the array is sharded in the usual way."""
        match getattr(array.metadata, "codecs", ()):
            case [ShardingCodec(index_codecs=[BytesCodec() as order, Crc32cCodec()]) as codec] if (
                array.shards and order == BytesCodec(endian="little")
            ):
                grid = tuple(s // c for s, c in zip(array.shards, array.chunks, strict=True))
                return cls(array.chunks, grid, codec.index_location.value == "start")
        return None

    @property
    def _table_bytes(self) -> int:
        return 16 * math.prod(self.grid) + CHECKSUM

    @property
    def scratch(self) -> int:
        return 3 * self._table_bytes

    def read(self, path: Path, within: Index) -> Iterator[Packed]:
        with closing(LocalBlob(path)) as blob:
            blob.require(size := self._table_bytes)
            sealed = next(blob.read([(0 if self.table_first else blob.size - size, size)]))
            if sealed != _sealed(sealed[:-CHECKSUM]):
                raise ValueError(f"the table of its shard {path.name!r} is truncated or corrupt")
            table = np.frombuffer(sealed[:-CHECKSUM], "<u8").reshape(*self.grid, 2)
            present = []
            for cell, inside, part in cells(within, self.chunks):
                offset, count = table[cell].tolist()
                if offset == count == ABSENT:
                    yield None, inside, part
                else:
                    blob.require(offset + count)
                    present.append(((offset, count), inside, part))
            packed = blob.read([extent for extent, _, _ in present])
            for data, (_, inside, part) in zip(packed, present, strict=True):
                yield data, inside, part

    def encoded(self, pixels: Array, encode: Callable[[Array], Any]) -> Iterator[Any]:
        """The pieces of the shard that starts with `pixels`. Its table comes last."""
        table, offset = np.full((*self.grid, 2), ABSENT, "<u8"), 0
        for cell, _, part in cells(tuple(slice(0, n) for n in pixels.shape), self.chunks):
            data = encode(pixels[part])
            table[cell] = offset, len(data)
            offset += len(data)
            yield data
        yield _sealed(table.tobytes())


def _sealed(table: bytes) -> bytes:
    checksum: int = google_crc32c.value(table)
    return table + checksum.to_bytes(CHECKSUM, "little")
