"""Gathering whole-image statistics. Parts combine exactly, so their order and number never show."""

import sys
from collections.abc import Mapping
from fractions import Fraction
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from haloband.planner.graph import Node
from haloband.planner.image import Array, on_host
from haloband.planner.layers.statistics import DIGIT, Percentiles, Total
from haloband.planner.ranges import Span

TOGETHER = 1 << 14
"""Channels are summed in one go, up to this many samples."""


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
    groups = Span(0, len(samples)).cuts(max(1, TOGETHER // len(channels[0])))
    sums = (_exact_sums(np.array(channels[group.slice()], float)) for group in groups)
    return np.array(list(chain(*sums)), object)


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


def _exact_sums(values: Array) -> list[Fraction | float]:
    """Of each row, which is overwritten. A float only if some value is not finite."""
    wild = ~np.isfinite(values)
    with np.errstate(invalid="ignore"):
        specials = values.sum(axis=1, where=wild).tolist()
    values[wild] = 0
    fractions, exponents = np.frexp(values)
    lowest, totals = int(exponents.min()), [0] * len(values)
    span = int(exponents.max()) - lowest + 1
    bins = (exponents + (span * np.arange(len(values))[:, None] - lowest)).ravel()
    # Pieces of 18 bits add up exactly in float64, exponent by exponent.
    for place in (36, 18, 0):
        fractions, pieces = np.modf(fractions * (1 << 18))
        sums = np.bincount(bins, pieces.ravel())
        filled = np.flatnonzero(sums)
        for at, piece in zip(filled.tolist(), sums[filled].tolist(), strict=True):
            totals[at // span] += int(piece) << at % span + place
    unit = Fraction(2) ** (lowest - 54)
    return [special or total * unit for special, total in zip(specials, totals, strict=True)]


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
    # Samples on a GPU are counted there.
    library: Any = np if isinstance(values, np.ndarray) else sys.modules["torch"]
    holes, width = values != values, 8 * values.itemsize
    bits = values[~holes].view(getattr(library, f"int{width}"))
    # Read without a sign, keys sort as the numbers do.
    keys = bits ^ ((bits >> (width - 1)) | -(1 << width - 1))
    counts = {}
    for prefix in set(search.prefixes) if search else (0,):
        chosen = (
            keys[(keys >> (width - op.settled)) & ((1 << op.settled) - 1) == prefix]
            if search
            else keys
        )
        digits = (chosen >> (width - op.settled - DIGIT)) & ((1 << DIGIT) - 1)
        found = on_host(library.bincount(digits, minlength=1 << DIGIT))
        counts[prefix] = np.append(np.asarray(found), int(holes.sum()))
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
