"""Tensors as leaves address them. Conversion of type rides on loads and stores."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from haloband.planner.graph import FLOAT32
from haloband.planner.ranges import Axis, Span
from haloband.workers.functions import integer_range, marked
from haloband.workers.gpu.leaves.code import INT32, INT64, Value
from haloband.workers.gpu.script import Address

BYTE = np.dtype(np.uint8)


class Run(NamedTuple):
    """The same samples, counted along a row in which each pixel has `depth` of them."""

    offsets: Value
    first: int
    """What `offsets` count from. A view that is aligned there moves whole vectors."""
    depth: int


class Place(NamedTuple):
    """Samples of a node, in its own coordinates. The parts broadcast to a tile."""

    frame: Value
    channel: Value
    y: Value
    x: Value
    mask: Value
    run: Run | None = None
    inside: tuple[Axis, ...] = ()
    """Along these axes, no sample is in any padding."""
    early: bool = False
    """Whether the samples are only wanted in the cache, for a later load."""


@dataclass(frozen=True, eq=False)
class View:
    address: Address
    """Of its first sample."""
    residue: int
    """Of that address, divided by 16."""
    dtype: np.dtype[Any]
    pitches: tuple[int, ...]
    """In samples: of frames, channels, rows and columns. Zero along an axis of length one."""
    rows: tuple[Span, ...]
    """One range, or two that are held with no gap between them."""
    columns: Span
    marker: float | None = None
    counter: Address | None = None
    """Of clipped samples."""

    @property
    def interleaved(self) -> bool:
        return self.pitches[1] == 1

    def holds_runs(self, depth: int) -> bool:
        return self.pitches[3] == depth and self.interleaved == (depth > 1)

    def vector(self, first: int, depth: int) -> int:
        """The most samples that move as one, in runs that start at `first`."""
        frame, channel, row, _ = self.pitches
        return self._common(self._origin + first, frame, row, channel * (depth == 1))

    def load(self, place: Place, dtype: np.dtype[Any]) -> Value:
        """Zero where masked, unless the view has a marker."""
        if place.early:
            self._pointer(place).prefetch()
            return place.x.code.full(0, dtype)
        raw = self._pointer(place).load(place.mask)
        value = (raw.compare("!=", 0) if self.dtype.kind == "b" else raw).to(dtype)
        if self.marker is None:
            return value
        return value.unless(raw.compare("==", self.marker), math.nan)

    def store(self, place: Place, value: Value) -> None:
        """Integers round to nearest and saturate. NaN becomes the marker, or else zero."""
        code = value.code
        if self.dtype.kind == "f":
            raw = (value.to(FLOAT32) if self.dtype.itemsize == 2 else value).to(self.dtype)
        else:
            raw = self._saturated(value)
            marker = None if self.marker is None else raw.like(self.marker)
            raw, clipped = marked(value, raw, self.dtype, marker)
            if self.counter:
                count = code.let(f"tl.sum({(clipped & place.mask).to(INT32)})", INT32)
                counter = code.pointer(self.counter, INT64)
                code.do(f"tl.atomic_add({counter}, {count.to(INT64)}, {count > 0}, 'relaxed')")
        self._pointer(place).store(raw, place.mask)

    def _saturated(self, value: Value) -> Value:
        low, high = integer_range(self.dtype)
        rounded = value.unless(value.is_nan(), 0).apply("rint")
        over = rounded >= high + 1
        return rounded.at_least(low).unless(over, 0).to(self._stored).unless(over, high)

    @property
    def _stored(self) -> np.dtype[Any]:
        return BYTE if self.dtype.kind == "b" else self.dtype

    @property
    def _origin(self) -> int:
        """Where row 0 and column 0 would be, in samples from the first."""
        return -self.rows[0].start * self.pitches[2] - self.columns.start * self.pitches[3]

    def _common(self, start: int, *pitches: int) -> int:
        size = self.dtype.itemsize
        return math.gcd(16 // size, self.residue // size + start, *pitches)

    def _pointer(self, place: Place) -> Value:
        code, size, (frame, channel, row, column) = place.x.code, self.dtype.itemsize, self.pitches
        run = place.run if place.run and self.holds_runs(place.run.depth) else None
        start = self._origin + (run.first if run else 0)
        unit = self._common(start, frame, row, column) if self.interleaved else 1
        unit = min(self.vector(run.first, run.depth), 4) if run else unit

        def times(index: Value, axis: int) -> Value:
            # The compiler sees from the last factor that every row is aligned.
            pitch = code.number((self, axis, unit), self.pitches[axis] // unit, INT64)
            return index.to(INT64) * (pitch * unit)

        y = place.y
        if len(self.rows) > 1:
            first, second = self.rows
            gap = code.number((self, "gap"), second.start - first.stop)
            y = y.where(y < code.number((self, "end"), first.stop), y - gap)
        address = self.address._replace(offset=self.address.offset + start * size)
        pointer = code.pointer(address, self._stored, unit * size).plus(times(place.frame, 0))
        if not self.interleaved:
            pointer = pointer.plus(times(place.channel, 1) if channel else place.channel * 0)
        pointer = pointer.plus(times(y, 2))
        if run:
            return pointer.plus(run.offsets)
        if (column == 1 or self.interleaved) and 0 < column * (self.columns.stop + 4096) < 1 << 31:
            pointer = pointer.plus(place.x * column)
        else:
            pointer = pointer.plus(times(place.x, 3))
        return pointer.plus(place.channel) if self.interleaved else pointer
