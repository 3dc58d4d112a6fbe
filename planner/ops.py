"""The operations that graphs are made of. Windows are never padded: `Pad` is its own step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from haloband.planner.devices import CPU, Device
from haloband.planner.errors import RefusedError
from haloband.planner.graph import FLOAT64, Node, Op, Spread
from haloband.planner.image import Array
from haloband.planner.ranges import Axis, Border, Reach

Pair = tuple[int, int]
"""A figure for rows, then for columns."""


class MisfitError(RefusedError):
    """Sizes that do not agree, as when pooling does not divide an image."""


@dataclass(frozen=True, eq=False)
class Input(Op):
    """The source image, converted to the node's type as it is read."""

    marker: float | None = None
    """Samples equal to this become NaN, which marks every missing sample inside a graph."""
    device: Device = CPU

    def work(self) -> float:
        return 2.0


def device_of(node: Node) -> Device:
    while not isinstance(node.op, Input):
        node = node.inputs[0]
    return node.op.device


@dataclass(frozen=True, eq=False)
class Pad(Op):
    """Extends an image at its true edges. A negative amount crops."""

    before: Pair
    after: Pair
    border: Border
    value: float = 0.0

    def reach(self, axis: Axis, index: int) -> Reach:
        extends = max(self.before[axis], self.after[axis]) > 0
        return Reach(offset=-self.before[axis], border=self.border if extends else None)

    def work(self) -> float:
        return 0.0


@dataclass(frozen=True, eq=False)
class Window(Op):
    """A weighted sum over a sliding window, whose size is that of the weights' last two axes."""

    weights: Array
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)

    def extent(self, axis: Axis) -> int:
        return int(self.weights.shape[axis - 2] - 1) * self.dilation[axis] + 1

    def reach(self, axis: Axis, index: int) -> Reach:
        return Reach(size=self.extent(axis), step=self.stride[axis])

    def rows_at_once(self) -> int:
        return 4

    def work(self) -> float:
        return float(self.weights[0].size)

    def scratch(self, itemsize: int) -> int:
        return 4 * itemsize * self.weights.size

    def output_size(self, size: Pair) -> Pair:
        rows, columns = size[0] - self.extent(0), size[1] - self.extent(1)
        if min(rows, columns) < 0:
            raise MisfitError(
                f"a {self.extent(0)}x{self.extent(1)} window does not fit in an image of "
                f"{size[0]}x{size[1]}, padding included: pad more or use a smaller kernel"
            )
        return rows // self.stride[0] + 1, columns // self.stride[1] + 1

    def __str__(self) -> str:
        return f"{super().__str__()} {self.weights.shape[-2]}x{self.weights.shape[-1]}"


@dataclass(frozen=True, eq=False)
class Stencil(Window):
    """Each channel with its own kernel, or all with one: weights are (channels or 1, y, x)."""

    skips_zeros: bool = False
    """Whether a zero weight hides the sample under it, even a NaN. Needs one kernel for all."""

    def work(self) -> float:
        taps = self.weights[0] != 0 if self.skips_zeros else np.ones(self.weights.shape[1:], bool)
        # A tap with no other above it, or a vector's width before it, needs loads of its own.
        shared = taps[1:] & taps[:-1] if len(taps) > 1 else taps[:, 16:] & taps[:, :-16]
        return float(1.5 * taps.sum() - 0.5 * shared.sum())


@dataclass(frozen=True, eq=False)
class Conv(Window):
    """Direct convolution across channels: weights are (outputs, inputs of a group, y, x)."""

    planewise: ClassVar[bool] = False
    groups: int = 1


QUICK_RANGE = {4: 1e3, 8: 2e6}
"""By item size: how far above its faintest part a Fourier tile's brightest result may be."""
TRUSTED = {4: 1e-11, 8: 1e-7}
"""By item size: the least result, over the largest possible, that float64 transforms settle."""


