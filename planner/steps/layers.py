"""Network layers. Arguments mean what they mean in PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from haloband.planner import kernels
from haloband.planner.errors import RefusedError
from haloband.planner.graph import FLOAT32, Node
from haloband.planner.layers import channels
from haloband.planner.layers.convolution import convolution, transposed
from haloband.planner.layers.network import Tensor, run_network
from haloband.planner.layers.pooling import Pool
from haloband.planner.ops import Conv, Pair, pointwise
from haloband.planner.ranges import Border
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


class Layer(Step):
    weight: Weights
    bias: Weights | None = None
    stride: PerAxis[Count] = (1, 1)
    dilation: PerAxis[Count] = (1, 1)
    groups: Count = 1
    activation: Activation | None = None
    file_arguments: ClassVar[tuple[str, ...]] = ("weight", "bias")

    def conv(self) -> Conv:
        if self.weight.ndim != 4:
            raise RefusedError(f"weight has shape {self.weight.shape}: give it four axes")
        return Conv(
            self.weight.astype(FLOAT32, copy=False), self.stride, self.dilation, self.groups
        )

    def activated(self, node: Node) -> Node:
        return pointwise(self.activation, node) if self.activation else node


class Conv2d(Layer):
    """A convolutional layer, with OIHW weights."""

    op: Literal["conv2d"] = "conv2d"
    padding: Padding = ((0, 0), (0, 0))
    padding_mode: PaddingMode = "zeros"

    def channels(self) -> int:
        return int(self.conv().weights.shape[1]) * self.groups

    def apply(self, signal: Signal) -> Signal:
        op, border = self.conv(), BORDERS[self.padding_mode]
        before, after = self._margins(op)

        def build(x: Tensor) -> Tensor:
            node = convolution(x.node, op, before, after, border, self.bias)
            return x.windowed(self.activated(node), op, before)

        return run_network(signal, build)

    def _margins(self, op: Conv) -> tuple[Pair, Pair]:
        if self.padding == "valid":
            return (0, 0), (0, 0)
        if self.padding == "same":
            if self.stride != (1, 1):
                raise RefusedError("padding 'same' needs a stride of 1: give it as numbers")
            rows, columns = op.extent(0), op.extent(1)
            return ((rows - 1) // 2, (columns - 1) // 2), (rows // 2, columns // 2)
        (top, bottom), (left, right) = self.padding
        return (top, left), (bottom, right)


class ConvTranspose2d(Layer):
    """A transposed convolutional layer, with IOHW weights."""

    op: Literal["conv_transpose2d"] = "conv_transpose2d"
    padding: PerAxis[Amount] = (0, 0)
    output_padding: PerAxis[Amount] = (0, 0)

    def channels(self) -> int:
        return len(self.conv().weights)

    def apply(self, signal: Signal) -> Signal:
        op, (rows, columns) = self.conv(), self.padding
        after = (rows - self.output_padding[0], columns - self.output_padding[1])

        def build(x: Tensor) -> Tensor:
            node = transposed(x.node, op, self.padding, after, self.bias)
            return x.scattered(self.activated(node), op, self.padding)

        return run_network(signal, build)


class Pooling(Step):
    kernel_size: PerAxis[Count]
    stride: PerAxis[Count] | None = None
    padding: PerAxis[Amount] = (0, 0)
    ceil_mode: bool = False

    def pooled(self, signal: Signal, dilation: Pair, how: Callable[[Pool, Node], Node]) -> Signal:
        size, padding = self.kernel_size, self.padding
        if any(2 * amount > length for amount, length in zip(padding, size, strict=True)):
            raise RefusedError("padding may be at most half of kernel_size")
        pool = Pool(size, self.stride or size, dilation, padding, padding, self.ceil_mode)
        return run_network(
            signal, lambda x: x.windowed(how(pool, x.node), pool.window(), padding), planewise=True
        )


class MaxPool(Pooling):
    """The greatest sample in each window."""

    op: Literal["max_pool"] = "max_pool"
    dilation: PerAxis[Count] = (1, 1)

    def apply(self, signal: Signal) -> Signal:
        return self.pooled(signal, self.dilation, Pool.maximum)


class AvgPool(Pooling):
    """The mean of each window."""

    op: Literal["avg_pool"] = "avg_pool"
    count_include_pad: bool = True

    def apply(self, signal: Signal) -> Signal:
        return self.pooled(
            signal, (1, 1), partial(Pool.mean, counts_padding=self.count_include_pad)
        )


class Softmax(Step):
    """Probabilities from scores, across channels."""

    op: Literal["softmax"] = "softmax"

    def apply(self, signal: Signal) -> Signal:
        return signal.but(channels.softmax(signal.real()), keeps_range=False)


class Argmax(Step):
    """The number of the greatest channel; of the first, if several are."""

    op: Literal["argmax"] = "argmax"

    def apply(self, signal: Signal) -> Signal:
        node = signal.real()
        labels = channels.reduce(node, "argmax")
        return signal.but(labels, keeps_range=False, keeps_channels=False, classes=node.channels)
