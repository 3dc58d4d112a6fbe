"""Predicted time. The rates are nominal: only their ratios steer a plan."""

import math

from haloband.planner.ranges import COLUMNS, ROWS
from haloband.planner.stages import Stage

MULTIPLY_ADDS = 55e9
"""Float32 multiply-adds a second on one core."""
SPILL_RATE = 0.5e9
"""Bytes a second that one core writes to disk and reads back."""
HANDOVER = 60e-6
"""Seconds to wake another thread and hear back from it."""


def barrier(cluster: str | None) -> float:
    """Seconds between phases, while every worker waits for the slowest."""
    return 0.01 if cluster else 0.001


def stage_seconds(stage: Stage, rows: int, columns: int) -> float:
    """One core's time to make `rows` by `columns` of one frame, overlap included."""
    blocks = math.ceil(columns / stage.block)
    width = math.ceil(columns / blocks)
    work = sum(
        node.op.work()
        * node.channels
        * node.dtype.itemsize
        * stage.extent(node, ROWS, rows)
        * stage.extent(node, COLUMNS, width)
        for node in stage.nodes
    )
    return blocks * work / 4 / MULTIPLY_ADDS
