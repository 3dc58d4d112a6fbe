"""Opening one Zarr array, with the zarrs codecs wherever they can serve."""

import math
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import zarr
from zarr.storage import LocalStore

from haloband.planner.image import Array
from haloband.workers.formats.stored import Index, Stored

NUMERIC_CODECS = {
    *("blosc", "bz2", "gzip", "lz4", "lzma", "pcodec", "zfpy", "zlib", "zstd"),
    *("astype", "bitround", "delta", "fixedscaleoffset", "packbits", "quantize", "shuffle"),
    *("adler32", "crc32", "crc32c", "fletcher32", "jenkins_lookup3"),
}
"""What a version 2 array may use. Others, such as `pickle`, can run code from the file."""
FAST_CODECS = {"blosc", "bytes", "crc32c", "gzip", "sharding_indexed", "transpose", "zstd"}
READ_RATE = 1e9
_SETTINGS = threading.Lock()


@contextmanager
def quietly() -> Iterator[None]:
    """zarr warns of what other programs may not read, and of stray files in a store."""
    with warnings.catch_warnings(action="ignore", category=zarr.errors.ZarrUserWarning):
        yield


def codec_names(array: "zarr.Array[Any]") -> list[str]:
    codecs: list[Any] = [*array.filters, *array.compressors]
    if array.metadata.zarr_format == 2:
        return [codec.codec_id for codec in codecs]
    return [codec.to_dict()["name"] for codec in codecs]


def accelerated(array: "zarr.Array[Any]") -> "zarr.Array[Any]":
    """The same array through zarrs, if it is one that zarrs is known to handle."""
    plain = array.dtype.isnative and array.order == "C"
    if not (plain and isinstance(array.store, LocalStore) and {*codec_names(array)} <= FAST_CODECS):
        return array
    settings = {
        "codec_pipeline.path": "zarrs.ZarrsCodecPipeline",
        # Each worker takes its chunks one at a time, as its memory was planned.
        "codec_pipeline.chunk_concurrent_minimum": 1,
        "codec_pipeline.chunk_concurrent_maximum": 1,
    }
    with _SETTINGS, zarr.config.set(settings):
        inner = array.async_array
        # In version 2 there may be no fill value, which zarrs needs and zarr takes as zero.
        metadata: Any = inner.metadata
        if metadata.fill_value is None:
            metadata = replace(metadata, fill_value=0)
        return zarr.Array(zarr.AsyncArray(metadata, inner.store_path, inner.config))


def as_stored(array: "zarr.Array[Any]") -> Stored:
    codecs = codec_names(array)
    if array.metadata.zarr_format == 2 and (others := set(codecs) - NUMERIC_CODECS):
        raise ValueError(f"its codec {others.pop()!r} is not supported: save it with zstd")
    fast = accelerated(array)

    def read(index: Index) -> Array:
        return np.asarray(fast[index])

    chunk = math.prod(array.chunks) * array.dtype.itemsize
    return Stored(
        array.shape,
        array.dtype,
        read,
        array.chunks,
        scratch=3 * chunk * (zarr.config.get("async.concurrency") if fast is array else 1),
        rate=READ_RATE,
        codec=", ".join(codecs) or "none",
    )
