"""Network layers. Arguments mean what they mean in PyTorch."""

from fractions import Fraction
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from haloband.planner import kernels
from haloband.planner.errors import RefusedError
from haloband.planner.graph import FLOAT32, Node
from haloband.planner.layers import convolution
from haloband.planner.ops import Conv, Pair, cast, pad, pointwise, slide
from haloband.planner.ranges import AXES, Border
from haloband.planner.signal import Signal
from haloband.planner.steps.base import PerAxis, Step, Weights

Activation = Literal["relu", "relu6", "leaky_relu", "sigmoid", "tanh", "silu", "gelu", "hardswish"]
PaddingMode = Literal["zeros", "reflect", "replicate", "circular"]
BORDERS: dict[PaddingMode, Border] = {
    "zeros": "constant",
    "reflect": "mirror",
    "replicate": "nearest",
    "circular": "wrap",
}
Count = Annotated[int, Field(ge=1, le=kernels.MAX_EXTENT)]
Amount = Annotated[int, Field(ge=0, le=kernels.MAX_EXTENT)]


def _padding(value: Any) -> Any:
    if isinstance(value, str) and value not in ("same", "valid"):
        raise ValueError("give a number, a pair, 'same' or 'valid'")
    if isinstance(value, list | tuple) and len(value) != 2:
        raise ValueError("give (rows, columns) or ((top, bottom), (left, right))")
    return value


Padding = Annotated[PerAxis[PerAxis[Amount]] | Literal["same", "valid"], BeforeValidator(_padding)]


class Conv2d(Step):
    """A convolutional layer, with OIHW weights."""

    op: Literal["conv2d"] = "conv2d"
    weight: Weights
    bias: Weights | None = None
    stride: PerAxis[Count] = (1, 1)
    padding: Padding = ((0, 0), (0, 0))
    dilation: PerAxis[Count] = (1, 1)
    groups: Count = 1
    padding_mode: PaddingMode = "zeros"
    activation: Activation | None = None
    file_arguments: ClassVar[tuple[str, ...]] = ("weight", "bias")

    def channels(self) -> int:
        shape = self.weight.shape
        if len(shape) != 4:
            raise RefusedError(f"weight has shape {shape}: give it four axes, OIHW")
        return int(shape[1]) * self.groups

    def apply(self, signal: Signal) -> Signal:
        source = cast(signal.real(), FLOAT32)
        self._check(source.channels)
        op = Conv(self.weight.astype(FLOAT32, copy=False), self.stride, self.dilation, self.groups)
        before, after = self._margins(op)
        known = pointwise("known", source) if signal.holes else source
        node = convolution(known, op, before, after, BORDERS[self.padding_mode])
        if self.bias is not None:
            node = pointwise("add", node, self.bias)
        if self.activation:
            node = pointwise(self.activation, node)
        centres = [Fraction(op.extent(axis) - 1, 2) - before[axis] for axis in AXES]
        if signal.holes:
            node = self._with_holes(node, source, (int(centres[0] // 1), int(centres[1] // 1)))
        grid = tuple(signal.grid[a].resampled(centres[a], Fraction(self.stride[a])) for a in AXES)
        return signal.but(node, keeps_range=False, keeps_channels=False, grid=grid)

    def _check(self, channels: int) -> None:
        if channels != self.channels():
            raise RefusedError(
                f"weight of shape {self.weight.shape} with groups={self.groups} takes "
                f"{self.channels()} channels and the image has {channels}: check weight and axes"
            )
        outputs = len(self.weight)
        if outputs % self.groups:
            raise RefusedError(f"groups={self.groups} must divide the {outputs} output channels")
        if self.bias is not None and self.bias.shape != (outputs,):
            raise RefusedError(f"bias has shape {self.bias.shape}: it must be ({outputs},)")

    def _margins(self, op: Conv) -> tuple[Pair, Pair]:
        kernels.check_extent(max(op.extent(0), op.extent(1)))
        if self.padding == "valid":
            return (0, 0), (0, 0)
        if self.padding == "same":
            if self.stride != (1, 1):
                raise RefusedError("padding 'same' needs a stride of 1: give it as numbers")
            rows, columns = op.extent(0), op.extent(1)
            return ((rows - 1) // 2, (columns - 1) // 2), (rows // 2, columns // 2)
        (top, bottom), (left, right) = self.padding
        return (top, left), (bottom, right)

    def _with_holes(self, node: Node, source: Node, first: Pair) -> Node:
        """`node`, missing where any channel of `source` is missing under the kernel's centre."""
        holes = pointwise("holes_of", pointwise("constant", source, 0), source)
        holes = slide(holes, Conv(np.ones((1, source.channels, 1, 1))))
        rows, columns = (
            first[a] + (node.size[a] - 1) * self.stride[a] + 1 - source.size[a] for a in AXES
        )
        holes = pad(holes, (-first[0], -first[1]), (rows, columns), "constant")
        spread = Conv(np.ones((node.channels, 1, 1, 1)), self.stride)
        return pointwise("holes_of", node, slide(holes, spread))
