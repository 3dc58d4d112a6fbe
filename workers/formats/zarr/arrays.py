"""Reading and writing parts of one Zarr array.

zarr hands every call to its own event loop and pool. For the usual array, whose chunks or shards
are files with one compressor, each worker calls the codec itself instead, which is faster.
"""

import io
import math
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import zarr
from zarr.codecs import BytesCodec
from zarr.storage import LocalStore

from haloband.planner.image import Array
from haloband.workers.formats import buffers
from haloband.workers.formats.raw import as_bytes, start_flush, write_at
from haloband.workers.formats.stored import Index, Stored, cells, shape_of
from haloband.workers.formats.zarr.shards import Packed, Shards

NUMERIC_CODECS = {
    *("blosc", "bz2", "gzip", "lz4", "lzma", "pcodec", "zfpy", "zlib", "zstd"),
    *("astype", "bitround", "delta", "fixedscaleoffset", "packbits", "quantize", "shuffle"),
    *("adler32", "crc32", "crc32c", "fletcher32", "jenkins_lookup3"),
}
"""What a version 2 array may use. Others, such as `pickle`, can run code from the file."""
DECODERS: dict[str, Callable[..., Any]] = {
    "none": lambda data, out: data,
    "blosc": lambda data, out: imagecodecs.blosc_decode(data, numthreads=1, out=out),
    "gzip": lambda data, out: imagecodecs.gzip_decode(data, out=out),
    "zlib": lambda data, out: imagecodecs.deflate_decode(data, out=out),
    "zstd": lambda data, out: imagecodecs.zstd_decode(data, out=out),
}
READ_RATE = 1e9
BLOSC_BLOCK = 512 << 10
"""Its own choice, 32KiB, has zstd start afresh so often that it is a third slower."""
BLOSC_SLACK = 4 << 20
"""How far Blosc's aligned scratch can fragment the heap."""


@contextmanager
def quietly() -> Iterator[None]:
    """zarr warns of what other programs may not read, and of stray files in a store."""
    with warnings.catch_warnings(action="ignore", category=zarr.errors.ZarrUserWarning):
        yield


def in_flight() -> int:
    """How many chunks zarr itself works on at once."""
    return int(zarr.config.get("async.concurrency"))


def _codecs(array: "zarr.Array[Any]") -> list[str]:
    codecs: list[Any] = [*array.filters, *array.compressors]
    if array.metadata.zarr_format == 2:
        return [codec.codec_id for codec in codecs]
    return [codec.to_dict()["name"] for codec in codecs]


def _is_behind_broken_link(path: Path) -> bool:
    nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
    return not nearest.exists()


