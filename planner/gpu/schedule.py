"""A stage as a sequence of launches: which nodes reach the card's memory, and which are inlined.

Every leaf sums in one order and rounds after each node, so none of this changes the bits.
"""

import enum
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from haloband.planner.graph import FLOAT32, Node, ordered, readers
from haloband.planner.layers.channels import Concat, Reduce, Shuffle
from haloband.planner.layers.pooling import Maximum
from haloband.planner.layers.resampling import Resample
from haloband.planner.ops import (
    Conv,
    Fourier,
    Pad,
    Pointwise,
    Rescale,
    Stencil,
    function_of,
    pointwise,
)
from haloband.planner.stages import Stage

FLOAT16 = np.dtype(np.float16)
WIDE = 12
"""A layer with this many channels in a group reads runs of them, rather than sample by sample."""
REGISTERS = 168
"""Of a thread, for the sums of rolled stencils. Each row of a kernel takes one for each lane."""
ROLLED_TAPS = 640
ROLLED_SPAN = 96
"""Interleaved samples under a kernel's row. Past this, few channels roll as planes."""
FUSED_ROWS = 33
"""A taller second pass leaves too few registers for the first."""
MOST_INLINED = 48
ON_LOAD = ("known", "validity", "constant", "copy")
"""Functions that are cheaper to repeat for every tap than to store."""


class Use(enum.IntEnum):
    """How a launch reads a node, from the least demanding way to the most."""

    HERE = enum.auto()
    """At the very sample that it writes."""
    ONCE = enum.auto()
    BLENDED = enum.auto()
    """By the few taps of a `Resample`."""
    ROLLED = enum.auto()
    """By a rolled column of weights, one row after another."""
    OFTEN = enum.auto()
    MULTIPLIED = enum.auto()
    """By the tensor cores, straight from memory."""


@dataclass(eq=False)
class Launch:
    node: Node
    target: Node
    """What it writes: `node` itself, or a `Concat` of which `node` starts at `channel`."""
    channel: int = 0
    inlined: set[Node] = field(default_factory=set)
    bases: list[Node] = field(default_factory=list)
    """What needs a leaf of its own: one layer, one `Fourier`, or any number of rolled stencils."""
    reads: set[Node] = field(default_factory=set)


@dataclass(frozen=True, eq=False)
class Schedule:
    stage: Stage
    """With the copies that leaves need."""
    launches: tuple[Launch, ...]
    types: dict[Node, np.dtype[Any]]
    """How each tensor between launches is stored."""


def multiplies(node: Node) -> bool:
    """Whether it is a layer for the tensor cores."""
    return isinstance(node.op, Conv) and node.dtype == FLOAT32 and node.op.weights[0].size > 4


def by_cufft(node: Node) -> bool:
    """Whether it is transformed by the library, between launches that the host must steer."""
    return type(node.op) is Fourier


def is_wide(node: Node) -> bool:
    return multiplies(node) and isinstance(node.op, Conv) and node.op.weights.shape[1] >= WIDE


def schedule(stage: Stage, planar: Collection[Node], *, converts: bool) -> Schedule:
    """`planar` inputs hold their channels apart. With `converts`, the result changes type."""
    stage = _with_copies(stage, planar, converts)
    uses: dict[Node, list[tuple[Launch, Use]]] = {node: [] for node in stage.nodes}
    launches: list[Launch] = []

    def begin(node: Node, target: Node, channel: int = 0) -> tuple[Launch, Use]:
        launches.append(Launch(node, target, channel))
        return launches[-1], Use.HERE

    if stage.output in stage.inputs:
        uses[stage.output].append(begin(stage.output, stage.output))
    for node in reversed(stage.nodes):
        mine = list(dict.fromkeys(uses[node]))
        if node in stage.inputs or not _inlines(node, mine, stage):
            for launch, _ in mine:
                launch.reads.add(node)
            if node in stage.inputs:
                continue
            if isinstance(node.op, Concat):
                for index, part in reversed(list(enumerate(node.inputs))):
                    channel = sum(before.channels for before in node.inputs[:index])
                    uses[part].append(begin(part, node, channel))
                continue
            mine = [begin(node, node)]
        for launch, use in mine:
            launch.inlined.add(node)
            if use is Use.HERE and _is_base(node, stage):
                launch.bases.append(node)
            for source in node.inputs:
                uses[source].append((launch, _reads(node, source, use, launch)))
    halved = _halved(stage)
    between = {launch.target for launch in launches} - {stage.output}
    types = {n: FLOAT16 if n in halved else n.dtype for n in stage.nodes if n in between}
    return Schedule(stage, tuple(reversed(launches)), types)


