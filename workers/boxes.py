"""Finding boxes among many."""

import numpy as np

from haloband.planner.image import Array, Box


def meeting(edges: Array, box: Box) -> list[int]:
    """Which of `edges`, an array of boxes with shape (count, 3, 2), share a pixel with `box`."""
    starts, stops = np.array(box).T
    meets = (edges[..., 0] < stops) & (edges[..., 1] > starts)
    found: list[int] = np.flatnonzero(meets.all(axis=1)).tolist()
    return found
