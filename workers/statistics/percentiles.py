"""Two percentiles of each channel, as `numpy.percentile` gives them.

Each lies between two samples. Small planes are sorted to find those four. Large ones are searched
a digit at a time, by keys that sort as the numbers do.
"""

import functools
import sys
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from haloband.planner.image import Array, on_host
from haloband.planner.layers.statistics import (
    BINS,
    DIGIT,
    SORTED_AT_ONCE,
    Percentiles,
    SortedPercentiles,
)
from haloband.workers.statistics.base import Found, Gatherer, tallied

SOUGHT = 4


class Search(NamedTuple):
    """For the four samples."""

    prefixes: list[int]
    """The leading bits of their keys."""
    ranks: list[int]
    """Among the samples with that prefix."""
    weights: list[float]
    """Of the upper neighbour of each percentile; NaN if the percentile is."""


@functools.lru_cache(256)
def _start(percents: tuple[float, float], skips_nan: bool, count: int, holes: int) -> Search:
    """Among `count` numbers and so many NaN."""
    places = [Fraction(percent) / 100 * max(count - 1, 0) for percent in percents]
    ranks = [rank for place in places for rank in (int(place), -int(-place // 1))]
    defined = count and (skips_nan or not holes)
    weights = [float(place % 1) if defined else np.nan for place in places]
    return Search([0] * SOUGHT, ranks, weights)


def _pixels(samples: Array, searches: list[Search]) -> Array:
    """By frame. `samples` are the four of each frame and channel, in the order of `searches`."""
    weights = np.reshape([search.weights for search in searches], (len(samples), -1, 2))
    with np.errstate(invalid="ignore"):
        lower, upper = samples[..., ::2].astype(float), samples[..., 1::2].astype(float)
        found: Array = lower + (upper - lower) * weights
    return found.swapaxes(1, 2).reshape(len(samples), -1)


class Sorting(Gatherer):
    """A part is the samples themselves. Those on a GPU stay there."""

    def part(self, samples: Array) -> Array:
        return samples.reshape(*samples.shape[:2], -1)

    def combined(self, a: Array, b: Array) -> Array:
        whole: Array = _library(a).concatenate([a, b], axis=2)
        return whole

    def concluded(self, whole: Array) -> list[Found]:
        op, planes = self.node.op, whole.reshape(-1, whole.shape[2])
        assert isinstance(op, SortedPercentiles)
        searches: list[Search] = []
        picked, size = [], planes.shape[1]
        for first in range(0, len(planes), step := SORTED_AT_ONCE // size):
            ordered = _sorted(planes[first : first + step])
            holes = (ordered != ordered).sum(1).tolist()
            searches += [_start(op.percents, op.skips_nan, size - count, count) for count in holes]
            ranks = np.array([search.ranks for search in searches[first:]])
            picked.append(on_host(ordered[np.arange(len(ranks))[:, None], ranks]))
            del ordered
        samples = np.concatenate(picked).reshape(*whole.shape[:2], SOUGHT)
        return list(map(Found, _pixels(samples, searches)))


def _sorted(planes: Any) -> Any:
    """With NaN last. A GPU would put one first if its sign bit were set."""
    if isinstance(planes, np.ndarray):
        # Unlike `np.sort`, this makes each plane one run of bytes.
        ordered = planes.copy()
        ordered.sort()
        return ordered
    return planes.where(planes == planes, np.nan).sort().values


def _library(array: Any) -> Any:
    """NumPy or PyTorch."""
    return sys.modules[type(array).__module__]


class Counting(Gatherer):
    """A part is as `leaves.histogram` makes it."""

    @property
    def op(self) -> Percentiles:
        assert isinstance(self.node.op, Percentiles)
        return self.node.op

    def part(self, samples: Array) -> Array:
        sought = [[search.prefixes for search in found.search] for found in self.earlier]
        prefixes = np.array(sought or np.zeros((*samples.shape[:2], 1)), np.int64)
        if not isinstance(samples, np.ndarray):
            from haloband.workers.gpu.histogram import histograms

            return histograms(samples, prefixes, self.op.settled)
        bins = (prefixes.shape[2], BINS)
        return tallied("histogram", samples, bins, prefixes.ctypes.data, self.op.settled)

    def combined(self, a: Array, b: Array) -> Array:
        whole: Array = a + b
        return whole

    def concluded(self, whole: Array) -> list[Found]:
        op, dtype, found = self.op, self.node.inputs[0].dtype, []
        for frame, channels in enumerate(whole):
            begun = (
                self.earlier[frame].search
                if self.earlier
                else [
                    _start(op.percents, op.skips_nan, int(counts[0, :-1].sum()), int(counts[0, -1]))
                    for counts in channels
                ]
            )
            searches = list(map(_narrowed, begun, channels))
            keys = np.array([[search.prefixes for search in searches]], f"u{dtype.itemsize}")
            keys = keys.view(f"i{dtype.itemsize}")
            bits = keys ^ ((~keys >> 8 * dtype.itemsize - 1) | np.iinfo(keys.dtype).min)
            found.append(Found(_pixels(bits.view(dtype), searches)[0], searches))
        return found


def _narrowed(search: Search, counts: Array) -> Search:
    ends = {p: counts[search.prefixes.index(p), :-1].cumsum() for p in set(search.prefixes)}
    prefixes, ranks = [], []
    for prefix, rank in zip(search.prefixes, search.ranks, strict=True):
        digit = min(int(np.searchsorted(ends[prefix], rank, "right")), (1 << DIGIT) - 1)
        prefixes.append(prefix << DIGIT | digit)
        ranks.append(rank - (int(ends[prefix][digit - 1]) if digit else 0))
    return Search(prefixes, ranks, search.weights)
