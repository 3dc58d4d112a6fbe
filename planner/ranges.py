"""The range algebra: which input range does an output range need?

Halos, windows, column blocks and rings all come from composing `Reach.needs`. Its bounds may be
arrays, so that one pass over a graph answers for every step of a strip, or every column block.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Border = Literal["reflect", "mirror", "nearest", "wrap", "constant"]
Axis = Literal[0, 1]
ROWS: Axis = 0
COLUMNS: Axis = 1
AXES = (ROWS, COLUMNS)


class Span(NamedTuple):
    """The half-open range from `start` to `stop`."""

    start: int
    stop: int

    @property
    def size(self) -> int:
        return max(self.stop - self.start, 0)

    def overlap(self, other: "Span") -> "Span":
        return Span(max(self.start, other.start), min(self.stop, other.stop))

    def slice(self, origin: int = 0) -> slice:
        """Selects this range from an array whose first index is `origin`."""
        return slice(self.start - origin, self.stop - origin)

    def cuts(self, size: int) -> Iterator["Span"]:
        """Pieces of `size`; the last may be shorter."""
        for start in range(self.start, self.stop, size):
            yield Span(start, min(start + size, self.stop))

    def wrapped(self, length: int) -> list["Span"]:
        """The parts of an axis that this range covers when the axis repeats."""
        if self.size >= length:
            return [Span(0, length)]
        start = self.start % length
        stop = start + self.size
        parts = [Span(0, stop - length), Span(start, min(stop, length))]
        return [part for part in parts if part.size]


class Spans(NamedTuple):
    """One range or an array of them. Those with `stop <= start` are empty."""

    start: Any
    stop: Any

    @property
    def empty(self) -> Any:
        return self.stop <= self.start

    def hull(self, other: "Spans") -> "Spans":
        """The shortest ranges that hold both."""
        mine, theirs = self.empty, other.empty
        start, stop = np.minimum(self.start, other.start), np.maximum(self.stop, other.stop)
        return Spans(
            np.where(mine, other.start, np.where(theirs, self.start, start)),
            np.where(mine, other.stop, np.where(theirs, self.stop, stop)),
        )

    def one(self) -> Span:
        return Span(int(self.start), int(self.stop))


def merged(spans: Iterable[Span]) -> list[Span]:
    """The same samples in as few ranges as possible, in order."""
    runs: list[Span] = []
    for span in sorted(span for span in spans if span.size):
        if runs and span.start <= runs[-1].stop:
            runs[-1] = Span(runs[-1].start, max(runs[-1].stop, span.stop))
        else:
            runs.append(span)
    return runs


def ceil_to(value: Any, multiple: int) -> Any:
    return -(-value // multiple) * multiple


def fold(index: Any, length: int, border: Border) -> NDArray[np.int64]:
    """The samples that stand at `index` on an extended axis; -1 where it is the constant."""
    folded: NDArray[np.int64]
    if border == "constant":
        folded = np.where((index >= 0) & (index < length), index, -1)
    elif border == "nearest" or length == 1:
        folded = np.minimum(np.maximum(index, 0), length - 1)
    elif border == "wrap":
        folded = index % length
    else:
        repeated = int(border == "reflect")
        period = 2 * (length - 1 + repeated)
        index = index % period
        folded = np.minimum(index, period - repeated - index)
    return folded


@dataclass(frozen=True)
class Reach:
    """How an operation reads one axis of one input.

    Output `i` reads `size` samples from `(i * step + offset) // per`.
    """

    size: int = 1
    step: int = 1
    offset: int = 0
    per: int = 1
    tile: int = 1
    """Outputs are computed this many at a time, and each depends on its whole tile."""
    phase: int = 0
    """The first tile starts this far before output 0."""
    border: Border | None = None
    """How the input continues past its ends, if reads go there."""
    within: Span | None = None
    """The only outputs that read this input."""

    def tiles(self, outputs: Spans) -> Spans:
        """`outputs` rounded out to whole tiles."""
        if self.tile == 1:
            return outputs
        start = outputs.start - (outputs.start + self.phase) % self.tile
        return Spans(start, ceil_to(outputs.stop + self.phase, self.tile) - self.phase)

    def reads(self, outputs: Spans) -> Spans:
        """What `outputs` would read from an input with no ends."""
        start, stop = self.tiles(outputs)
        first, last = start * self.step + self.offset, (stop - 1) * self.step + self.offset
        return Spans(first // self.per, last // self.per + self.size)

    def needs(self, outputs: Spans, length: int) -> Spans:
        """The range of an input of `length` samples that `outputs` depend on.

        Under `wrap` it may pass the ends; `Span.wrapped` gives the true parts.
        """
        if self is SAME:
            return outputs
        if self.within:
            start, stop = self.within
            outputs = Spans(np.maximum(outputs.start, start), np.minimum(outputs.stop, stop))
        start, stop = self.reads(outputs)
        if self.border == "constant":
            start, stop = np.maximum(start, 0), np.minimum(stop, length)
        elif self.border not in (None, "wrap"):
            start, stop = self._folded(start, stop, length)
        return Spans(start, np.where(outputs.empty, start, stop))

    def _folded(self, start: Any, stop: Any, length: int) -> tuple[Any, Any]:
        """The hull of a folded range: its ends, and any turning point between them."""
        assert self.border
        first, last = fold(start, length, self.border), fold(stop - 1, length, self.border)
        low, high = np.minimum(first, last), np.maximum(first, last)
        if self.border != "nearest" and length > 1:
            period = 2 * (length - (self.border == "mirror"))
            low = np.where(-start % period < stop - start, 0, low)
            high = np.where((length - 1 - start) % period < stop - start, length - 1, high)
        return low, high + 1


SAME = Reach()
"""Each output reads the sample at its own position."""
