"""Writing Zarr. Strips hold whole chunks or shards, so each has one writer."""

import itertools
import math
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import zarr
from zarr.codecs import BloscCodec, GzipCodec, ZstdCodec

from haloband.planner.image import Array, Storage
from haloband.workers.formats.places import LocalPlace, sync
from haloband.workers.formats.stored import Index, Stored, cells, long_axes, microscopy_axes
from haloband.workers.formats.target import BUFFER_COPIES, FileTarget, Request, Sink
from haloband.workers.formats.zarr import attributes, ome
from haloband.workers.formats.zarr.arrays import (
    BLOSC_BLOCK,
    BLOSC_SLACK,
    ChunkFiles,
    as_stored,
    in_flight,
    quietly,
)

CHUNK = (512, 512)
LEVELS = {"blosc": range(1, 10), "zstd": range(1, 23), "gzip": range(1, 10), "none": range(0)}
SMALL_CHUNK = 256 << 10
FASTEST = 1
WRITE_RATE = 5e8


class ZarrSink(Sink):
    def __init__(self, target: "ZarrTarget") -> None:
        self._array = target.array().with_config({"write_empty_chunks": True})
        self._files, self._effort = ChunkFiles.of(self._array), target.effort
        result = target.staging.result
        self._folder = result.path / self._array.path if isinstance(result, LocalPlace) else None
        self._unsynced: list[tuple[int, ...]] = []

    def put(self, index: Index, pixels: Array) -> None:
        array = self._array
        if self._files:
            self._files.write(index, pixels, self._effort)
        else:
            array[index] = pixels
        if self._folder:
            self._unsynced += [cell for cell, _, _ in cells(index, array.shards or array.chunks)]

    def sync(self) -> None:
        if folder := self._folder:
            written = [self._unsynced.pop() for _ in range(len(self._unsynced))]
            keys = [self._array.metadata.encode_chunk_key(cell) for cell in written]
            in_each_folder = {key.rpartition("/")[0]: key for key in keys}.values()
            parents = {parent for key in in_each_folder for parent in Path(key).parents}
            sync(f"{folder}/{name}" for name in itertools.chain(keys, parents))

    def close(self) -> None:
        self._array.store.close()


