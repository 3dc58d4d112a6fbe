"""Gathering whole-image statistics. Parts combine exactly, so their order and number never show."""

from collections.abc import Mapping

from haloband.planner.graph import Node
from haloband.planner.layers.statistics import Peak, Percentiles, SortedPercentiles, Total
from haloband.planner.ranges import Span
from haloband.workers.statistics.base import Found, Gatherer, Statistics
from haloband.workers.statistics.percentiles import Counting, Search, Sorting
from haloband.workers.statistics.totals import Peaks, Sums

__all__ = ["Found", "Search", "Statistics", "gatherer"]

GATHERERS: dict[type, type[Gatherer]] = {
    Total: Sums,
    Peak: Peaks,
    Percentiles: Counting,
    SortedPercentiles: Sorting,
}


def gatherer(
    node: Node, frames: Span, origins: Mapping[Node, int], statistics: Statistics
) -> Gatherer:
    """For the statistic `node` of `frames`."""
    passes = (origins[before] for before in node.inputs[1:])
    earlier = [statistics[stage, frame] for stage in passes for frame in range(*frames)]
    return GATHERERS[type(node.op)](node, earlier)
