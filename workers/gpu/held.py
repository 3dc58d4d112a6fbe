"""How tensors lie in a card's memory."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from haloband.planner.gpu.memory import ROW_MULTIPLE, tensor_bytes
from haloband.planner.image import Array
from haloband.planner.ranges import ceil_to
from haloband.workers.gpu.card import NUMPY_TYPES
from haloband.workers.gpu.relay import Lines


class Held(NamedTuple):
    """A window or a result. All but the first four are for one that crosses the bus."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    pitches: tuple[int, ...]
    residue: int = 0
    size: int = 0
    """Bytes."""
    order: tuple[int, ...] = ()
    """Of its axes, from the outermost."""
    pitch: int = 0
    """Bytes from one line to the next. A line is the columns, with the axes inside them."""

    def sent(self, pieces: Sequence[Array]) -> list[Lines]:
        """A window's pieces, as they go up."""
        frames, channels, rows, columns = self.shape
        pieces = [piece[:frames, :channels, :rows, :columns] for piece in pieces]
        joined = len(pieces) > 1 and (self.pitches[2] < max(self.pitches) or rows == 1)
        found, start = [], 0
        for piece in [np.concatenate(pieces, 2)[:, :, :rows]] if joined else pieces:
            lines = self._lines(piece, np.ascontiguousarray)
            found.append(lines._replace(start=start, copied=joined or lines.copied))
            start += piece.shape[2] * self.pitches[2] * self.dtype.itemsize
        return found

    def fetched(self, out: Array) -> Lines:
        """Where a result comes down to."""
        return self._lines(out, lambda array, dtype: np.empty(array.shape, dtype))

    def _lines(self, array: Array, stand_in: Callable[[Array, np.dtype[Any]], Array]) -> Lines:
        array, outer = array.transpose(self.order), self.order.index(3)
        if array.dtype == self.dtype and array[(0,) * outer].flags.c_contiguous:
            return Lines(array, outer, self.pitch)
        return Lines(stand_in(array, self.dtype), outer, self.pitch, copied=True)


def held_as(array: Any, rows: int, *, written: bool = False) -> Held:
    """For `rows` of arrays like this one."""
    if not isinstance(array, torch.Tensor):
        return _crossing(array.dtype, array.shape, array.strides, rows, written)
    shape = (*array.shape[:2], rows, array.shape[3])
    pitches = (pitch * (length > 1) for pitch, length in zip(array.stride(), shape, strict=True))
    return Held(NUMPY_TYPES[array.dtype], shape, tuple(pitches), array.data_ptr() % 16)


@functools.lru_cache(256)
def _crossing(
    dtype: np.dtype[Any], own: tuple[int, ...], strides: tuple[int, ...], rows: int, written: bool
) -> Held:
    """It keeps the order of its axes, and so copies fast."""
    shape = (*own[:2], rows, own[3])
    if not written:
        # What is the same all along an axis crosses once.
        lengths = zip(shape, own, strides, strict=True)
        shape = tuple(1 if length > 1 and not stride else n for n, length, stride in lengths)
    order = tuple(sorted(range(4), key=lambda axis: (shape[axis] > 1, -abs(strides[axis]))))
    column = dtype.itemsize * math.prod(shape[axis] for axis in order[order.index(3) + 1 :])
    size, pitch = tensor_bytes(shape, dtype.itemsize), ceil_to(shape[3], ROW_MULTIPLE) * column
    return Held(dtype.newbyteorder("="), shape, packed(shape, order), 0, size, order, pitch)


def packed(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """The pitches of a tensor whose axes lie in `order`, and whose rows are aligned."""
    pitches, pitch = [0] * 4, 1
    for axis in reversed(order):
        pitches[axis] = pitch * (shape[axis] > 1)
        pitch *= ceil_to(shape[axis], ROW_MULTIPLE) if axis == 3 else shape[axis]
    return tuple(pitches)