class ZarrTarget(FileTarget):
    is_store: ClassVar[bool] = True

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        image, meaning, options = request.image, request.meaning, request.options
        named = {"zarr2": 2, "zarr3": 3}.get(request.format)
        self._version: Any = named or (3 if options.shards else meaning.zarr_format or 3)
        required = request.format == "ome-zarr" or options.pyramid
        required |= request.place.name.lower().endswith(".ome.zarr")
        names = microscopy_axes(image) if required or meaning.dialect or meaning.scales else {}
        if required and not names:
            raise request.refusal("OME-Zarr holds two axes beside C, Y and X; write plain Zarr")
        self._names = dict(sorted(names.items(), key=lambda item: "TCZYX".index(item[1])))
        """Each axis's letter in OME-Zarr, in order; none for a plain array."""
        self.axes = "".join(self._names) or image.axes
        self.levels = request.levels(wanted=options.pyramid)
        self._codec, effort = request.codec(LEVELS)
        self.effort = effort or FASTEST
        self.compressed = self._codec != "none"
        rows, columns = map(math.gcd, CHUNK, options.shards or CHUNK)
        self._chunk = request.chunk((rows, columns))
        self._shard = None
        if options.shards:
            asked = options.chunks or self._chunk
            lengths = image.height, image.width
            if any(s % c and s < n for s, c, n in zip(options.shards, asked, lengths, strict=True)):
                raise request.refusal(f"shards must be multiples of the chunks, {asked}")
            sizes = zip(options.shards, self._chunk, lengths, strict=True)
            self._shard = tuple(-(-min(shard, length) // c) * c for shard, c, length in sizes)
        rows, columns = self._shard or self._chunk
        depth = SMALL_CHUNK // (math.prod(self._chunk) * image.dtype.itemsize)
        whole = self._chunk == (image.height, image.width) and not options.chunks
        self._depth = max(1, min(depth, image.batch[-1] // 16)) if whole else 1
        """Small frames share a chunk, which spares a file for each."""
        unit = math.prod(self._along(self._chunk)) * image.dtype.itemsize
        slack = BLOSC_SLACK * (self._codec == "blosc")
        is_local = isinstance(request.place, LocalPlace)
        if self._shard and not is_local:
            # zarr encodes all of a strip's shards at once.
            copies = 4 + BUFFER_COPIES
        else:
            busy = 1 if is_local else in_flight()
            copies, slack = BUFFER_COPIES, 3 * unit * busy + slack
        self.storage = Storage((rows, columns), copies, slack, WRITE_RATE, depth=self._depth)

    def _along(self, plane: tuple[int, ...]) -> tuple[int, ...]:
        """A chunk's size along every axis. It holds one channel, unless they interleave."""
        image = self.request.image
        together = self.axes.find("C") > self.axes.index("X")
        sizes = {"Y": plane[0], "X": plane[1], "C": image.channels**together}
        sizes |= dict.fromkeys(long_axes(image)[-1:], self._depth)
        return tuple(sizes.get(name, 1) for name in self.axes)

    def _compressor(self) -> Any:
        level = self.effort
        if self._codec == "none":
            return None
        blosc: dict[str, Any] = {"cname": "zstd", "clevel": level, "blocksize": BLOSC_BLOCK}
        if self._version == 2:
            if self._codec == "blosc":
                return {"id": "blosc", "shuffle": 1, **blosc}
            return {"id": self._codec, "level": level}
        if self._codec == "blosc":
            size = self.request.image.dtype.itemsize
            return BloscCodec(shuffle="shuffle", typesize=size, **blosc)
        return (ZstdCodec if self._codec == "zstd" else GzipCodec)(level=level)

    def begin(self) -> None:
        image, meaning = self.request.image, self.request.meaning
        store = self.staging.result.zarr_store(read_only=False)
        if self._names:
            described = ome.write(meaning, self.levels, self._names, self._version)
            zarr.create_group(store, zarr_format=self._version, attributes=described)
        dimensions = [self._names.get(name, name).lower() for name in self.axes]
        # GDAL and xarray take the fill value for nodata, so it should be no ordinary sample.
        fill = (
            np.nan if image.dtype.kind == "f" else image.nodata if image.dtype.kind != "c" else None
        )
        for level in range(len(self.levels)):
            found = attributes.write_attributes(meaning, image.nodata, first=not level)
            layout: dict[str, Any] = {"dimension_names": dimensions}
            if self._version == 2:
                found["_ARRAY_DIMENSIONS"] = dimensions
                layout = {"chunk_key_encoding": {"name": "v2", "separator": "/"}}
            with quietly():
                zarr.create_array(
                    store,
                    name=str(level) if self._names else None,
                    shape=self.shape(level),
                    dtype=image.dtype,
                    chunks=self._along(self._chunk),
                    shards=self._shard and self._along(self._shard),
                    compressors=self._compressor(),
                    fill_value=0 if fill is None and self._version == 3 else fill,
                    zarr_format=self._version,
                    attributes=found,
                    **layout,
                )

    def array(self) -> "zarr.Array[Any]":
        store = self.staging.result.zarr_store(read_only=False)
        path = str(self.level) if self._names else ""
        return zarr.open_array(store, path=path, mode="r+", zarr_format=self._version)

    def sink(self) -> Sink:
        return ZarrSink(self)

    def reopen(self, stack: ExitStack) -> Stored:
        return as_stored(self.array())

    def finish(self) -> None:
        if isinstance(self.staging.result, LocalPlace):
            root = self.staging.result.path
            folders = [root, *(root / str(n) for n in range(len(self.levels)) if self._names)]
            metadata = (Path(e) for f in folders for e in os.scandir(f) if not e.is_dir())
            sync([*metadata, *folders])
