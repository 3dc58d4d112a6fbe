"""Pixels on their way between processes, with their layout kept.

They travel as several values, each small enough to go with the reply. Through the object store,
two nodes that fetch from each other often stall for a second.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from haloband.planner.image import Array
from haloband.workers.cluster.work import INLINE_BYTES

Parcel = Sequence[Any]
"""The layout, then the parts."""
MOST_PARTS = 100
"""Ray sends at most 10 MiB with one reply."""


def part_count(nbytes: int) -> int:
    count = -(-nbytes // INLINE_BYTES)
    return count if count <= MOST_PARTS else 1


def pack(pixels: Array, parts: int) -> Parcel:
    order = np.argsort([-abs(stride) for stride in pixels.strides], kind="stable")
    packed = np.ascontiguousarray(pixels.transpose(order))
    layout = (packed.dtype.str, packed.shape, np.argsort(order).tolist())
    data = packed.reshape(-1).view(np.uint8)
    return [layout, *(part.tobytes() for part in np.array_split(data, parts))]


def unpack(parcel: Parcel) -> Array:
    (dtype, shape, order), *parts = parcel
    return np.frombuffer(b"".join(parts), dtype).reshape(shape).transpose(order)
