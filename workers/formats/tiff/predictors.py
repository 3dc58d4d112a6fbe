"""TIFF's predictors, on contiguous arrays of (..., columns, samples).

imagecodecs has the one for floats too, but takes several times as long over it.
"""

import sys
from typing import Any

import imagecodecs
import numpy as np

from haloband.planner.image import Array

NONE, INTEGERS, FLOATS = 1, 2, 3
_HIGH_FIRST = slice(None, None, -1 if sys.byteorder == "little" else 1)


def predicted(pixels: Array, predictor: int) -> Array:
    """What is compressed in place of `pixels`, with as many bytes in each row."""
    if predictor == NONE:
        return pixels
    columns, samples = pixels.shape[-2:]
    rows = pixels.reshape(-1, columns * samples)
    if predictor == FLOATS:
        parts = rows.view(np.uint8).reshape(*rows.shape, -1)[..., _HIGH_FIRST]
        rows = np.ascontiguousarray(parts.swapaxes(1, 2)).reshape(len(rows), -1)
    # Rows are taken as one run, which is faster, and then each one's start is put right.
    run, steps = rows.reshape(-1), np.empty_like(rows)
    np.subtract(run[samples:], run[:-samples], out=steps.reshape(-1)[samples:])
    steps[:, :samples] = rows[:, :samples]
    return steps.view(pixels.dtype).reshape(pixels.shape)


def restored(steps: Array, predictor: int) -> Array:
    """The inverse of `predicted`, which may change `steps`. They may be in either byte order."""
    if predictor == NONE:
        return steps
    native: np.dtype[Any] = steps.dtype.newbyteorder("=")
    columns, samples = steps.shape[-2:]
    if predictor == INTEGERS:
        return _summed(steps.astype(native, copy=False))
    size = native.itemsize
    planes = _summed(steps.view(np.uint8).reshape(-1, size * columns, samples))
    planes = planes.reshape(-1, size, columns * samples)
    parts = np.empty((len(planes), columns * samples, size), np.uint8)
    for byte in range(size):
        parts[..., _HIGH_FIRST][..., byte] = planes[:, byte]
    return parts.view(native).reshape(steps.shape)


def _summed(steps: Array) -> Array:
    summed: Array = imagecodecs.delta_decode(steps, axis=-2, out=steps)
    return summed
