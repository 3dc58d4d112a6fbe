"""Memory for machine code to work in."""

from typing import Any

import numpy as np

from haloband.planner.image import Array


def aligned(count: int, dtype: Any = np.uint8) -> Array:
    """An uninitialised array that starts on a cache line."""
    size = count * np.dtype(dtype).itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    array: Array = raw[start : start + size].view(dtype)
    return array