class ChunkFiles:
    """An array of local files, each a chunk or a shard, in C order and compressed once at most."""

    def __init__(self, array: "zarr.Array[Any]", folder: Path, codec: str) -> None:
        self._array, self._folder, self._codec = array, folder, codec
        self._chunks, self._file_shape = array.chunks, array.shards or array.chunks
        self._fill = array.fill_value if array.fill_value is not None else 0
        self._shards = Shards.of(array)
        endian = getattr(array.serializer, "endian", None)
        self._dtype = array.dtype.newbyteorder(endian.value) if endian else array.dtype

    @classmethod
    def of(cls, array: "zarr.Array[Any]") -> "ChunkFiles | None":
        codec, store = ", ".join(_codecs(array)) or "none", array.store
        by_rows = getattr(array.metadata, "order", "C") == "C"
        bare = array.serializer is None or isinstance(array.serializer, BytesCodec)
        usual = by_rows and bare and (not array.shards or Shards.of(array))
        if isinstance(store, LocalStore) and codec in DECODERS and usual:
            return cls(array, store.root / array.path, codec)
        return None

    def _path(self, cell: tuple[int, ...]) -> str:
        """As text, since a `Path` for each chunk keeps other threads waiting."""
        return f"{self._folder}/{self._array.metadata.encode_chunk_key(cell)}"

    def read(self, index: Index) -> Array:
        out = buffers.empty(shape_of(index), self._array.dtype)
        chunk = np.empty(self._chunks, self._dtype)
        room, decode = as_bytes(chunk), DECODERS[self._codec]
        for cell, within, whole in cells(index, self._file_shape):
            for data, inside, part in self._packed(cell, within):
                if data is None:
                    out[whole][part] = self._fill
                    continue
                if len(decoded := decode(data, room)) != chunk.nbytes:
                    raise ValueError(f"its chunk {cell} is truncated or corrupt")
                out[whole][part] = np.frombuffer(decoded, self._dtype).reshape(self._chunks)[inside]
        return out

    def _packed(self, cell: tuple[int, ...], within: Index) -> Iterator[Packed]:
        """The chunks of one file that `within` touches."""
        path, everything = self._path(cell), (slice(None),) * len(cell)
        try:
            if self._shards:
                yield from self._shards.read(Path(path), within)
            else:
                with io.FileIO(path) as file:
                    yield file.readall(), within, everything
        except FileNotFoundError:
            if _is_behind_broken_link(Path(path)):
                raise ValueError(f"its chunk {cell} is a link that leads nowhere") from None
            yield None, within, everything

    def write(self, index: Index, pixels: Array, level: int) -> None:
        """`index` holds whole files, but for those that the array's edges cut."""
        chunk, compress = np.empty(self._chunks, self._dtype), self._encoder(level)

        def encode(part: Array) -> Any:
            if part.shape != self._chunks:
                chunk.fill(self._fill)
            chunk[tuple(map(slice, part.shape))] = part
            return compress(chunk)

        for cell, _, part in cells(index, self._file_shape):
            held = pixels[part]
            pieces = self._shards.encoded(held, encode) if self._shards else [encode(held)]
            descriptor, size = self._create(cell), 0
            try:
                for data in pieces:
                    write_at(descriptor, data, size)
                    size += len(data)
                os.ftruncate(descriptor, size)
                start_flush(descriptor, 0, size)
            finally:
                os.close(descriptor)

    def _create(self, cell: tuple[int, ...]) -> int:
        # Not emptied first: a retried strip may be writing the same bytes.
        create = partial(os.open, self._path(cell), os.O_WRONLY | os.O_CREAT, 0o666)
        with suppress(FileNotFoundError):
            return create()
        # A writer that outlives its job must not bring the store's folder back.
        for folder in reversed(Path(self._array.metadata.encode_chunk_key(cell)).parents[:-1]):
            (self._folder / folder).mkdir(exist_ok=True)
        return create()

    def _encoder(self, level: int) -> Callable[[Array], Any]:
        if self._codec == "blosc":
            # It shuffles by the size of the array's items.
            settings: Any = {"compressor": "zstd", "shuffle": 1, "blocksize": BLOSC_BLOCK}
            return partial(imagecodecs.blosc_encode, level=level, numthreads=1, **settings)
        if self._codec == "none":
            return as_bytes
        return partial(getattr(imagecodecs, f"{self._codec}_encode"), level=level)


def as_stored(array: "zarr.Array[Any]") -> Stored:
    codecs = _codecs(array)
    if array.metadata.zarr_format == 2 and (others := set(codecs) - NUMERIC_CODECS):
        raise ValueError(f"its codec {others.pop()!r} is not supported: save it with zstd")
    files, chunk = ChunkFiles.of(array), math.prod(array.chunks) * array.dtype.itemsize
    shards = Shards.of(array)
    return Stored(
        array.shape,
        array.dtype,
        files.read if files else lambda index: np.asarray(array[index]),
        array.chunks,
        # zarr gathers the part of each shard before it joins them.
        copies=3 if array.shards and not files else 1,
        scratch=3 * chunk * (1 if files else in_flight())
        + (shards.scratch if shards else 0)
        + BLOSC_SLACK * ("blosc" in codecs),
        rate=READ_RATE,
        codec=", ".join(codecs) or "none",
    )
