"""Predicted time. The rates are nominal: only their ratios steer a plan."""

import math

from haloband.planner.gpu.schedule import by_cufft
from haloband.planner.graph import Node
from haloband.planner.methods import GPU_TRANSFORM_WORK
from haloband.planner.ops import Conv, Pad, Pointwise
from haloband.planner.ranges import COLUMNS, ROWS
from haloband.planner.stages import Stage

MULTIPLY_ADDS = 55e9
"""Float32 multiply-adds a second on one core."""
ROW = 15e-9
"""Seconds for a leaf to begin and end a row, which is most of the time on a narrow image."""
SPILL_RATE = 0.5e9
"""Bytes a second that one core writes to disk and reads back."""
HANDOVER = 60e-6
"""Seconds to wake another thread and hear back from it."""
GPU_MULTIPLY_ADDS = {"stencil": 25e12, "float32": 70e12, "float16": 200e12}
GPU_BYTES = 2.5e12
"""Read and written in a second."""
GPU_LAUNCH = 10e-6
GPU_HANDOVER = 0.001
"""A strip for a GPU holds the interpreter's lock for longer."""
CONVEYOR_HANDOVER = 40e-6
"""A conveyor's strips do not, but its threads start one after another."""
CONVEYOR_THREADS = 12
"""These fill the bus. More only wait for each other in CUDA's driver."""


def barrier(cluster: str | None) -> float:
    """Seconds between phases, while every worker waits for the slowest."""
    return 0.01 if cluster else 0.001


def strip_seconds(stage: Stage, frames: int, rows: int, columns: int) -> float:
    """One core's or card's time to make a strip of that shape, overlap included."""
    if stage.device.gpu:
        return sum(
            _gpu_seconds(node, half=stage.device.half)
            * frames
            * node.channels
            * stage.extent(node, ROWS, rows)
            * stage.extent(node, COLUMNS, columns)
            + GPU_LAUNCH
            for node in stage.nodes
            if node is stage.output
            or not (node in stage.inputs or isinstance(node.op, Pad | Pointwise))
        )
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
    lines = sum(
        stage.extent(node, ROWS, rows) * (1 if stage.interleaves(node) else node.channels)
        for node in stage.computed
    )
    return frames * blocks * (work / 4 / MULTIPLY_ADDS + lines * ROW)


def _gpu_seconds(node: Node, *, half: bool) -> float:
    """Of one sample."""
    op = node.op
    work = 1.3 * GPU_TRANSFORM_WORK if by_cufft(node) else op.work()
    kind = ("float16" if half else "float32") if isinstance(op, Conv) else "stencil"
    return max(work / GPU_MULTIPLY_ADDS[kind], 2 * node.dtype.itemsize / GPU_BYTES)
