"""Pooling layers."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from haloband.planner.errors import RefusedError
from haloband.planner.graph import Node
from haloband.planner.kernels import check_extent, drifts
from haloband.planner.layers.channels import select
from haloband.planner.ops import Pair, Stencil, pad, pointwise, slide, slide_widely
from haloband.planner.ranges import AXES

MOST_TAPS = 4096


@dataclass(frozen=True, eq=False)
class Maximum(Stencil):
    """The greatest sample in each window, or NaN if there is one. Weights give only its shape."""

    def work(self) -> float:
        return 2.0 * self.weights.size


class Pool(NamedTuple):
    size: Pair
    stride: Pair
    dilation: Pair = (1, 1)
    before: Pair = (0, 0)
    after: Pair = (0, 0)
    ceil: bool = False
    """Whether a last window that overhangs counts, if it starts before the padding after."""

    def window(self) -> Stencil:
        check_extent(max(n * d for n, d in zip(self.size, self.dilation, strict=True)))
        if math.prod(self.size) > MOST_TAPS:
            raise RefusedError(f"a pooling window may hold {MOST_TAPS} samples: use the box step")
        return Stencil(np.ones((1, *self.size)), self.stride, self.dilation)

    def _overhang(self, node: Node) -> Pair:
        found = [0, 0]
        for axis in AXES if self.ceil else ():
            ends = node.size[axis] + self.before[axis]
            room = ends + self.after[axis] - self.window().extent(axis)
            more = -room % self.stride[axis]
            found[axis] = more if room + more < ends else 0
        return found[0], found[1]

    def _padded(self, node: Node, value: float) -> Node:
        rows, columns = (self.after[a] + self._overhang(node)[a] for a in AXES)
        return pad(node, self.before, (rows, columns), "constant", value)

    def maximum(self, node: Node) -> Node:
        op = Maximum(self.window().weights, self.stride, self.dilation)
        return slide(self._padded(node, -math.inf), op)

    def mean(self, node: Node, *, counts_padding: bool) -> Node:
        op, overhang = self.window(), self._overhang(node)
        sums = (slide_widely if drifts(op.weights) else slide)(self._padded(node, 0), op)
        if not any(overhang) and (counts_padding or not any(self.before + self.after)):
            return pointwise("div", sums, op.weights.size)
        ones = pointwise("constant", select(node, [0]), 1)
        padded = pad(ones, self.before, self.after, "constant", float(counts_padding))
        return pointwise("div", sums, slide(pad(padded, (0, 0), overhang, "constant"), op))
