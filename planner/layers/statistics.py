"""Statistics of a whole image: each is one pixel, known once every band has done its part."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from haloband.planner.graph import FLOAT64, Node, Statistic, spread
from haloband.planner.layers.channels import concatenate, select
from haloband.planner.layers.pooling import Maximum
from haloband.planner.ops import Conv, Pair, Stencil, cast, device_of, pad, pointwise, slide

FOLD = 16
"""Leaves first combine this many rows, on a grid anchored to the image, to leave less to gather."""
GPU_FOLD = 256
"""A GPU then combines this many columns, so that little crosses the bus."""
DIGIT = 16
"""Bits of a percentile that each pass over the image settles."""
BINS = (1 << DIGIT) + 1
"""Of a histogram: one for each digit, and then one for NaN."""
SORTED = 1 << 19
"""A plane of up to this many samples is no larger than its histograms, so it is sorted instead."""
SORTED_AT_ONCE = 1 << 22
"""Samples."""


class Total(Statistic):
    """The exact sum of each channel, rounded once."""

    def scratch(self, itemsize: int) -> int:
        """For each channel: its digits, as a strip finds them and as they are added up."""
        return 288 * itemsize

    def __str__(self) -> str:
        return "whole-image sum"


class Peak(Statistic):
    """The maximum of each channel."""

    def __str__(self) -> str:
        return "whole-image max"


class Ranking(Statistic):
    """It is gathered from the samples themselves, which no leaf can fold first."""

    def __str__(self) -> str:
        return "whole-image percentiles"


@dataclass(frozen=True, eq=False)
class Percentiles(Ranking):
    """One pass of a radix search. A second input is the pass before.

    The last pass gives each channel's first percentile, and then each channel's second.
    """

    percents: tuple[float, float]
    settled: int
    """Leading bits that earlier passes found."""
    skips_nan: bool

    def scratch(self, itemsize: int) -> int:
        """For each channel: four histograms, as a strip counts them and as they are added up."""
        return 16 * itemsize << DIGIT


@dataclass(frozen=True, eq=False)
class SortedPercentiles(Ranking):
    """What the last pass of `Percentiles` gives, in one pass."""

    percents: tuple[float, float]
    skips_nan: bool
    plane: int
    """Bytes of a channel."""
    passes: int = 1

    def scratch(self, itemsize: int) -> int:
        return 3 * self.plane


def is_whole_image(node: Node) -> bool:
    """Whether `node` is one pixel that is made of statistics, at any size of image."""
    while node.size == (1, 1) and node.inputs and not isinstance(node.op, Statistic):
        node = node.inputs[0]
    return isinstance(node.op, Statistic)


def total(*nodes: Node, function: Literal["sum", "max"] = "sum") -> Node:
    """In float64, for the channels of all `nodes`, from one pass over the image."""
    op, kind, neutral = (Total(), Stencil, 0.0) if function == "sum" else (Peak(), Maximum, -np.inf)

    def fold(node: Node, most: Pair) -> Node:
        rows, columns = map(min, most, node.size)
        window = kind(np.ones((1, rows, columns)), (rows, columns))
        return slide(_filled(node, most, neutral), window)

    folded = concatenate([fold(node, (FOLD, 1)) for node in nodes])
    if device_of(folded).gpu:
        folded = fold(cast(folded, FLOAT64), (1, GPU_FOLD))
    return Node(op, (folded,), folded.channels, (1, 1), FLOAT64)


def _filled(node: Node, most: Pair, value: float) -> Node:
    """Padded to whole folds."""
    rows, columns = (-size % min(fold, size) for fold, size in zip(most, node.size, strict=True))
    return pad(node, (0, 0), (rows, columns), "constant", value)


def mean(node: Node) -> Node:
    return pointwise("div", total(node), node.size[0] * node.size[1])


def parts(node: Node, count: int) -> list[Node]:
    return [select(node, part) for part in np.arange(node.channels).reshape(count, -1)]


def _moments(node: Node, *, holes: bool, together: int = 1) -> tuple[Node, Node]:
    """The mean and the variance, which each run of `together` channels shares."""
    # With the padding first, each term is worked out as its fold loads it.
    filled = _filled(node, (FOLD, 1), np.nan if holes else 0)
    names = ("known", "known_square", "validity") if holes else ("copy", "square")
    terms = [pointwise(name, filled, dtype=FLOAT64) for name in names]
    sums, squares, *counted = parts(total(*terms), len(terms))
    count = counted[0] if holes else node.size[0] * node.size[1]
    average, square = pointwise("div", sums, count), pointwise("div", squares, count)
    if together > 1:
        shares = np.full((node.channels, together, 1, 1), 1 / together)
        pooling = Conv(shares, groups=node.channels // together)
        average, square = slide(average, pooling), slide(square, pooling)
    return average, pointwise("relu", pointwise("sub", square, pointwise("mul", average, average)))


def standardized(
    node: Node, epsilon: float = 0.0, *, holes: bool = False, together: int = 1
) -> Node:
    """Zero mean and unit variance. With no `epsilon`, a constant channel becomes zero."""
    if node.dtype == FLOAT64:
        # There is no wider type to take squares in, so a first pass makes them small.
        node = pointwise(
            "sub", node, spread(_moments(node, holes=holes, together=together)[0], node)
        )
    average, variance = _moments(node, holes=holes, together=together)
    return rescaled(node, average, pointwise("sqrt", pointwise("add", variance, epsilon)))


def rescaled(node: Node, zero: Node, unit: Node) -> Node:
    """(node - zero) / unit, for statistics in float64."""
    gain, rounded = pointwise("inverse_or_zero", unit), cast(zero, node.dtype)
    # What rounding takes from `zero` is given back after the gain.
    shift = pointwise("mul", pointwise("sub", rounded, zero, dtype=FLOAT64), gain)
    start, gain, shift = (spread(cast(n, node.dtype), node) for n in (rounded, gain, shift))
    return pointwise("fma", pointwise("sub", node, start), gain, shift)


def percentiles(node: Node, percents: tuple[float, float], *, holes: bool) -> Node:
    """As `numpy.percentile` gives them."""
    digits, samples = range(0, 8 * node.dtype.itemsize, DIGIT), node.size[0] * node.size[1]
    if samples <= SORTED:
        sorting = SortedPercentiles(percents, holes, samples * node.dtype.itemsize, len(digits))
        return Node(sorting, (node,), 2 * node.channels, (1, 1), FLOAT64)
    found: tuple[Node, ...] = ()
    for settled in digits:
        op = Percentiles(percents, settled, holes)
        found = (Node(op, (node, *found), 2 * node.channels, (1, 1), FLOAT64),)
    return found[0]
