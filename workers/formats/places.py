"""Where files are: on a file system, or in a bucket."""

import io
import os
import re
import shutil
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, ClassVar, NamedTuple

from haloband.planner.errors import RefusedError

Location = str | os.PathLike[str]
Extent = tuple[int, int]
"""An offset and a count of bytes."""
SMALL_READ = 16, 128 << 10
"""Each read from a disk lets another thread cut in, so thin strips are read together."""


class Stamp(NamedTuple):
    """What tells one state of a file from another, without reading it."""

    name: str
    """Inside its store; empty for a lone file."""
    size: int
    version: int | str | None
    """When it was modified, or its ETag."""
    touched: int = 0
    """Unlike `version`, this cannot be set back."""


def together(extents: Iterable[Extent], gap: int, most: int) -> list[list[Extent]]:
    """Runs of extents that one read of up to `most` bytes can fetch, passing gaps up to `gap`."""
    runs: list[list[Extent]] = []
    end = 0
    for offset, size in extents:
        if runs and 0 <= offset - end <= gap and offset + size - runs[-1][0][0] <= most:
            runs[-1].append((offset, size))
        else:
            runs.append([(offset, size)])
        end = offset + size
    return runs


class Blob(ABC):
    """An open file, whose bytes several threads may read at once."""

    size: int
    stream: IO[bytes]
    """For parsers, on one thread at a time."""
    overhead: ClassVar[int] = 0
    """Bytes that `read` may hold beside those asked for."""

    @abstractmethod
    def read(self, extents: Sequence[Extent]) -> Iterator[bytes]: ...

    def fill(self, out: memoryview, offsets: Sequence[int]) -> None:
        """Reads equal parts of `out` from `offsets`."""
        size = len(out) // len(offsets)
        for number, data in enumerate(self.read([(offset, size) for offset in offsets])):
            out[number * size : (number + 1) * size] = data

    def require(self, size: int) -> None:
        if size > self.size:
            raise ValueError(
                f"its header describes {size} bytes and it has {self.size}, "
                "so it is truncated or corrupt"
            )

    def close(self) -> None:
        self.stream.close()


class Place(ABC):
    """A file or folder, which need not exist. Prints as the caller wrote it."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def __truediv__(self, name: str) -> "Place": ...

    @abstractmethod
    def sibling(self, name: str) -> "Place": ...

    @abstractmethod
    def is_file(self) -> bool: ...

    @abstractmethod
    def is_folder(self) -> bool: ...

    def exists(self) -> bool:
        return self.is_file() or self.is_folder()

    @abstractmethod
    def files(self) -> list[str]:
        """The names of the files directly in this folder."""

    @abstractmethod
    def holds(self, other: "Place") -> bool:
        """Whether `other` lies inside this folder."""

    @property
    def address(self) -> str:
        """The same from any working folder."""
        return str(self)

    @property
    def named(self) -> str:
        """As `address`, but a link stays a link, since side files lie beside that."""
        return self.aliases()[0].address

    def aliases(self) -> list["Place"]:
        """Any link that this was named by, and then this by its own name."""
        return [self]

    @abstractmethod
    def beside(self, names: Sequence[str]) -> list[str]:
        """Those of `names` that are files in the same folder as this."""

    @abstractmethod
    def stamps(self) -> Iterator[Stamp]:
        """Of this file, or of every file under this folder, in any order."""

    @abstractmethod
    def create(self, data: bytes) -> bool:
        """Writes a small file, unless there is one."""

    @abstractmethod
    def open(self) -> Blob: ...

    def contents(self) -> bytes:
        """Of a small file; nothing if there is none."""
        if not self.is_file():
            return b""
        with closing(self.open()) as blob:
            return blob.stream.read()

    @abstractmethod
    def zarr_store(self, *, read_only: bool) -> Any: ...

    @abstractmethod
    def take(self, other: "Place") -> None:
        """Moves `other` here. A file replaces a file in one step."""

    @abstractmethod
    def remove(self) -> None:
        """Removes this file or folder, if there is one."""


def locate(location: Location) -> Place:
    """The place that a path or an `s3://` URL names."""
    if not isinstance(location, str | os.PathLike):
        raise RefusedError(f"a file is named by a path or a URL, not a {type(location).__name__}")
    text = os.fspath(location)
    scheme = re.match(r"(\w+)://", text)
    if scheme is None:
        if not text or "\0" in text:
            raise RefusedError(f"{text!r} is not a file name")
        path = Path(text).expanduser()
        is_link = os.path.islink(path)  # noqa: PTH114
        link = Path(os.path.realpath(path.parent), path.name) if is_link else None
        return LocalPlace(Path(os.path.realpath(path)), text, link)
    if scheme[1] != "s3":
        raise RefusedError(f"{scheme[0]} URLs are not supported: use a path or an s3:// URL")
    try:
        from haloband.workers.formats.s3 import BucketPlace
    except ModuleNotFoundError:
        raise missing_extra("s3", "s3:// URLs") from None
    return BucketPlace.parse(text)


def missing_extra(extra: str, subject: str) -> RefusedError:
    return RefusedError(f"{subject} need the {extra} extra: pip install 'haloband[{extra}]'")


def check_confined(path: Path, root: Path) -> None:
    """Refuses a file or store that is outside `root`, or holds a link that leads outside.

    Readers follow no reference to a file, so this covers all that they open but side files.
    """
    root = root.resolve()
    seen: set[Path] = set()
    pending = [path]
    while pending:
        real = Path(os.path.realpath(pending.pop()))
        if not real.is_relative_to(root):
            raise RefusedError(f"{path.name!r} leads outside the folder that may be read")
        if real not in seen and real.is_dir():
            seen.add(real)
            with os.scandir(real) as entries:
                pending.extend(Path(e) for e in entries if e.is_symlink() or e.is_dir())


def sync(paths: Iterable[Location]) -> None:
    """Waits until these files and folders are on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class LocalBlob(Blob):
    def __init__(self, path: Path) -> None:
        self.stream = path.open("rb")
        self._descriptor = self.stream.fileno()
        self.size = os.fstat(self._descriptor).st_size

    def read(self, extents: Sequence[Extent]) -> Iterator[bytes]:
        for run in together(extents, *SMALL_READ):
            start, size = run[0][0], sum(run[-1]) - run[0][0]
            data = os.pread(self._descriptor, size, start)
            if len(data) < size:
                whole = io.BytesIO(bytes(size))
                self.fill(whole.getbuffer(), [start])
                data = whole.getvalue()
            yield from (data[offset - start : offset - start + count] for offset, count in run)

    def fill(self, out: memoryview, offsets: Sequence[int]) -> None:
        size, done = len(out) // len(offsets), 0
        for offset in offsets:
            stop = done + size
            while done < stop:
                count = os.preadv(self._descriptor, [out[done:stop]], offset)
                if not count:
                    raise ValueError("it was truncated while being read")
                done, offset = done + count, offset + count


