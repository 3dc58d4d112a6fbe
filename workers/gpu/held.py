"""How tensors lie in a card's memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from haloband.planner.gpu.memory import ROW_MULTIPLE, tensor_bytes
from haloband.planner.image import Array
from haloband.planner.ranges import ceil_to
from haloband.workers.gpu.card import NUMPY_TYPES


class Held(NamedTuple):
    """A window or a result."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    pitches: tuple[int, ...]
    residue: int = 0
    size: int = 0
    """Bytes that cross the bus; none if it is on the card already."""

    def within(self, buffer: Array, offset: int) -> Array:
        strides = [pitch * self.dtype.itemsize for pitch in self.pitches]
        return np.ndarray(self.shape, self.dtype, buffer, offset, strides)


def held_as(array: Any, rows: int, *, written: bool = False) -> Held:
    """For `rows` of arrays like this one. Those on the host keep their order, and copy fast."""
    shape = (*array.shape[:2], rows, array.shape[3])
    if isinstance(array, torch.Tensor):
        pitches = (
            pitch * (length > 1) for pitch, length in zip(array.stride(), shape, strict=True)
        )
        return Held(NUMPY_TYPES[array.dtype], shape, tuple(pitches), array.data_ptr() % 16)
    strides = [abs(stride) for stride in array.strides]
    if not written:
        # What is the same all along an axis crosses once.
        lengths = zip(shape, array.shape, strides, strict=True)
        shape = tuple(1 if own > 1 and not stride else n for n, own, stride in lengths)
    order = sorted(range(4), key=lambda axis: (shape[axis] > 1, -strides[axis]))
    dtype = array.dtype.newbyteorder("=")
    return Held(dtype, shape, packed(shape, order), 0, tensor_bytes(shape, dtype.itemsize))


def packed(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """The pitches of a tensor whose axes lie in `order`, and whose rows are aligned."""
    pitches, pitch = [0] * 4, 1
    for axis in reversed(order):
        pitches[axis] = pitch * (shape[axis] > 1)
        pitch *= ceil_to(shape[axis], ROW_MULTIPLE) if axis == 3 else shape[axis]
    return tuple(pitches)