@dataclass(frozen=True, eq=False)
class Fourier(Window):
    """A `Stencil` that skips zeros, by overlap-save on a grid anchored to the image.

    Two tiles side by side share one complex transform.
    """

    transform: Pair = (0, 0)

    def outputs(self, axis: Axis) -> int:
        """The outputs of one tile."""
        return self.transform[axis] - self.extent(axis) + 1

    def reach(self, axis: Axis, index: int) -> Reach:
        return Reach(self.extent(axis), tile=self.outputs(axis) * (1 + axis), border="constant")

    def rows_at_once(self) -> int:
        return self.outputs(0)

    def work(self) -> float:
        return float(transform_work(*self.transform)) / (self.outputs(0) * self.outputs(1))

    def scratch(self, itemsize: int) -> int:
        # The tile and the kernel's spectrum; the rest is the exact path's, should a tile need it.
        area = (self.transform[0] + 17) * self.transform[1]
        return area * (4 * itemsize + 144) + min(64 * area, 16 << 20)


def transform_work(rows: Any, columns: Any) -> Any:
    """The time of one Fourier tile, in multiply-adds. Tiles that spill from L2 cost more."""
    area = rows * columns
    return area * (12 + 3.75 * np.log2(area) + 18 * np.clip(np.log2(area / 50_000), 0, 4))


class Join(Op):
    """A tensor that its inputs each write a part of, with no copy."""

    def work(self) -> float:
        return 0.0


@dataclass(frozen=True, eq=False)
class Pointwise(Op):
    """A function of the samples at one position.

    Each argument is the number of an input, or an array of one constant or one for each channel.
    An input of one channel stands for all of them.
    """

    function: str
    arguments: tuple[int | Array, ...]

    def __str__(self) -> str:
        return self.function


@dataclass(frozen=True, eq=False)
class Rescale(Op):
    """Makes up for missing samples: a sum over the valid ones, times all weight over their weight.

    Its inputs are that sum, that weight and, unless holes are filled, the samples themselves.
    """

    total: Node
    """All the weight: the same filter on an image of ones, so that it rounds in the same way."""
    plain: Node | None
    """The filter with no regard for holes. Wherever that is not NaN, it has the same bits."""


def pointwise(function: str, *operands: Any, dtype: np.dtype[Any] | None = None) -> Node:
    """`function` of nodes and constants, in `dtype` or else the type of the first node."""
    inputs = tuple(dict.fromkeys(operand for operand in operands if isinstance(operand, Node)))
    arguments = tuple(
        inputs.index(operand) if isinstance(operand, Node) else np.array(operand, float).ravel()
        for operand in operands
    )
    require_same_size(inputs)
    counts = {node.channels for node in inputs} | {
        a.size for a in arguments if not isinstance(a, int)
    }
    if len(counts - {1}) > 1:
        raise RefusedError(f"cannot combine {' and '.join(map(str, sorted(counts)))} channels")
    kind = inputs[0].dtype if dtype is None else dtype
    return Node(Pointwise(function, arguments), inputs, max(counts), inputs[0].size, kind)


def require_same_size(nodes: Sequence[Node]) -> None:
    sizes = dict.fromkeys(f"{node.size[0]}x{node.size[1]}" for node in nodes)
    if len(sizes) > 1:
        raise MisfitError(f"cannot combine images of {' and '.join(sizes)}")


def cast(node: Node, dtype: np.dtype[Any]) -> Node:
    return node if node.dtype == dtype else pointwise("copy", node, dtype=dtype)


def pad(node: Node, before: Pair, after: Pair, border: Border, value: float = 0.0) -> Node:
    if not any(before + after):
        return node
    size = (node.size[0] + before[0] + after[0], node.size[1] + before[1] + after[1])
    if min(size) < 1:
        raise MisfitError("no pixel is left: the image is too small")
    if max(before + after) <= 0:
        border = "constant"
    if border == "wrap" and isinstance(node.op, Spread):
        return node.inputs[0].then(node.op, size=size)
    if border == "wrap" and isinstance(node.op, Pointwise):
        # What is wrapped must be a stage's input, so wrapping first can save a stage.
        inputs = tuple(pad(source, before, after, border) for source in node.inputs)
        return Node(node.op, inputs, node.channels, size, node.dtype)
    return node.then(Pad(before, after, border, value), size=size)


def function_of(node: Node) -> str:
    """Empty unless the node is `Pointwise`."""
    return node.op.function if isinstance(node.op, Pointwise) else ""


def slide(node: Node, op: Window) -> Node:
    """`op` wherever its whole window fits."""
    channels = None if op.planewise else len(op.weights)
    return node.then(op, channels=channels, size=op.output_size(node.size))


def slide_widely(node: Node, op: Window) -> Node:
    """`slide`, with its sums in float64."""
    return cast(slide(cast(node, FLOAT64), op), node.dtype)