@dataclass(frozen=True)
class LocalPlace(Place):
    path: Path
    """Absolute, with links resolved."""
    given: str = field(default="", compare=False)
    link: Path | None = field(default=None, compare=False)
    """If `given` names one."""

    def __str__(self) -> str:
        return self.given or str(self.path)

    @property
    def name(self) -> str:
        return Path(self.given).name or self.path.name if self.given else self.path.name

    def __truediv__(self, name: str) -> "LocalPlace":
        return LocalPlace(self.path / name)

    def sibling(self, name: str) -> "LocalPlace":
        return LocalPlace(self.path.parent / name)

    def is_file(self) -> bool:
        return self.path.is_file()

    def is_folder(self) -> bool:
        return self.path.is_dir()

    def exists(self) -> bool:
        return self.path.exists()

    def files(self) -> list[str]:
        return [entry.name for entry in self.path.iterdir() if not entry.is_dir()]

    def holds(self, other: Place) -> bool:
        return isinstance(other, LocalPlace) and other.address.startswith(
            f"{self.address.rstrip('/')}/"
        )

    @property
    def address(self) -> str:
        return str(self.path)

    def aliases(self) -> list[Place]:
        return [LocalPlace(path) for path in (self.link, self.path) if path]

    def beside(self, names: Sequence[str]) -> list[str]:
        folder = self.path.parent
        # Unlike `Path.is_file`, this does not raise for a name that is too long.
        return [name for name in names if os.path.isfile(f"{folder}/{name}")]  # noqa: PTH113

    def stamps(self) -> Iterator[Stamp]:
        pending, seen = [("", str(self.path))], set()
        while pending:
            name, path = pending.pop()
            found = os.stat(path)  # noqa: PTH116
            if not stat.S_ISDIR(found.st_mode):
                yield Stamp(name, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
            elif (found.st_dev, found.st_ino) not in seen:
                seen.add((found.st_dev, found.st_ino))
                with os.scandir(path) as entries:
                    usable = (entry for entry in entries if entry.is_file() or entry.is_dir())
                    pending += [(f"{name}/{entry.name}", entry.path) for entry in usable]

    def create(self, data: bytes) -> bool:
        try:
            with self.path.open("xb") as file:
                file.write(data)
        except FileExistsError:
            return False
        return True

    def open(self) -> Blob:
        return LocalBlob(self.path)

    def zarr_store(self, *, read_only: bool) -> Any:
        from zarr.storage import LocalStore

        return LocalStore(self.path, read_only=read_only)

    def take(self, other: Place) -> None:
        assert isinstance(other, LocalPlace)
        other.path.replace(self.path)
        sync([self.path.parent])

    def remove(self) -> None:
        if self.is_folder():
            shutil.rmtree(self.path)
        else:
            self.path.unlink(missing_ok=True)
