"""What the planner knows of an image: its shape, axes and type, and how it is held."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from haloband.planner.errors import RefusedError
from haloband.planner.ranges import Span

Array = NDArray[Any]


class Box(NamedTuple):
    """Every channel of a rectangle, in a run of frames.

    Frames count through the batch axes in C order, and a run stays inside the last batch axis that
    is longer than one. The pixels of a box travel as (frames, channels, rows, columns), with any
    strides.
    """

    frames: Span
    rows: Span
    columns: Span


@dataclass(frozen=True)
class Image:
    """An image without its pixels. Axes other than C, Y and X are a batch of frames."""

    shape: tuple[int, ...]
    axes: str
    dtype: np.dtype[Any]
    nodata: float | None = None
    """The value of missing samples. When it is set, NaN is missing too."""

    def __post_init__(self) -> None:
        axes, shape = self.axes, self.shape
        if len(axes) != len(shape) or len(set(axes)) != len(axes) or not {"Y", "X"} <= set(axes):
            raise RefusedError(
                f"axes {axes!r} do not fit shape {shape}: "
                "give one distinct letter for each axis, Y and X among them"
            )
        if 0 in shape:
            raise RefusedError(f"the image is empty: its shape is {shape}")
        widest = {"b": 1, "u": 8, "i": 8, "f": 8, "c": 16}.get(self.dtype.kind, 0)
        if not 0 < self.dtype.itemsize <= widest:
            raise RefusedError(
                f"samples of type {self.dtype} are not supported: "
                "convert them to a boolean, integer, float or complex type of up to 64 bits"
            )

    @cached_property
    def channels(self) -> int:
        return self.shape[self.axes.index("C")] if "C" in self.axes else 1

    @cached_property
    def height(self) -> int:
        return self.shape[self.axes.index("Y")]

    @cached_property
    def width(self) -> int:
        return self.shape[self.axes.index("X")]

    @cached_property
    def batch(self) -> tuple[int, ...]:
        """The lengths of the batch axes that are longer than one; (1,) if there is none."""
        return tuple(self.shape[axis] for axis in self._batch_axes if self.shape[axis] > 1) or (1,)

    @cached_property
    def frames(self) -> int:
        return math.prod(self.batch)

    @cached_property
    def interleaved(self) -> bool:
        """Whether the channels of a pixel lie side by side."""
        return self.channels > 1 and self.axes.index("C") > self.axes.index("X")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @cached_property
    def _batch_axes(self) -> list[int]:
        return [axis for axis, name in enumerate(self.axes) if name not in "CYX"]

    @cached_property
    def _order(self) -> tuple[int, ...]:
        return (*self._batch_axes, *(self.axes.index(name) for name in "CYX" if name in self.axes))

    def arrange(self, array: Array, permute: Callable[..., Any] = np.transpose) -> Array:
        """A view of the whole image as (*batch, channels, rows, columns)."""
        shape = (*self.batch, self.channels, self.height, self.width)
        arranged: Array = permute(array, self._order).reshape(shape)
        return arranged

    def select(self, box: Box) -> tuple[int | slice, ...]:
        """The index of `box` in an array from `arrange`."""
        outer, first = divmod(box.frames.start, self.batch[-1])
        lead = map(int, np.unravel_index(outer, self.batch[:-1])) if len(self.batch) > 1 else ()
        frames = slice(first, first + box.frames.size)
        return (*lead, frames, slice(None), slice(*box.rows), slice(*box.columns))


@dataclass(frozen=True)
class Storage:
    """What it costs to read or write an image where it is held."""

    chunk: tuple[int, int] = (1, 1)
    """Rows and columns that are decoded or encoded together. A strip holds whole target chunks."""
    copies: float = 1.0
    """Peak memory while a box is read or written, over the bytes of its chunks; 0 for a view."""
    resident: int = 0
    """Bytes held for the whole job, such as an image that can only be decoded whole."""
    rate: float = 2e9
    """Bytes of pixels that one core reads or writes in a second."""
    gathers: bool = False
    """Whether a window is one more copy, gathered from chunks that are kept for the next strip."""
    depth: int = 1
    """Frames that are decoded or encoded together. A strip holds a multiple of a target's."""
    on_card: bool = False
    """Whether it is an array in a GPU's memory."""


IN_MEMORY = Storage(copies=0.0, rate=12e9)
ON_CARD = Storage(copies=0.0, rate=2e12, on_card=True)


def is_on_card(array: Any) -> bool:
    """Whether it is in a GPU's memory, by DLPack's numbers for plain and managed CUDA memory."""
    if type(array) is np.ndarray or not hasattr(array, "__dlpack_device__"):
        return False
    return bool(getattr(array, "is_cuda", False) or array.__dlpack_device__()[0] in (2, 13))


def on_host(value: Any) -> Any:
    """A copy of an array that is on a GPU; anything else as it is."""
    if not is_on_card(value):
        return value
    return np.from_dlpack(value.detach() if hasattr(value, "detach") else value, device="cpu")


def infer_axes(shape: tuple[int, ...], channels: int | None, *, planar: bool = False) -> str:
    """The axes of a bare array.

    `channels` is what a network in the pipeline takes; None for filters. `planar` is the rule of
    `conv2d`, where channels always come first.
    """
    if len(shape) == 2:
        return "YX"
    if channels is None:
        if len(shape) == 3 and shape[2] in (3, 4) and min(shape[:2]) > 4:
            return "YXC"
    elif len(shape) == 4:
        return "NCYX"
    elif len(shape) == 3:
        if planar or shape[0] == channels != shape[2]:
            return "CYX"
        if shape[2] == channels != shape[0]:
            return "YXC"
    if len(shape) < 2:
        raise RefusedError(f"an image needs two axes or more, Y and X; this has shape {shape}")
    wanted = f" for a network that takes {channels} channels" if channels else ""
    example = "'CYX' or 'YXC'" if len(shape) == 3 else repr("TCZYX"[-len(shape) :])
    raise RefusedError(
        f"cannot tell the axes of shape {shape}{wanted}: name them with axes, such as {example}"
    )
