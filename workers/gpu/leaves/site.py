"""Where a launch runs: the views and ranges of one strip."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from haloband.planner.gpu.schedule import Launch
from haloband.planner.graph import Node
from haloband.planner.image import Array
from haloband.planner.ops import Rescale
from haloband.planner.ranges import Span
from haloband.planner.stages import Stage
from haloband.workers.gpu.card import NUMPY_TYPES, Card
from haloband.workers.gpu.leaves.code import Code, Value
from haloband.workers.gpu.leaves.view import View
from haloband.workers.once import once

T = TypeVar("T")
ARENA, COUNTER, RESULT, INPUTS = range(4)
"""The slots of a strip's addresses. Each input has its own, and a leaf may add more."""


@dataclass(frozen=True)
class Site:
    card: Card
    stage: Stage
    frames: int
    spans: Mapping[Node, tuple[Span, Span]]
    """The rows and columns that the strip needs of each node."""
    views: Mapping[Node, View]
    """Of the stage's inputs, and of the tensors between launches."""
    result: View
    total: Callable[[Rescale], Array]

    def target(self, launch: Launch) -> View:
        return self.result if launch.target is self.stage.output else self.views[launch.target]

    def made_once(self, node: Node, key: Hashable, make: Callable[[], T]) -> T:
        """For as long as the node's operation lives."""
        return once(node.op, (self.card, node.dtype, node.channels, node.inputs[0].size, key), make)

    def table(self, code: Code, node: Node, key: Hashable, make: Callable[[], Array]) -> Value:
        """A pointer to what `make` gives, which strips share under the same `key`."""
        tensor = self.made_once(node, key, lambda: self.card.constant(make()))
        return code.pointer(tensor.data_ptr(), NUMPY_TYPES[tensor.dtype])
