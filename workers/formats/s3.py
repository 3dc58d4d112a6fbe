"""S3-compatible storage, set up by the standard `AWS_*` environment variables."""

import io
import itertools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from typing import Any, ClassVar

import obstore
from obstore.exceptions import AlreadyExistsError, PermissionDeniedError
from obstore.store import S3Store

from haloband.planner.errors import RefusedError
from haloband.workers.formats.places import Blob, Extent, LocalPlace, Place, Stamp, together

REQUEST_BYTES = 4 << 20
"""Reads are split into requests of about this size, which travel side by side."""
GAP_BYTES = 256 << 10
"""Reading past a gap this small is cheaper than another request."""
REQUESTS = 4
PART_BYTES = 5 << 20
MAX_PARTS = 10_000
CREDENTIALS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_METADATA_ENDPOINT",
)
ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup", ".zattrs")


@lru_cache(maxsize=64)
def _connect(bucket: str, prefix: str, settings: frozenset[tuple[str, str]]) -> S3Store:
    environment = dict(settings)
    # Without credentials the client would ask a cloud metadata address for some.
    anonymous = not any(environment.get(name) for name in CREDENTIALS)
    plain = any("ENDPOINT" in name and value.startswith("http://") for name, value in settings)
    return S3Store(
        bucket,
        prefix=prefix or None,
        config={"skip_signature": True} if anonymous else None,
        client_options={"allow_http": plain, "timeout": timedelta(minutes=2)},
        retry_config={
            "max_retries": 6,
            "retry_timeout": timedelta(minutes=3),
            "backoff": {
                "init_backoff": timedelta(milliseconds=100),
                "max_backoff": timedelta(seconds=4),
                "base": 2,
            },
        },
    )


def connect(bucket: str, prefix: str = "") -> S3Store:
    settings = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
    return _connect(bucket, prefix, settings)


class _Stream(io.RawIOBase):
    def __init__(self, blob: Blob) -> None:
        self._blob, self._position = blob, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._blob.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._blob.size - self._position))
        if count:
            self._blob.fill(memoryview(buffer)[:count], [self._position])
        self._position += count
        return count

    def readall(self) -> bytes:
        rest = bytearray(max(0, self._blob.size - self._position))
        self.readinto(rest)
        return bytes(rest)


class BucketBlob(Blob):
    overhead: ClassVar[int] = 3 * REQUESTS * REQUEST_BYTES

    def __init__(self, store: S3Store, key: str) -> None:
        self._store, self._key = store, key
        head = obstore.head(store, key)
        self.size, self._version = head["size"], head["e_tag"]
        self._pool = ThreadPoolExecutor(4 * REQUESTS, "haloband-s3")
        self.stream = io.BufferedReader(_Stream(self), 64 << 10)

    def read(self, extents: Sequence[Extent]) -> Iterator[bytes]:
        requests = together(extents, GAP_BYTES, REQUEST_BYTES)
        for first in range(0, len(requests), REQUESTS):
            for parts in self._pool.map(self._get, requests[first : first + REQUESTS]):
                yield from parts

    def fill(self, out: memoryview, offsets: Sequence[int]) -> None:
        size, done = len(out) // len(offsets), 0
        cuts = range(0, size, REQUEST_BYTES)
        extents = [(at + cut, min(REQUEST_BYTES, size - cut)) for at in offsets for cut in cuts]
        for data in self.read(extents):
            out[done : done + len(data)] = data
            done += len(data)

    def _get(self, extents: list[Extent]) -> list[bytes]:
        start, stop = extents[0][0], sum(extents[-1])
        # The tag makes a read fail, rather than mix two versions of an object that is replaced.
        options: Any = {"range": (start, stop), "if_match": self._version}
        data = memoryview(obstore.get(self._store, self._key, options=options).bytes())
        return [bytes(data[offset - start : offset - start + size]) for offset, size in extents]

    def close(self) -> None:
        super().close()
        self._pool.shutdown()


