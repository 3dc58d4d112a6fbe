"""Covering planes sample by sample, for leaves that count: `leaf(planes, tallies, a, b)`.

`planes` is an `abi.PLANES`. Each frame and channel has a run of `tallies`, which start at zero.
"""

from collections.abc import Callable

import numpy as np
from numba.extending import register_jitable

from haloband.workers.cpu import abi
from haloband.workers.cpu.abi import Variant
from haloband.workers.cpu.leaves.emitter import Leaf, numbers_at, record_at

planes_at = record_at(abi.PLANES)


def tally(variant: Variant, body: Callable[[int, int, int, int, int], None]) -> Leaf:
    """`body` takes a sample's bits as a signed integer, its plane's number, and the arguments."""
    bits_at = numbers_at(f"i{np.dtype(variant.dtype).itemsize}")
    # Numba's own inlining drops stores through a pointer that is not used again.
    count = register_jitable(body)

    def leaf(at: int, tallies: int, a: int, b: int) -> None:
        planes = planes_at(at)
        channels, columns, pitch = planes.channels, planes.columns, planes.column_pitch
        for frame in range(planes.frames):
            for y in range(planes.rows):
                row = planes.address + frame * planes.frame_pitch + y * planes.row_pitch
                for channel in range(channels):
                    start = row + channel * planes.channel_pitch
                    for x in range(columns):
                        bits = np.int64(bits_at(start + x * pitch)[0])
                        count(bits, frame * channels + channel, tallies, a, b)

    return leaf
