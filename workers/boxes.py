"""Finding boxes among many."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from haloband.planner.image import Array, Box
from haloband.planner.ranges import Span, merged


def meeting(edges: Array, box: Box) -> list[int]:
    """Which of `edges`, an array of boxes with shape (count, 3, 2), share a pixel with `box`."""
    starts, stops = np.array(box).T
    meets = (edges[..., 0] < stops) & (edges[..., 1] > starts)
    found: list[int] = np.flatnonzero(meets.all(axis=1)).tolist()
    return found


def edges_of(boxes: Sequence[Box]) -> Array:
    return np.array(boxes, np.int64).reshape(-1, 3, 2)


def joined(boxes: Iterable[Box]) -> list[Box]:
    """The same pixels, with boxes that lie one below the other made one."""
    rows: dict[tuple[Span, Span], list[Span]] = defaultdict(list)
    for box in boxes:
        rows[box.frames, box.columns].append(box.rows)
    return [Box(f, run, c) for (f, c), spans in rows.items() for run in merged(spans)]
