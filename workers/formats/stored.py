"""What a format's reader gives: an array as the file holds it, and how to interpret it."""

import itertools
import string
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from haloband.planner.image import Array, Box, Image
from haloband.planner.ranges import Span
from haloband.workers.formats.meaning import Meaning

Index = tuple[slice, ...]
"""A start and a stop for every axis, within its length."""
DIMENSIONS = {
    "Y": ("y", "lat", "latitude", "row", "rows", "height"),
    "X": ("x", "lon", "longitude", "col", "column", "columns", "width"),
    "C": ("c", "s", "band", "bands", "channel", "channels"),
    "Z": ("z", "depth"),
    "T": ("t", "time"),
}


@dataclass(frozen=True, eq=False)
class Stored:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[Index], Array]
    """Called from several threads at once."""
    chunks: tuple[int, ...]
    """The shape of what is decoded together."""
    axes: str | None = None
    """None if the file does not say."""
    copies: float = 1.0
    """Peak memory of `read` over the bytes that it returns."""
    scratch: int = 0
    """Bytes that `read` needs whatever it returns."""
    rate: float = 2e9
    """Bytes that one core reads in a second."""
    remote: bool = False
    """Whether reads wait on a network."""
    name: str = ""
    """Which of the file's images this is."""
    contents: tuple[str, ...] = ()
    """A line for each image that the file holds."""
    others: bool = False
    """Whether there are others, overviews aside."""
    codec: str = "none"
    meaning: Meaning = field(default_factory=Meaning)
    nodata: float | None = None
    nan_is_missing: bool = False
    mask: Callable[[Index], Array] | None = None
    """True where samples are missing, in a shape that broadcasts to theirs."""
    white: int | None = None
    """The largest value, if zero stands for white."""
    palette: Array | None = None
    """The colour of each value."""
    scaling: tuple[Sequence[float], Sequence[float]] | None = None
    """Factors and offsets that give physical values: one, or one for each channel."""
    orientation: int = 1
    """As in EXIF."""
    revision: int = 0
    """Raised when such a file comes to give other pixels, so that older strips are not resumed."""


def distinct(axes: str) -> str:
    """`axes` with a spare letter in place of each repeat; the last use of a letter keeps it."""
    spare = (name for name in "NMLK" + string.ascii_uppercase if name not in axes + "CTZ")
    return "".join(next(spare) if name in axes[at + 1 :] else name for at, name in enumerate(axes))


def axes_of(names: Sequence[Any] | None) -> str | None:
    """The axes that dimension names stand for; None unless Y and X are among them."""

    def letter(name: str) -> str:
        known = (axis for axis, others in DIMENSIONS.items() if name in others)
        return next(known, name.upper() if len(name) == 1 and name.isalpha() else "N")

    axes = distinct("".join(letter(str(name).lower()) for name in names or ()))
    return axes if {"Y", "X"} <= set(axes) else None


def choose(kind: str, wanted: int | str | None, names: Sequence[str]) -> int:
    """The position of a series, level or channel that is given by number or by name."""
    if wanted is None:
        return 0
    if isinstance(wanted, int) and wanted < len(names):
        return wanted
    if isinstance(wanted, str) and wanted and wanted in names:
        return names.index(wanted)
    known = ", ".join(repr(name) for name in names[:12] if name)
    numbers = f"0 to {len(names) - 1}" if len(names) > 1 else "0"
    raise ValueError(f"it has no {kind} {wanted!r}: use {numbers}{known and ', or ' + known}")


def long_axes(image: Image) -> list[str]:
    """The axes that frames count through. A run of frames lies along the last."""
    sizes = zip(image.axes, image.shape, strict=True)
    return [name for name, size in sizes if name not in "CYX" and size > 1]


def locate_box(image: Image, box: Box) -> dict[str, slice]:
    """Where `box` lies along each of the image's axes."""
    lengths = dict(zip(image.axes, image.shape, strict=True))
    *outer, frames, _, rows, columns = image.select(box)
    spans = [at if isinstance(at, slice) else slice(at, at + 1) for at in (*outer, frames)]
    found = {name: slice(0, length) for name, length in lengths.items()}
    found.update(zip(long_axes(image), spans, strict=False))
    assert isinstance(rows, slice) and isinstance(columns, slice)  # noqa: PT018
    return {"C": slice(0, 1), **found, "Y": rows, "X": columns}


def _box_order(axes: str) -> list[int]:
    return sorted(range(len(axes)), key=lambda axis: "CYX".find(axes[axis]))


def to_box(array: Array, axes: str) -> Array:
    """A view of a box's pixels as (frames, channels, rows, columns)."""
    sizes = [array.shape[axes.index(name)] if name in axes else 1 for name in "CYX"]
    return array.transpose(_box_order(axes)).reshape(-1, *sizes)


def from_box(pixels: Array, axes: str, spans: Mapping[str, slice]) -> Array:
    """The inverse of `to_box`."""
    order = _box_order(axes)
    shape = [spans[axes[axis]].stop - spans[axes[axis]].start for axis in order]
    return pixels.reshape(shape).transpose(np.argsort(order))


def shape_of(index: Index) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in index)


def shape_in(image: Image, axes: str) -> tuple[int, ...]:
    """The image's lengths along `axes`, which may add or leave out those of length one."""
    lengths = dict(zip(image.axes, image.shape, strict=True))
    return tuple(lengths.get(name, 1) for name in axes)


def cells(index: Index, chunks: Sequence[int]) -> Iterator[tuple[tuple[int, ...], Index, Index]]:
    """Each chunk that `index` touches: its number by axis, and their overlap within each."""
    axes = []
    for span, size in zip(index, chunks, strict=True):
        found = []
        for number in range(span.start // size, -(-span.stop // size)):
            overlap = Span(span.start, span.stop).overlap(Span(number * size, (number + 1) * size))
            found.append((number, overlap.slice(number * size), overlap.slice(span.start)))
        axes.append(found)
    for along in itertools.product(*axes):
        numbers, inside, part = zip(*along, strict=True)
        yield numbers, inside, part


def swap(values: tuple[Any, ...], axis: int, value: Any) -> tuple[Any, ...]:
    return (*values[:axis], value, *values[axis + 1 :])


def microscopy_axes(image: Image) -> dict[str, str]:
    """Which of T, C, Z, Y and X each axis becomes; none if they do not suffice.

    Other axes of length one are left out.
    """
    names = {name: name for name in image.axes if name in "TCZYX"}
    spare = [name for name in "TZ" if name not in names]
    others = [
        n for n, size in zip(image.axes, image.shape, strict=True) if n not in names and size > 1
    ]
    return names | dict(zip(others, spare, strict=False)) if len(others) <= len(spare) else {}
