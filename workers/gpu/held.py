"""How tensors lie in a card's memory."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from haloband.planner.gpu.memory import ROW_MULTIPLE, tensor_bytes
from haloband.planner.ranges import ceil_to
from haloband.workers.gpu.card import NUMPY_TYPES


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
    line: int = 0
    """Bytes of the columns, with the axes inside them."""
    pitch: int = 0
    """Bytes from one such line to the next."""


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
    lines = shape[3] * column, ceil_to(shape[3], ROW_MULTIPLE) * column
    size = tensor_bytes(shape, dtype.itemsize)
    return Held(dtype.newbyteorder("="), shape, packed(shape, order), 0, size, order, *lines)


def packed(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """The pitches of a tensor whose axes lie in `order`, and whose rows are aligned."""
    pitches, pitch = [0] * 4, 1
    for axis in reversed(order):
        pitches[axis] = pitch * (shape[axis] > 1)
        pitch *= ceil_to(shape[axis], ROW_MULTIPLE) if axis == 3 else shape[axis]
    return tuple(pitches)
