"""The parts of a result that an earlier attempt wrote. Its strips need not be this one's."""

from collections.abc import Iterator, Mapping

from haloband.planner.image import Box
from haloband.planner.ranges import Span
from haloband.workers.boxes import edges_of, joined, meeting


class Kept:
    def __init__(self, clipped: Mapping[Box, int]) -> None:
        """Takes the samples that were clipped in each written box."""
        self._clipped = clipped
        # A count cannot be split, so a box that has one is kept only as it is.
        self._runs = joined(box for box, count in clipped.items() if not count)
        self._edges = edges_of(self._runs)

    def __bool__(self) -> bool:
        return bool(self._clipped)

    def clipped(self, box: Box) -> int | None:
        """The samples clipped in `box`; None if any of it has yet to be written."""
        if box in self._clipped:
            return self._clipped[box]
        missing = [box]
        for index in meeting(self._edges, box):
            missing = [part for whole in missing for part in _without(whole, self._runs[index])]
        return None if missing else 0


def _without(box: Box, hole: Box) -> Iterator[Box]:
    if not all(span.overlap(cut).size for span, cut in zip(box, hole, strict=True)):
        yield box
        return
    rest = list(box)
    for axis, (span, cut) in enumerate(zip(box, hole, strict=True)):
        for side in (Span(span.start, cut.start), Span(cut.stop, span.stop)):
            if side.size:
                yield Box._make([*rest[:axis], side, *rest[axis + 1 :]])
        rest[axis] = span.overlap(cut)
