"""Rolling a stage down a strip: which rows each node makes at each step, and how many it keeps."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from haloband.planner.graph import Node, demands, densities
from haloband.planner.image import Array
from haloband.planner.ops import Join, Pad
from haloband.planner.ranges import ROWS, Span, Spans, ceil_to


class Roll(NamedTuple):
    fronts: Array
    """At step `s` the node makes rows `fronts[s]` to `fronts[s + 1]`."""
    ring: int
    """The most rows that are alive at once."""
    age: int
    """The most steps between the making of a row and its last use."""


def roll(
    nodes: Sequence[Node],
    rows: Span,
    step: int,
    given: Collection[Node],
) -> dict[Node, Roll]:
    """Makes `rows` of the last node, `step` at a time, and every other row once, just in time."""
    totals = demands(nodes, Spans(*rows), ROWS, given)
    density = densities(nodes, ROWS)
    # Early nodes start some steps ahead, so that no ring has to hold a whole halo.
    depth = max(totals[node].one().size / density[node] for node in nodes) - rows.size
    steps = np.arange(-math.ceil(depth / step), math.ceil(rows.size / step) + 1)
    goals = {nodes[-1]: rows.start + step * steps}
    writers = (nodes[-1], *_parts(nodes[-1]))
    used: dict[Node, Spans] = {}
    fronts: dict[Node, Array] = {}
    for node in reversed(nodes):
        first, last = totals[node]
        goal = goals[node]
        inputs = [] if node in given else list(zip(node.inputs, node.reaches[ROWS], strict=True))
        if inputs and (node not in writers or inputs[0][1].tile > 1):
            anchor = first - (first + inputs[0][1].phase) % node.op.tile(ROWS)
            goal = anchor + ceil_to(goal - anchor, node.op.rows_at_once())
        front = np.maximum.accumulate(np.minimum(np.maximum(goal, first), last))
        front[0], front[-1] = first, last
        fronts[node] = front
        # Padding makes no rows: its input is read whenever its own readers run.
        reading = used[node] if isinstance(node.op, Pad) and node in used else None
        for source, reach in inputs:
            length = source.size[ROWS]
            needed = reach.needs(Spans(first, front), length)
            ahead = np.where(needed.empty, reach.reads(Spans(goal - 1, goal)).stop, needed.stop)
            goals[source] = np.maximum(goals.get(source, ahead), ahead)
            read = reach.needs(reading or Spans(front[:-1], front[1:]), length)
            used[source] = used[source].hull(read) if source in used else read
    return {node: _roll(node, fronts, used.get(node)) for node in nodes}


def _parts(node: Node) -> tuple[Node, ...]:
    return node.inputs if isinstance(node.op, Join) else ()


def _roll(node: Node, fronts: dict[Node, Array], used: Spans | None) -> Roll:
    front = fronts[node]
    if used is None:
        return Roll(front, 0, 0)
    newest = np.maximum.reduce([front, *(fronts[part] for part in _parts(node) if part in fronts)])[
        1:
    ]
    oldest = np.minimum(np.where(used.empty, front[:-1], used.start), front[:-1])
    oldest = np.minimum.accumulate(oldest[::-1])[::-1]
    age = np.arange(len(oldest)) - np.searchsorted(newest, oldest, "right")
    return Roll(front, max(int((newest - oldest).max()), 1), max(int(age.max()), 0))
