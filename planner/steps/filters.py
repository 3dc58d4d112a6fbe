"""Image filters. Arguments mean what they mean in `scipy.ndimage`."""

from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field, FiniteFloat, PositiveInt

from haloband.planner import kernels
from haloband.planner.errors import RefusedError
from haloband.planner.filtering import Edges, Mode, correlate
from haloband.planner.kernels import Kernel
from haloband.planner.ops import Pair, pointwise
from haloband.planner.signal import Signal
from haloband.planner.steps.base import PerAxis, Step, Weights

Length = Annotated[FiniteFloat, Field(ge=0)]


class Filter(Step):
    mode: Mode = "reflect"
    cval: float = 0.0
    fill_holes: bool = False

    def edges(self, kernel: Kernel, origin: Pair = (0, 0)) -> Edges:
        return Edges.of(kernel.shape, self.mode, self.cval, origin)

    def filter(self, signal: Signal, kernel: Kernel, origin: Pair = (0, 0)) -> Signal:
        return correlate(signal, kernel, self.edges(kernel, origin), fill_holes=self.fill_holes)


class Correlate(Filter):
    """Correlation with any kernel."""

    op: Literal["correlate"] = "correlate"
    kernel: Weights
    normalize: bool = False
    origin: PerAxis[int] = (0, 0)
    file_arguments: ClassVar[tuple[str, ...]] = ("kernel",)

    def matrix(self) -> Kernel:
        weights = np.asarray(self.kernel, float)
        if weights.ndim != 2:
            raise RefusedError(
                f"the kernel must have two axes, not shape {weights.shape}: "
                "write one row as [[1, 2, 1]]"
            )
        kernels.check_extent(max(weights.shape), weights.size)
        if self.normalize:
            if abs(weights.sum()) <= 1e-7 * np.abs(weights).sum():
                raise RefusedError("the kernel sums to zero: leave out normalize")
            weights = weights / weights.sum()
        return Kernel((weights,))

    def apply(self, signal: Signal) -> Signal:
        return self.filter(signal, self.matrix(), self.origin)


class Convolve(Correlate):
    """Convolution with any kernel: correlation with the kernel turned half a turn."""

    op: Literal["convolve"] = "convolve"  # type: ignore[assignment]

    def apply(self, signal: Signal) -> Signal:
        turned = self.matrix().dense()[::-1, ::-1]
        rows, columns = (-o - 1 + n % 2 for o, n in zip(self.origin, turned.shape, strict=True))
        return self.filter(signal, Kernel((turned,)), (rows, columns))


class Blur(Filter):
    sigma: PerAxis[Length]
    truncate: Length = 4.0

    def bell(self, order: Pair = (0, 0)) -> Kernel:
        axes = zip(self.sigma, order, strict=True)
        return kernels.separable(*(kernels.gaussian_weights(s, n, self.truncate) for s, n in axes))


class Gaussian(Blur):
    """A Gaussian blur, or its derivative of `order` along each axis."""

    op: Literal["gaussian"] = "gaussian"
    order: PerAxis[Annotated[int, Field(ge=0, le=16)]] = (0, 0)

    def apply(self, signal: Signal) -> Signal:
        return self.filter(signal, self.bell(self.order))


class Unsharp(Blur):
    """x + amount * (x - blurred)."""

    op: Literal["unsharp"] = "unsharp"
    amount: FiniteFloat = 1.0

    def apply(self, signal: Signal) -> Signal:
        kernel = self.bell()
        blurred = self.filter(signal, kernel)
        sharp = self.edges(kernel).anchors(signal.node)
        if signal.holes and self.fill_holes:
            sharp = pointwise("known_or", sharp, blurred.node)
        detail = pointwise("sub", sharp, blurred.node)
        return blurred.but(pointwise("fma", detail, self.amount, sharp))


class Box(Filter):
    """The mean of a rectangle."""

    op: Literal["box"] = "box"
    size: PerAxis[PositiveInt]

    def apply(self, signal: Signal) -> Signal:
        kernels.check_extent(max(self.size))
        return self.filter(signal, kernels.separable(*(np.full(n, 1 / n) for n in self.size)))


class Disk(Filter):
    """The mean where x² + y² <= radius²."""

    op: Literal["disk"] = "disk"
    radius: Length

    def apply(self, signal: Signal) -> Signal:
        return self.filter(signal, kernels.disk(self.radius))


class Sobel(Filter):
    """The gradient's magnitude, or its part along one axis."""

    op: Literal["sobel"] = "sobel"
    axis: Literal["x", "y"] | None = None

    def apply(self, signal: Signal) -> Signal:
        across = np.outer([1.0, 2.0, 1.0], [-1.0, 0.0, 1.0])
        if self.axis:
            return self.filter(signal, Kernel((across if self.axis == "x" else across.T,)))
        signal.real()
        x, y = (self.filter(signal, Kernel((weights,))) for weights in (across, across.T))
        return x.but(pointwise("hypot", x.node, y.node))


class Laplace(Filter):
    """The sum of second differences along both axes."""

    op: Literal["laplace"] = "laplace"

    def apply(self, signal: Signal) -> Signal:
        return self.filter(signal, Kernel((np.array([[0.0, 1, 0], [1, -4, 1], [0, 1, 0]]),)))
