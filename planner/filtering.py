"""A kernel applied to a signal: origins, borders and missing samples."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Literal

from haloband.planner import methods
from haloband.planner.errors import RefusedError
from haloband.planner.graph import Node, ordered
from haloband.planner.kernels import Kernel
from haloband.planner.ops import Fourier, Input, Pair, Rescale, device_of, pad, pointwise
from haloband.planner.ranges import AXES, Axis, Border
from haloband.planner.signal import Signal

Mode = Literal[Border, "valid"]


@dataclass(frozen=True)
class Edges:
    """Where a kernel is anchored, and what it finds past the image."""

    mode: Mode
    cval: float
    before: Pair
    """Rows and columns of the kernel that lie before its anchor."""
    after: Pair

    @classmethod
    def of(cls, shape: Pair, mode: Mode, cval: float, origin: Pair = (0, 0)) -> "Edges":
        before = (shape[0] // 2 + origin[0], shape[1] // 2 + origin[1])
        after = (shape[0] - 1 - before[0], shape[1] - 1 - before[1])
        if min(before + after) < 0:
            raise RefusedError(f"origin lies outside the {shape[0]}x{shape[1]} kernel: move it in")
        return cls(mode, cval, before, after)

    def only_across(self, axis: Axis) -> "Edges":
        """For a kernel that is one sample long on `axis`."""
        before, after = (
            (pair[0], 0) if axis else (0, pair[1]) for pair in (self.before, self.after)
        )
        return replace(self, before=before, after=after)

    def extend(self, node: Node, value: float | None = None) -> Node:
        if self.mode == "valid":
            return node
        if self.mode == "constant" and value is not None:
            return pad(node, self.before, self.after, "constant", value)
        return pad(node, self.before, self.after, self.mode, self.cval)

    def anchors(self, node: Node) -> Node:
        """The sample under the anchor, for each output."""
        if self.mode != "valid":
            return node
        before, after = self.before, self.after
        return pad(node, (-before[0], -before[1]), (-after[0], -after[1]), "constant")


def correlate(signal: Signal, kernel: Kernel, edges: Edges, *, fill_holes: bool) -> Signal:
    node, grid = signal.node, signal.grid
    size = node.size
    for axis in AXES:
        # Weights of both signs could cancel, and hide a NaN that one of them lands on.
        if size[axis] == 1 and edges.mode not in ("constant", "valid") and kernel.averages:
            kernel, edges = kernel.summed(axis), edges.only_across(axis)
    if edges.mode == "valid":
        size = (size[0] - kernel.shape[0] + 1, size[1] - kernel.shape[1] + 1)
        if min(size) < 1:
            raise RefusedError(
                f"a {kernel.shape[0]}x{kernel.shape[1]} kernel does not fit in an image of "
                f"{node.size[0]}x{node.size[1]}: use another mode than valid"
            )
        rows, columns = (g.resampled(Fraction(b)) for g, b in zip(grid, edges.before, strict=True))
        grid = (rows, columns)
    job = methods.Job(size, node.dtype.itemsize, device_of(node))
    method = methods.choose(kernel, job, holes=signal.holes)
    extended = edges.extend(node)
    if signal.is_complex and edges.mode == "constant" and edges.cval:
        # The constant is real: pad with ones and zeros to find where it goes.
        outside = edges.extend(pointwise("constant", node, 0), 1.0)
        filler = pointwise("mul", outside, [edges.cval, 0] * (node.channels // 2))
        extended = pointwise("add", edges.extend(node, 0.0), filler)
    result = method.apply(extended)
    if signal.holes and kernel.averages:
        result = _leaving_out_holes(node, result, extended, kernel, edges, method, fill_holes)
    keeps_range = signal.keeps_range and math.isclose(kernel.total, 1, rel_tol=1e-3)
    return signal.but(result, keeps_range=keeps_range, grid=grid)


def _leaving_out_holes(
    node: Node,
    plain: Node,
    extended: Node,
    kernel: Kernel,
    edges: Edges,
    method: methods.Method,
    fill_holes: bool,
) -> Node:
    sums, weights = (method.apply(pointwise(name, extended)) for name in ("known", "validity"))
    inputs = (sums, weights) if fill_holes else (sums, weights, edges.anchors(node))
    total = method.apply(
        Node(Input(None, device_of(node)), (), node.channels, kernel.shape, node.dtype)
    )
    # The plain filter shows a hole as NaN only through a non-zero tap, and only in its own window.
    tiled = any(isinstance(step.op, Fourier) for step in ordered(total))
    shows_holes = not tiled and (fill_holes or kernel.weight(*edges.before))
    op = Rescale(total, plain if shows_holes else None)
    return Node(op, inputs, sums.channels, sums.size, sums.dtype)
