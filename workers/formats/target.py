"""What the targets of all formats share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from haloband.planner.errors import JobError, RefusedError
from haloband.planner.image import Array, Box, Image, Storage
from haloband.planner.options import Options
from haloband.workers.formats import buffers
from haloband.workers.formats.faults import explained
from haloband.workers.formats.meaning import Meaning
from haloband.workers.formats.places import Place
from haloband.workers.formats.staging import Staging
from haloband.workers.formats.stored import (
    Index,
    Stored,
    from_box,
    locate_box,
    shape_in,
    shape_of,
    to_box,
)

SMALLEST_LEVEL = 256
"""Overviews are added until one is no larger than this."""
CHUNK_BYTES = 4 << 20
"""By default, chunks of many channels shrink to about this."""
BUFFER_COPIES = 1.25
"""A strip's buffer, with room for blocks that are a little larger than what they hold."""
MAX_CHUNK_BYTES = 1 << 30
MAX_CHUNKS = 1 << 26
BEST_RATIO = 1000
"""No image worth filtering compresses further."""


@dataclass(frozen=True)
class Request:
    """A result to be written."""

    place: Place
    format: str
    image: Image
    meaning: Meaning
    options: Options

    def refusal(self, cause: str) -> RefusedError:
        return RefusedError(f"cannot write {str(self.place)!r} as {self.format}: {cause}")

    def require_dtype(self, names: Collection[str]) -> None:
        if self.image.dtype.name not in names:
            raise self.refusal(
                f"it holds no {self.image.dtype.name} samples; "
                f"set dtype to one of {', '.join(names)}, or write TIFF"
            )

    def codec(self, levels: Mapping[str, range]) -> tuple[str, int | None]:
        """The codec and level asked for, among `levels`, whose first is the default."""
        name, _, level = (self.options.compression or next(iter(levels))).partition(":")
        if name not in levels:
            raise self.refusal(f"compression {name!r} is not one of {', '.join(levels)}")
        if level and not (level.isdecimal() and int(level) in levels[name]):
            known = levels[name]
            takes = f"levels {known[0]} to {known[-1]}" if known else "no level"
            raise self.refusal(f"compression {name} takes {takes}")
        return name, int(level) if level else None

    def chunk(self, default: tuple[int, int], multiple: int = 1) -> tuple[int, int]:
        """Rows and columns of a chunk, no larger than the image needs."""
        image = self.image
        pixel = image.channels * image.dtype.itemsize
        rows, columns = self.options.chunks or default
        while not self.options.chunks and rows * columns * pixel > CHUNK_BYTES and rows > 32:
            rows, columns = -(-rows // 2), -(-columns // 2)
        if rows % multiple or columns % multiple:
            raise self.refusal(f"chunks must be multiples of {multiple}")
        rows = min(rows, -(-image.height // multiple) * multiple)
        columns = min(columns, -(-image.width // multiple) * multiple)
        if (
            rows * columns * image.dtype.itemsize * image.channels**image.interleaved
            > MAX_CHUNK_BYTES
        ):
            raise self.refusal("a chunk would be over 1GiB; set smaller chunks")
        if (
            image.frames * math.ceil(image.height / rows) * math.ceil(image.width / columns)
            > MAX_CHUNKS
        ):
            raise self.refusal(f"it would have over {MAX_CHUNKS} chunks; set larger chunks")
        return rows, columns

    def levels(self, *, wanted: bool) -> list[Image]:
        """The image and, if `wanted`, its overviews. `pyramid` gives even a small image one."""
        levels = [self.image]
        while wanted and max(levels[-1].height, levels[-1].width) > (
            1 if self.options.pyramid and len(levels) == 1 else SMALLEST_LEVEL
        ):
            last = levels[-1]
            sizes = zip(last.axes, last.shape, strict=True)
            shape = tuple(-(-size // 2) if name in "YX" else size for name, size in sizes)
            levels.append(replace(last, shape=shape))
        return levels


class Sink(ABC):
    """Stores parts of one level, in the file's axis order."""

    @abstractmethod
    def put(self, index: Index, pixels: Array) -> Any:
        """Returns the receipt."""

    @abstractmethod
    def sync(self) -> None:
        """Waits until every part put so far would survive a power cut."""

    @abstractmethod
    def close(self) -> None: ...


class FileTarget(ABC):
    """A result in some format. Subclasses refuse, when made, what the format cannot hold."""

    is_store: ClassVar[bool] = False
    axes: str
    """The image's axes in the file's order. Those of length one may be left out."""
    storage: Storage
    compressed = False
    is_draft = False
    """Whether `finish` encodes the parts into another file. Only a resume needs them synced."""

    def __init__(self, request: Request) -> None:
        self.request, options = request, request.options
        self.levels = [request.image]
        self.level = 0
        self.staging = Staging.of(
            request.place,
            is_store=self.is_store,
            overwrite=options.overwrite,
            scratch=options.scratch,
        )

    def shape(self, level: int = 0) -> tuple[int, ...]:
        """In the file's order."""
        return shape_in(self.levels[level], self.axes)

    def check(self) -> None:
        """Refuses a target that is in the way or has no room. Changes nothing."""
        size = sum(image.nbytes for image in self.levels)
        with explained(RefusedError, "write", self.request.place):
            self.staging.check(size // BEST_RATIO if self.compressed else size)

    def at(self, level: int) -> Self:
        """The target of one overview. It shares this one's receipts, and is published with it."""
        target = object.__new__(type(self))
        vars(target).update(vars(self), level=level)
        return target

    def prepare(self) -> None:
        with explained(JobError, "write", self.request.place):
            if self.level:
                self.settle()
            else:
                self.staging.create()
                self.begin()

    def writer(self) -> "FileWriter":
        with explained(JobError, "write", self.request.place):
            return FileWriter(self, self.sink())

    def accept(self, box: Box, receipt: Any) -> None:  # noqa: B027
        """Most formats find their parts by position."""

    def publish(self, ready: Callable[[], None] | None = None) -> None:
        """Calls `ready` once the whole result is staged, just before it appears."""
        with explained(JobError, "write", self.request.place):
            self.finish()
        if ready:
            ready()
        with explained(JobError, "write", self.request.place):
            self.staging.publish()

    def discard(self) -> None:
        with explained(JobError, "clean up after", self.request.place):
            self.staging.discard()

    @abstractmethod
    def begin(self) -> None:
        """Makes what sinks write into, inside the staging folder."""

    def can_resume(self, receipts: Iterable[Any]) -> bool:
        """Whether the parts with these receipts, perhaps from another version, still serve."""
        return True

    def resume(self) -> None:  # noqa: B027
        """Takes the place of `begin` when an earlier attempt's parts are still there."""

    @abstractmethod
    def sink(self) -> Sink: ...

    def finish(self) -> None:  # noqa: B027
        """Leaves the whole result, synced, at `staging.result`."""

    def settle(self) -> None:  # noqa: B027
        """Makes the levels written so far readable by `reopen`."""

    def reopen(self, stack: ExitStack) -> Stored:
        """This level as written, for the next to be made from."""
        raise NotImplementedError


class FileWriter:
    def __init__(self, target: FileTarget, sink: Sink) -> None:
        self._image, self._axes = target.levels[target.level], target.axes
        self._place, self._sink = target.request.place, sink
        self._is_draft, self._unsynced = target.is_draft, False

    def buffer(self, box: Box) -> Array:
        spans = locate_box(self._image, box)
        shape = shape_of(tuple(spans[name] for name in self._axes))
        return to_box(buffers.empty(shape, self._image.dtype), self._axes)

    def write(self, box: Box, pixels: Array) -> Any:
        spans = locate_box(self._image, box)
        index = tuple(spans[name] for name in self._axes)
        with explained(JobError, "write", self._place):
            receipt = self._sink.put(index, from_box(pixels, self._axes, spans))
        self._unsynced = True
        return receipt

    def sync(self) -> None:
        """Waits until every part written so far would survive a power cut."""
        self._unsynced = False
        with explained(JobError, "write", self._place):
            self._sink.sync()

    def close(self) -> None:
        try:
            if self._unsynced and not self._is_draft:
                self.sync()
        finally:
            self._sink.close()
            buffers.release()
