"""Any stored array as a source of boxes."""

import math
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from haloband.planner.errors import JobError, RefusedError
from haloband.planner.image import Array, Box, Image, Storage, infer_axes
from haloband.planner.options import Options
from haloband.workers.formats import buffers, table
from haloband.workers.formats.carry import WASTE, Carry
from haloband.workers.formats.faults import explained
from haloband.workers.formats.gdal.names import SideFiles
from haloband.workers.formats.meaning import Meaning
from haloband.workers.formats.places import LocalPlace, Place, Stamp
from haloband.workers.formats.samples import NAN, interpret
from haloband.workers.formats.stored import Stored, locate_box, long_axes, to_box

MAX_EXTENT = 1 << 31
MAX_SAMPLES = 1 << 44
NETWORK_RATE = 3e8

Opener = Callable[[ExitStack], Stored]
"""Opens an array whose axes are known, leaving on the stack what must be closed."""


@dataclass(frozen=True, eq=False)
class StoredSource:
    """Can be pickled if `opener` can."""

    opener: Opener
    subject: str
    """What messages call it."""
    image: Image
    storage: Storage
    meaning: Meaning
    own_dtype: np.dtype[Any]
    """What `dtype="same"` means. Masks are read as floats, but that is not the file's type."""
    name: str = ""
    """Which of the file's images this is."""
    format: str = ""
    others: bool = False
    """Whether the file holds other images too, overviews aside."""
    revision: int = 0
    sides: SideFiles = field(default_factory=dict)
    """Found once, so that every reader and the job's key go by the same ones."""

    def dtype_for(self, option: str | None) -> str | None:
        """The `dtype` option, as `make_recipe` should take it for this source."""
        masked = option == "same" and self.own_dtype != self.image.dtype
        return self.own_dtype.name if masked else option

    def reader(self) -> "StoredReader":
        return StoredReader(self)


class StoredReader:
    def __init__(self, source: StoredSource) -> None:
        self._source = source
        with explained(JobError, "read", source.subject), ExitStack() as stack:
            self._stored = source.opener(stack)
            if (self._stored.shape, self._stored.dtype) != (source.image.shape, source.image.dtype):
                raise ValueError("it has changed since the job was planned")
            self._stack = stack.pop_all()
        self.read: Callable[[Box], Array] = self._fetch
        chunk, remote = source.storage.chunk, self._stored.remote
        if chunk[0] > 1 or chunk[1] >= source.image.width or remote:
            carry = Carry(self._fetch, source.image, chunk, ahead=remote)
            self._stack.callback(carry.close)
            self.read = carry.read

    def _fetch(self, box: Box) -> Array:
        image = self._source.image
        spans = locate_box(image, box)
        with explained(JobError, "read", self._source.subject):
            return to_box(self._stored.read(tuple(spans[name] for name in image.axes)), image.axes)

    def close(self) -> None:
        self._stack.close()
        buffers.release()


class _Ajar:
    """Hands a file that was opened for planning to its first reader, unless it has changed.

    Opening a TIFF of thousands of pages, or a gzipped file, takes as long as reading it.
    """

    def __init__(
        self, reopen: Opener, read: Stored, place: Place, stamps: list[Stamp], stack: ExitStack
    ) -> None:
        self._reopen, self._place, self._stamps = reopen, place, stamps
        self._read: Stored | None = read
        self._unclaimed = weakref.finalize(self, ExitStack.close, stack.pop_all())

    def __call__(self, stack: ExitStack) -> Stored:
        if claimed := self._unclaimed.detach():
            read, self._read = self._read, None
            stack.enter_context(*claimed[2])
            if read and list(self._place.stamps()) == self._stamps:
                return read
        return self._reopen(stack)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self._reopen,)


def open_source(place: Place, options: Options, channels: int | None) -> StoredSource:
    """The image that `options` select. `channels` is what the pipeline's network takes, if any."""
    with explained(RefusedError, "read", place), ExitStack() as stack:
        name = table.identify(place)
        sides = table.FORMATS[name].side_files(place)
        is_plain = isinstance(place, LocalPlace) and place.is_file() and not sides
        stamps = list(place.stamps()) if is_plain else None
        stored = open_stored(name, place, options, stack, sides)
        opener: Opener = partial(_open_file, name, place, sides, options, channels)
        if stamps:
            opener = _Ajar(opener, as_read(stored, options, channels), place, stamps, stack)
        source = make_source(stored, options, channels, opener, str(place))
        return replace(source, format=name, others=stored.others, sides=sides)


