"""Steps that a job adds by itself: for a region, for alpha and for overviews."""

import math
from dataclasses import replace
from fractions import Fraction

import numpy as np

from haloband.planner.errors import RefusedError
from haloband.planner.filtering import Edges, correlate
from haloband.planner.graph import Node
from haloband.planner.kernels import Kernel
from haloband.planner.ops import Conv, Pair, Stencil, pad, pointwise, slide
from haloband.planner.options import Range
from haloband.planner.signal import Grid, Signal
from haloband.planner.steps.base import Step

HALF = Fraction(1, 2)


class Crop(Step):
    """Keeps the results whose centres lie in a region of a source of `size`."""

    op: str = "region"
    region: tuple[Range, Range]
    size: Pair

    def apply(self, signal: Signal) -> Signal:
        node = signal.node
        axes = zip(self.region, self.size, signal.grid, node.size, strict=True)
        (top, bottom), (left, right) = (_inside(*axis) for axis in axes)
        after = (bottom - node.size[0], right - node.size[1])
        node = pointwise("copy", pad(node, (-top, -left), after, "constant"))
        rows, columns = signal.grid
        grid = (rows.resampled(Fraction(top)), columns.resampled(Fraction(left)))
        return replace(signal, node=node, grid=grid)


def _inside(wanted: Range, length: int, grid: Grid, count: int) -> Pair:
    start, stop = wanted[0] or 0, length if wanted[1] is None else wanted[1]
    if not start < stop <= length:
        raise RefusedError(f"{start}:{stop} is not a range inside 0:{length}: choose one that is")
    first, last = (math.ceil((at - grid.origin) / grid.spacing - HALF) for at in (start, stop))
    first, last = max(first, 0) if start else 0, min(last, count) if stop < length else count
    if first >= last:
        raise RefusedError(f"no result lies in {start}:{stop}: choose a larger region")
    return first, last


class UnderAlpha(Step):
    """A filter whose colours are weighted by opacity, so that hidden ones leave no fringe."""

    step: Step
    alpha: int
    opaque: float

    def apply(self, signal: Signal) -> Signal:
        if signal.keeps_range and signal.keeps_channels and not signal.is_complex:
            weighted = pointwise("mul", signal.node, self._opacity(signal.node))
            result = self.step.apply(replace(signal, node=weighted))
            # Only an average of opacities is an opacity.
            if result.keeps_range:
                node = pointwise("over", result.node, self._opacity(result.node))
                return replace(result, node=node)
        return self.step.apply(signal)

    def _opacity(self, node: Node) -> Node:
        """In every channel but alpha itself, which has ones."""
        is_alpha = np.arange(node.channels) == self.alpha
        weights = np.outer(~is_alpha, is_alpha)[..., None, None] / self.opaque
        return pointwise("add", slide(pointwise("known", node), Conv(weights)), is_alpha)


class Halve(Step):
    """The mean of each two-by-two block, or for labels its first sample."""

    op: str = "overview"
    labels: bool

    def apply(self, signal: Signal) -> Signal:
        if not self.labels:
            edges = Edges("nearest", 0.0, (0, 0), (1, 1))
            signal = correlate(signal, Kernel((np.full((2, 2), 0.25),)), edges, fill_holes=True)
        return signal.but(slide(signal.node, Stencil(np.ones((1, 1, 1)), stride=(2, 2))))
