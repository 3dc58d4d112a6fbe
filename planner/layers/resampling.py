"""Resizing at a fixed ratio, one axis at a time. Positions are exact fractions."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from haloband.planner.graph import Node, Op
from haloband.planner.image import Array
from haloband.planner.ranges import Axis, Reach


@dataclass(frozen=True, eq=False)
class Resample(Op):
    """Output `i` interpolates the input at `(i * step + offset) / per`. Edge samples repeat."""

    axis: Axis
    step: int
    offset: int
    per: int
    taps: int
    """1 takes the sample at or before that position, 2 is linear and 4 is cubic."""
    sharpness: float = -0.75
    """The parameter of the cubic."""
    drops_outside: bool = False
    """Whether taps past the edge are left out, and the others scaled up."""

    def reach(self, axis: Axis, index: int) -> Reach:
        if axis != self.axis:
            return Reach()
        offset = self.offset - (self.taps - 1) // 2 * self.per
        return Reach(self.taps, self.step, offset, self.per, border="nearest")

    def work(self) -> float:
        return 4.0 * self.taps

    def table(self, outputs: int, inputs: int) -> tuple[Array, Array]:
        """The input and the weight of each tap of each output."""
        whole, rest = np.divmod(np.arange(outputs) * self.step + self.offset, self.per)
        places = np.arange(self.taps) - (self.taps - 1) // 2
        index, far, a = (
            whole[:, None] + places,
            np.abs(places - rest[:, None] / self.per),
            self.sharpness,
        )
        if self.taps == 4:
            inner = ((a + 2) * far - (a + 3)) * far * far + 1
            weights = np.where(far <= 1, inner, ((far - 5) * far + 8) * far * a - 4 * a)
        else:
            weights = 1 - far if self.taps == 2 else np.ones_like(far)
        if self.drops_outside and self.taps > 1:
            weights = weights * ((index >= 0) & (index < inputs))
            weights /= weights.sum(axis=1, keepdims=True)
        return np.clip(index, 0, inputs - 1), weights

    def __str__(self) -> str:
        return f"resample {'columns' if self.axis else 'rows'} by {Fraction(self.per, self.step)}"


def resample(
    node: Node,
    axis: Axis,
    length: int,
    first: Fraction,
    step: Fraction,
    taps: int = 1,
    sharpness: float = -0.75,
    *,
    drops_outside: bool = False,
) -> Node:
    """`length` samples along `axis`, from position `first` and `step` apart."""
    if length == node.size[axis] and step == 1 and (first == 0 or (taps == 1 and 0 < first < 1)):
        return node
    per = math.lcm(first.denominator, step.denominator)
    op = Resample(axis, int(step * per), int(first * per), per, taps, sharpness, drops_outside)
    return node.then(op, size=(node.size[0], length) if axis else (length, node.size[1]))
