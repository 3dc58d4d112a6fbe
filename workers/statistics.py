"""Gathering whole-image statistics. Parts combine exactly, so their order and number never show."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from haloband.planner.graph import Node
from haloband.planner.image import Array
from haloband.planner.layers.statistics import DIGIT, Percentiles, Total


class Found(NamedTuple):
    """A statistic of one frame."""

    pixel: Array
    search: Any = None
    """What the next pass of a search needs."""


Statistics = dict[tuple[int, int], Found]
"""By stage and frame."""


def part_of(node: Node, samples: Array, earlier: Found | None) -> Array:
    """What `samples`, one frame of a strip, add to the statistic `node`. Parts are `combined`."""
    channels = [channel.ravel() for channel in samples]
    if isinstance(node.op, Percentiles):
        return np.array(
            [
                _digit_counts(node.op, c, earlier and earlier.search[n])
                for n, c in enumerate(channels)
            ]
        )
    assert isinstance(node.op, Total)
    if node.op.function == "max":
        # Zeros of either sign are equal, and must not depend on which came first.
        return np.array([channel.max() + 0.0 for channel in channels], float)
    return np.array([_exact_sum(channel) for channel in channels], object)


def combined(node: Node, a: Array, b: Array) -> Array:
    with np.errstate(invalid="ignore"):
        whole: Array = (
            np.maximum(a, b) if isinstance(node.op, Total) and node.op.function == "max" else a + b
        )
    return whole


def concluded(node: Node, whole: Array, earlier: Found | None) -> Found:
    op = node.op
    if not isinstance(op, Percentiles):
        return Found(np.array([_rounded(total) for total in whole]))
    searches = [
        _narrowed(op, counts, earlier and earlier.search[n]) for n, counts in enumerate(whole)
    ]
    dtype = node.inputs[0].dtype
    return Found(
        np.array([_interpolated(search, dtype) for search in searches]).T.ravel(), searches
    )


def earlier_pass(
    node: Node, frame: int, origins: Mapping[Node, int], statistics: Statistics
) -> Found | None:
    return statistics[origins[node.inputs[1]], frame] if len(node.inputs) > 1 else None


def _exact_sum(values: Array) -> Fraction | float:
    """A float only if some value is not finite."""
    finite = np.isfinite(values)
    if not finite.all():
        with np.errstate(invalid="ignore"):
            return float(values[~finite].sum())
    fractions, exponents = np.frexp(values.astype(float))
    lowest, total = int(exponents.min()), 0
    # Pieces of 18 bits add up exactly in float64, exponent by exponent.
    for _ in range(3):
        fractions, pieces = np.modf(fractions * (1 << 18))
        sums = np.bincount(exponents - lowest, pieces)
        total = (total << 18) + sum(
            int(sums[shift]) << shift for shift in np.flatnonzero(sums).tolist()
        )
    return total * Fraction(2) ** (lowest - 54)


def _rounded(total: Fraction | float) -> float:
    try:
        return float(total)
    except OverflowError:
        return np.inf if total > 0 else -np.inf


class Search(NamedTuple):
    """For four samples, which are the neighbours of two percentiles."""

    prefixes: list[int]
    """The leading bits of their keys."""
    ranks: list[int]
    """Among the samples with that prefix."""
    weights: list[float]
    """Of the upper neighbour of each percentile; NaN if the percentile is."""


def _digit_counts(op: Percentiles, values: Array, search: Search | None) -> Array:
    """For each sample sought, how often each next digit occurs. A last count is of NaN."""
    holes = np.isnan(values)
    bits, width = values[~holes].view(f"i{values.itemsize}"), 8 * values.itemsize
    # Keys sort as the numbers do.
    keys = (bits ^ ((bits >> (width - 1)) | np.iinfo(bits.dtype).min)).view(f"u{values.itemsize}")
    leading = keys >> (width - op.settled - DIGIT)
    counts = {}
    for prefix in set(search.prefixes) if search else (0,):
        digits = leading[leading >> DIGIT == prefix] & ((1 << DIGIT) - 1) if search else leading
        counts[prefix] = np.append(
            np.bincount(digits.astype(np.intp), minlength=1 << DIGIT), holes.sum()
        )
    return np.array([counts[prefix] for prefix in (search.prefixes if search else (0,))])


def _narrowed(op: Percentiles, counts: Array, search: Search | None) -> Search:
    if search is None:
        count, holes = int(counts[0, :-1].sum()), counts[0, -1]
        places = [Fraction(percent) / 100 * max(count - 1, 0) for percent in op.percents]
        ranks = [rank for place in places for rank in (int(place), -int(-place // 1))]
        defined = count and (op.skips_nan or not holes)
        search = Search(
            [0] * 4, ranks, [float(place % 1) if defined else np.nan for place in places]
        )
        counts = counts.repeat(4, axis=0)
    prefixes, ranks = [], []
    for prefix, rank, each in zip(search.prefixes, search.ranks, counts[:, :-1], strict=True):
        digit = min(int(np.searchsorted(each.cumsum(), rank, "right")), len(each) - 1)
        prefixes.append(prefix << DIGIT | digit)
        ranks.append(rank - int(each[:digit].sum()))
    return Search(prefixes, ranks, search.weights)


def _interpolated(search: Search, dtype: np.dtype[Any]) -> Array:
    keys = np.array(search.prefixes, f"u{dtype.itemsize}").view(f"i{dtype.itemsize}")
    with np.errstate(invalid="ignore"):
        values = (
            (keys ^ ((~keys >> (8 * dtype.itemsize - 1)) | np.iinfo(keys.dtype).min))
            .view(dtype)
            .astype(float)
        )
        found: Array = values[::2] + (values[1::2] - values[::2]) * search.weights
    return found
