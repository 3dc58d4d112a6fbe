"""Operations across channels: joining, picking, moving them into space, and reducing them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from haloband.planner.errors import RefusedError
from haloband.planner.graph import Node, Op
from haloband.planner.image import Array
from haloband.planner.ops import (
    Join,
    MisfitError,
    Pair,
    Stencil,
    pad,
    pointwise,
    require_same_size,
    slide,
)
from haloband.planner.ranges import AXES, Axis, Reach


class Concat(Join):
    """The channels of its inputs, one after another."""

    planewise: ClassVar[bool] = False


@dataclass(frozen=True, eq=False)
class Shuffle(Op):
    """Each pixel becomes a block: `table[c, y, x]` is the channel that goes to that place in it."""

    planewise: ClassVar[bool] = False
    table: Array

    def reach(self, axis: Axis, index: int) -> Reach:
        return Reach(per=self.table.shape[1 + axis])

    def work(self) -> float:
        return 4.0


@dataclass(frozen=True, eq=False)
class Reduce(Op):
    """One channel from all of them. A NaN in any gives NaN."""

    planewise: ClassVar[bool] = False
    function: Literal["sum", "max", "argmax", "last argmax"]
    inputs: int

    def work(self) -> float:
        return 4.0 * self.inputs

    def __str__(self) -> str:
        return f"channel {self.function}"


def concatenate(nodes: Sequence[Node]) -> Node:
    if len(nodes) == 1:
        return nodes[0]
    require_same_size(nodes)
    channels = sum(node.channels for node in nodes)
    return Node(Concat(), tuple(nodes), channels, nodes[0].size, nodes[0].dtype)


def shuffle(node: Node, op: Shuffle) -> Node:
    channels, rows, columns = op.table.shape
    if rows == columns == 1 and np.array_equal(op.table.ravel(), np.arange(node.channels)):
        return node
    if not channels:
        raise RefusedError("no channel is left")
    return node.then(op, channels=channels, size=(node.size[0] * rows, node.size[1] * columns))


def select(node: Node, channels: Sequence[int] | Array) -> Node:
    return shuffle(node, Shuffle(np.array(channels, np.int64).reshape(-1, 1, 1)))


def subsample(node: Node, starts: Pair, stops: Pair, steps: Pair) -> Node:
    """A slice of rows and columns."""
    rows, columns = (stops[a] - node.size[a] for a in AXES)
    if stops[0] <= starts[0] or stops[1] <= starts[1]:
        raise RefusedError("no pixel is left: the image is too small")
    node = pad(node, (-starts[0], -starts[1]), (rows, columns), "constant")
    return node if steps == (1, 1) else slide(node, Stencil(np.ones((1, 1, 1)), steps))


def depth_to_space(node: Node, block: Pair, *, channels_first: bool) -> Node:
    """`channels_first` is PyTorch's order, in which the channels of one block are neighbours."""
    if node.channels % (block[0] * block[1]):
        raise RefusedError(f"{node.channels} channels do not fill blocks of {block[0]}x{block[1]}")
    numbers = np.arange(node.channels)
    table = (
        numbers.reshape(-1, *block)
        if channels_first
        else numbers.reshape(*block, -1).transpose(2, 0, 1)
    )
    return shuffle(node, Shuffle(table))


def space_to_depth(node: Node, block: Pair, *, channels_first: bool) -> Node:
    if node.size[0] % block[0] or node.size[1] % block[1]:
        raise MisfitError(
            f"blocks of {block[0]}x{block[1]} do not divide {node.size[0]}x{node.size[1]}"
        )
    joined = concatenate([subsample(node, (y, x), node.size, block) for y, x in np.ndindex(block)])
    order = np.arange(joined.channels).reshape(-1, node.channels)
    return select(joined, order.T) if channels_first else joined


def reduce(node: Node, function: Literal["sum", "max", "argmax", "last argmax"]) -> Node:
    return node.then(Reduce(function, node.channels), channels=1)


def softmax(node: Node, *, log: bool = False) -> Node:
    lowered = pointwise("sub", node, reduce(node, "max"))
    powers = pointwise("exp", lowered)
    if log:
        return pointwise("sub", lowered, pointwise("log", reduce(powers, "sum")))
    return pointwise("div", powers, reduce(powers, "sum"))