@dataclass(frozen=True)
class BucketPlace(Place):
    bucket: str
    key: str

    @classmethod
    def parse(cls, url: str) -> "BucketPlace":
        bucket, *parts = url.removeprefix("s3://").rstrip("/").split("/")
        if not bucket or not parts or {"", ".", ".."} & set(parts):
            raise RefusedError(f"cannot use {url!r}: write s3://bucket/key, with no empty part")
        return cls(bucket, "/".join(parts))

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}"

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    def __truediv__(self, name: str) -> "BucketPlace":
        return BucketPlace(self.bucket, f"{self.key}/{name}")

    def sibling(self, name: str) -> "BucketPlace":
        return BucketPlace(self.bucket, self.key.removesuffix(self.name) + name)

    def is_file(self) -> bool:
        try:
            obstore.head(connect(self.bucket), self.key)
        except FileNotFoundError:
            return False
        return True

    def is_folder(self) -> bool:
        return next(self._keys(), None) is not None

    def _keys(self) -> Iterator[str]:
        for batch in obstore.list(connect(self.bucket), self.key):
            yield from (entry["path"] for entry in batch)

    def files(self) -> list[str]:
        listing = obstore.list_with_delimiter(connect(self.bucket), self.key)
        return [entry["path"].rpartition("/")[2] for entry in listing["objects"]]

    def holds(self, other: Place) -> bool:
        return isinstance(other, BucketPlace) and str(other).startswith(f"{self}/")

    def beside(self, names: Sequence[str]) -> list[str]:
        def is_file(name: str) -> bool:
            # To a caller who may not list a bucket, a missing key is forbidden.
            with suppress(PermissionDeniedError):
                return self.sibling(name).is_file()
            return False

        with ThreadPoolExecutor(4 * REQUESTS) as pool:
            return list(itertools.compress(names, pool.map(is_file, names)))

    def stamps(self) -> Iterator[Stamp]:
        store = connect(self.bucket)
        lone = [[obstore.head(store, self.key)]] if self.is_file() else None
        for batch in lone or obstore.list(store, self.key):
            yield from (Stamp(e["path"][len(self.key) :], e["size"], e["e_tag"]) for e in batch)

    def create(self, data: bytes) -> bool:
        try:
            obstore.put(connect(self.bucket), self.key, data, mode="create")
        except AlreadyExistsError:
            return False
        return True

    def open(self) -> Blob:
        return BucketBlob(connect(self.bucket), self.key)

    def zarr_store(self, *, read_only: bool) -> Any:
        from zarr.storage import ObjectStore

        return ObjectStore(connect(self.bucket, self.key), read_only=read_only)

    def take(self, other: Place) -> None:
        store = connect(self.bucket)
        if isinstance(other, LocalPlace):
            part = max(PART_BYTES, other.path.stat().st_size // MAX_PARTS + 1)
            obstore.put(store, self.key, other.path, chunk_size=part, max_concurrency=REQUESTS)
            return
        assert isinstance(other, BucketPlace)

        def copy(key: str) -> None:
            obstore.copy(store, key, self.key + key.removeprefix(other.key))

        # Buckets cannot rename. A store is no array until its metadata is there, so that goes last.
        chunks, metadata = other._contents()
        try:
            with ThreadPoolExecutor(4 * REQUESTS) as pool:
                list(pool.map(copy, chunks))
            for key in reversed(metadata):
                copy(key)
        except BaseException:
            self.remove()
            raise
        other.remove()

    def _contents(self) -> tuple[list[str], list[str]]:
        """The keys of a file or a store's chunks, and of its metadata with the outermost first."""
        keys = [self.key] if self.is_file() else list(self._keys())
        metadata = [key for key in keys if key.endswith(ZARR_METADATA)]
        metadata.sort(key=lambda key: (key.count("/"), key.endswith(".zattrs")))
        return [key for key in keys if not key.endswith(ZARR_METADATA)], metadata

    def remove(self) -> None:
        chunks, metadata = self._contents()
        for keys in (metadata, chunks):
            if keys:
                obstore.delete(connect(self.bucket), keys)
