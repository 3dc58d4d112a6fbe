"""Pixels on their way between processes, with their layout kept."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from haloband.planner.image import Array
from haloband.workers.cluster.work import INLINE_BYTES

Parcel = Sequence[Any]
"""A layout, then parts that are each small enough to go with a reply.

Through the object store, two nodes that fetch from each other often stall for a second.
"""
MOST_PARTS = 100
"""Ray sends at most 10 MiB with one reply."""


class Packed(NamedTuple):
    """Pickling copies any array that is not in C order, and forgets how it was laid out."""

    data: Array
    order: list[int]

    @classmethod
    def of(cls, pixels: Array) -> Self:
        order = np.argsort([-abs(stride) for stride in pixels.strides], kind="stable")
        return cls(np.ascontiguousarray(pixels.transpose(order)), np.argsort(order).tolist())

    @property
    def pixels(self) -> Array:
        return self.data.transpose(self.order)


def part_count(nbytes: int) -> int:
    count = -(-nbytes // INLINE_BYTES)
    return count if count <= MOST_PARTS else 1


def pack(pixels: Array, parts: int) -> Parcel:
    data, order = Packed.of(pixels)
    pieces = np.array_split(data.reshape(-1).view(np.uint8), parts)
    return [(data.dtype.str, data.shape, order), *(piece.tobytes() for piece in pieces)]


def unpack(parcel: Parcel) -> Array:
    (dtype, shape, order), *parts = parcel
    return Packed(np.frombuffer(b"".join(parts), dtype).reshape(shape), order).pixels