def open_stored(
    name: str, place: Place, options: Options, stack: ExitStack, sides: SideFiles | None = None
) -> Stored:
    """The image that `options` select in a file of format `name`, as it is stored."""
    known = table.FORMATS[name]
    for selector in ("hdu", "series", "level"):
        if getattr(options, selector) and selector not in known.selectors:
            raise ValueError(f"{selector} does not apply to {name} files: leave it out")
    stored = known.open(place, options, stack, known.side_files(place) if sides is None else sides)
    if max(stored.shape, default=0) > MAX_EXTENT or math.prod(stored.shape) > MAX_SAMPLES:
        raise ValueError(
            f"it claims shape {stored.shape}, past the limit of {MAX_EXTENT} along an axis "
            f"and {MAX_SAMPLES} samples in all"
        )
    if isinstance(place, LocalPlace):
        return stored
    return replace(stored, remote=True, rate=min(stored.rate, NETWORK_RATE))


def _open_file(
    name: str,
    place: Place,
    sides: SideFiles,
    options: Options,
    channels: int | None,
    stack: ExitStack,
) -> Stored:
    return as_read(open_stored(name, place, options, stack, sides), options, channels)


def as_read(stored: Stored, options: Options, channels: int | None) -> Stored:
    """`stored` under the job's axes and nodata, with its samples interpreted."""
    if options.nodata == "none":
        # GDAL calls the last of any four bytes alpha, even if it is infrared.
        stored = replace(
            stored, nodata=None, mask=None, meaning=replace(stored.meaning, alpha=None)
        )
    elif options.nodata is not None:
        stored = replace(stored, nodata=options.nodata)
    elif stored.nodata is None and stored.nan_is_missing and stored.dtype.kind in "fc":
        stored = replace(stored, nodata=NAN)
    return interpret(_with_axes(stored, options.axes, channels), options.channels)


def _with_axes(stored: Stored, given: str | None, channels: int | None) -> Stored:
    own = stored.axes
    if given is None:
        if own and "Z" in own and stored.shape[own.index("Z")] > 1:
            raise RefusedError(
                f"the image has a Z axis of {stored.shape[own.index('Z')]} planes and haloband is "
                f"2-D: set axes to {own!r} to work on each plane alone"
            )
        given = own or infer_axes(stored.shape, channels)
    if stored.palette is not None:
        given = given.removesuffix("C")
    Image(stored.shape, given, stored.dtype)
    meaning = stored.meaning
    if own and own != given:
        renamed = dict(zip(own, given, strict=True))
        scales = {renamed[axis]: scale for axis, scale in meaning.scales.items() if axis in renamed}
        meaning = replace(meaning, scales=scales)
        if own.find("C") != given.find("C"):
            if stored.scaling and len(stored.scaling[0]) > 1:
                raise ValueError(f"each channel has its own scale: keep C where it is in {own!r}")
            meaning = replace(meaning, channels=(), color=None, alpha=None, profile=None)
        if [own.find(name) for name in "YX"] != [given.find(name) for name in "YX"]:
            meaning = replace(meaning, geo=None, header=None, dpi=None)
    return replace(stored, axes=given, meaning=meaning)


def make_source(
    stored: Stored, options: Options, channels: int | None, opener: Opener, subject: str
) -> StoredSource:
    """A source for `stored`. `opener` must give what `as_read` gives for it."""
    read = as_read(stored, options, channels)
    own = stored.dtype if stored.palette is None else stored.palette.dtype
    return describe(read, opener, subject, read.dtype if stored.scaling else own)


def describe(read: Stored, opener: Opener, subject: str, own: np.dtype[Any]) -> StoredSource:
    assert read.axes
    image = Image(read.shape, read.axes, read.dtype, read.nodata)
    sizes = dict(zip(read.axes, map(min, read.chunks, read.shape), strict=True))
    chunk = (sizes["Y"], sizes["X"])
    carried = chunk[0] < image.height and (chunk[0] > 1 or chunk[1] >= image.width or read.remote)
    long = long_axes(image)
    storage = Storage(
        chunk,
        copies=read.copies + carried * (WASTE + 2 * read.remote),
        resident=read.scratch,
        rate=read.rate,
        gathers=carried,
        depth=sizes[long[-1]] if long else 1,
    )
    return StoredSource(
        opener, subject, image, storage, read.meaning, own, read.name, revision=read.revision
    )
