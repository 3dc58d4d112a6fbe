"""The operation graph. Filters and network layers are the same kind of node."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from haloband.planner.ranges import AXES, SAME, Axis, Reach, Spans

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


class Op:
    """An operation: its geometry and its cost. Leaves give it arithmetic."""

    planewise: ClassVar[bool] = True
    """Whether each output channel depends on the same input channel alone."""

    def reach(self, axis: Axis, index: int) -> Reach:
        """How input number `index` is read along `axis`."""
        return SAME

    def tile(self, axis: Axis) -> int:
        """Outputs are best cut at multiples of this."""
        return self.reach(axis, 0).tile

    def period(self, axis: Axis) -> int:
        """Outputs this far apart are computed in the same way."""
        return math.lcm(self.tile(axis), self.reach(axis, 0).per)

    def rows_at_once(self) -> int:
        """The multiple of rows that its leaves work best on."""
        return 1

    def work(self) -> float:
        """The time of one output sample, in multiply-adds."""
        return 1.0

    def scratch(self, itemsize: int) -> int:
        """Bytes that a leaf needs beside its input and output rows, packed weights included."""
        return 0

    def scratch_rows(self) -> int:
        """Rows like its input's that a leaf needs besides."""
        return 0

    def __str__(self) -> str:
        return type(self).__name__.lower()


class Statistic(Op):
    """One pixel that depends on all of its first input. No stage holds both sides of it."""

    passes: int = 1
    """How many statistics it stands for, in the numbering of resume records."""


class Spread(Op):
    """The one pixel of its input, everywhere. It enters a stage as an array of pitch zero."""

    def work(self) -> float:
        return 0.0


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One frame of a tensor, and the operation that makes it."""

    op: Op
    inputs: tuple["Node", ...]
    channels: int
    size: tuple[int, int]
    """Rows and columns."""
    dtype: np.dtype[Any]

    def __repr__(self) -> str:
        return f"<{self.op} {self.channels}x{self.size[0]}x{self.size[1]} {self.dtype}>"

    def then(
        self, op: Op, *, channels: int | None = None, size: tuple[int, int] | None = None
    ) -> "Node":
        """`op` applied to this node alone."""
        return Node(op, (self,), channels or self.channels, size or self.size, self.dtype)

    @cached_property
    def reaches(self) -> tuple[list[Reach], ...]:
        """By axis, then by input."""
        indices = range(len(self.inputs))
        return tuple([self.op.reach(axis, index) for index in indices] for axis in AXES)


def spread(pixel: Node, like: Node) -> Node:
    """`pixel` at the size of `like`."""
    return pixel if pixel.size == like.size else pixel.then(Spread(), size=like.size)


def unspread(node: Node) -> Node:
    """The result that a stage reads for its input `node`."""
    return node.inputs[0] if isinstance(node.op, Spread) else node


def ordered(output: Node, given: Collection[Node] = ()) -> list[Node]:
    """`output` and all it depends on, inputs first. The search stops at `given` nodes."""
    order: dict[Node, None] = {}
    stack = [(output, False)]
    while stack:
        node, ready = stack.pop()
        if ready or node in given:
            order[node] = None
        elif node not in order:
            stack.append((node, True))
            stack.extend((source, False) for source in reversed(node.inputs))
    return list(order)


def readers(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    """For each of `nodes`, the others that read it, once each."""
    found: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in found:
        for source in dict.fromkeys(node.inputs):
            if source in found:
                found[source].append(node)
    return found


def demands(
    nodes: Sequence[Node], wanted: Spans, axis: Axis, given: Collection[Node] = ()
) -> dict[Node, Spans]:
    """The range of every node that the `wanted` range of the last one needs."""
    found = {nodes[-1]: wanted}
    for node in reversed(nodes):
        if node not in given:
            for source, reach in zip(node.inputs, node.reaches[axis], strict=True):
                needed = reach.needs(found[node], source.size[axis])
                found[source] = found[source].hull(needed) if source in found else needed
    return found


def scales(nodes: Sequence[Node], axis: Axis) -> dict[Node, Fraction]:
    """Samples of each node along `axis` for one of the source, unless it is made of statistics."""
    found: dict[Node, Fraction] = {}
    for node in nodes:
        if not node.inputs:
            found[node] = Fraction(1)
        elif not isinstance(node.op, Statistic):
            for source, reach in zip(node.inputs, node.reaches[axis], strict=True):
                if source in found:
                    found[node] = found[source] * reach.per / reach.step
    return found


def densities(nodes: Sequence[Node], axis: Axis) -> dict[Node, Fraction]:
    """Samples of each node along `axis` for one sample of the last."""
    found = {nodes[-1]: Fraction(1)}
    for node in reversed(nodes):
        for source, reach in zip(node.inputs, node.reaches[axis], strict=True):
            same = reach.step == reach.per
            found[source] = found[node] if same else found[node] * reach.step / reach.per
    return found