def _inlines(node: Node, uses: list[tuple[Launch, Use]], stage: Stage) -> bool:
    op = node.op
    if not uses or isinstance(op, Concat) or by_cufft(node):
        return False
    launch, use = uses[0][0], max(use for _, use in uses)
    if isinstance(op, Pad) or (function_of(node) in ON_LOAD and use < Use.MULTIPLIED):
        return True
    launches = {each for each, _ in uses}
    if any(len(each.inlined) > MOST_INLINED for each in launches):
        return False
    if isinstance(op, Pointwise | Rescale):
        # Working it out twice moves fewer bytes than storing it and loading it twice.
        return use <= Use.ONCE and len(launches) <= 2
    if len(launches) > 1:
        return False
    if use is Use.ROLLED:
        return len(uses) == 1 and _rolls(node, stage) and _height(node) == 1
    if _is_base(node, stage):
        bases = (node, *launch.bases)
        return use is Use.HERE and (not launch.bases or _roll_together(bases, stage))
    if isinstance(op, Resample):
        return use <= Use.BLENDED
    return use is Use.HERE or (use is Use.ONCE and isinstance(op, Shuffle))


def _reads(node: Node, source: Node, use: Use, launch: Launch) -> Use:
    """How `source` is read for `node`, which is itself read as `use`."""
    op = node.op
    if isinstance(op, Pointwise | Rescale | Pad | Shuffle):
        here = isinstance(op, Pointwise | Rescale) and source.channels == node.channels
        return Use.OFTEN if use is Use.ROLLED else max(use, Use.HERE if here else Use.ONCE)
    if isinstance(op, Resample):
        return Use.BLENDED if use <= Use.ONCE else Use.OFTEN
    if multiplies(node):
        return Use.MULTIPLIED if is_wide(node) else Use.OFTEN
    if isinstance(op, Reduce):
        return Use.ONCE
    if type(op) is Stencil and op.stride == op.weights.shape[1:] != (1, 1):
        return max(use, Use.ONCE)
    if node in launch.bases and isinstance(op, Stencil) and op.weights.shape[-1] == 1:
        return Use.ROLLED if _height(node) * node.dtype.itemsize <= 4 * FUSED_ROWS else Use.OFTEN
    return Use.OFTEN


def _is_base(node: Node, stage: Stage) -> bool:
    return multiplies(node) or isinstance(node.op, Fourier) or _rolls(node, stage)


def _rolls(node: Node, stage: Stage) -> bool:
    """Whether it is a stencil whose weights and partial sums fit in a thread."""
    op = node.op
    if not isinstance(op, Stencil) or isinstance(op, Maximum):
        return False
    shared, taps = len(op.weights) == 1, op.weights[0].size
    deep = stage.interleaves(node) and node.channels > 4
    if deep and (op.weights.shape[-1] - 1) * node.channels > ROLLED_SPAN:
        return False
    return (
        op.stride == op.dilation == (1, 1)
        and max(op.weights.shape[1:]) * node.dtype.itemsize <= 4 * REGISTERS
        and (_taps(node) <= ROLLED_TAPS if shared else taps <= 49 and not stage.interleaves(node))
    )


def _roll_together(nodes: Collection[Node], stage: Stage) -> bool:
    return (
        all(_rolls(node, stage) for node in nodes)
        and sum(map(_taps, nodes)) <= ROLLED_TAPS
        and sum(_height(node) * node.dtype.itemsize for node in nodes) <= 2 * REGISTERS
    )


def _height(node: Node) -> int:
    return node.reaches[0][0].size


def _taps(node: Node) -> int:
    op = node.op
    assert isinstance(op, Stencil)
    return int(np.count_nonzero(op.weights) if op.skips_zeros else op.weights[0].size)


def _with_copies(stage: Stage, planar: Collection[Node], converts: bool) -> Stage:
    """A wide layer's taps read interleaved channels, and cuFFT writes its own type."""
    made = {node: node for node in stage.inputs}
    for node in stage.computed:
        inputs = tuple(made[source] for source in node.inputs)
        if is_wide(node) and max(reach[0].size for reach in node.reaches) > 1:
            source = node.inputs[0]
            while isinstance(source.op, Pad) and source not in stage.inputs:
                source = source.inputs[0]
            inputs = (pointwise("copy", *inputs),) if source in planar else inputs
        made[node] = node if inputs == node.inputs else replace(node, inputs=inputs)
    output = made[stage.output]
    if converts and by_cufft(output):
        output = pointwise("copy", output)
    return replace(stage, nodes=tuple(ordered(output, stage.inputs)))


def _halved(stage: Stage) -> set[Node]:
    """The nodes that are only ever used rounded to float16, and may as well be stored so."""
    found: set[Node] = set()
    for node, users in reversed(readers(stage.nodes).items()) if stage.device.half else ():
        if users and all(is_wide(user) or (user in found and _picks(user)) for user in users):
            found.add(node)
    return found


def _picks(node: Node) -> bool:
    """Whether it only chooses among samples, which it may do before or after they are rounded."""
    op = node.op
    nearest = isinstance(op, Resample) and op.taps == 1
    return (
        nearest or isinstance(op, Pad | Concat | Shuffle | Maximum) or function_of(node) == "copy"
    )
