"""A file that only grows, and that a crash at any point leaves readable.

Each line is a CRC-32 in hexadecimal, a space, and a JSON value. The first is a header.
"""

import json
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from haloband.workers.formats.places import sync


class Log:
    """For one process at a time."""

    def __init__(self, path: Path, header: dict[str, Any]) -> None:
        self.path, self._header = path, header
        self._descriptor: int | None = None
        self._length = 0
        """Bytes of whole lines that are kept."""
        self._listed = False

    def read(self) -> list[Any]:
        """The entries before any damage. There are none under a header other than this one's."""
        entries = []
        try:
            with self.path.open("rb") as file:
                if file.readline() != _line(self._header):
                    return []
                self._length = file.tell()
                for line in file:
                    if line != _framed(line[9:-1]):
                        break
                    entries.append(json.loads(line[9:]))
                    self._length += len(line)
        except FileNotFoundError:
            pass
        return entries

    def append(self, entries: Iterable[Any]) -> None:
        """Adds to what `read` gave. Entries outlast this process, and once synced a power cut."""
        if self._descriptor is None:
            self._descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            os.ftruncate(self._descriptor, self._length)
        data = b"".join(map(_line, entries if self._length else [self._header, *entries]))
        while data:
            count = os.pwrite(self._descriptor, data, self._length)
            data, self._length = data[count:], self._length + count

    def sync(self) -> None:
        if self._descriptor is not None:
            os.fsync(self._descriptor)
            if not self._listed:
                sync([self.path.parent])
                self._listed = True

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def _line(value: Any) -> bytes:
    text = json.dumps(value, separators=(",", ":"), default=lambda array: array.tolist())
    return _framed(text.encode())


def _framed(text: bytes) -> bytes:
    return b"%08x %s\n" % (zlib.crc32(text), text)
