"""Steps that look at one sample at a time."""

import math
import re
from typing import Any, Literal, Self

import numpy as np
from pydantic import FiniteFloat, field_validator, model_validator

from haloband.planner.errors import RefusedError
from haloband.planner.image import Array
from haloband.planner.ops import Conv, pointwise, slide
from haloband.planner.signal import Signal
from haloband.planner.steps.base import PerChannel, Step


def _per_channel(name: str, values: tuple[float, ...], signal: Signal, imaginary: int) -> Array:
    """`values` for the node's channels, times `imaginary` for those that are imaginary parts."""
    channels = signal.node.channels // (1 + signal.is_complex)
    if len(values) not in (1, channels):
        raise RefusedError(f"{name} has {len(values)} values: give one, or {channels}")
    if signal.is_complex:
        return np.outer(np.broadcast_to(values, channels), [1, imaginary])
    return np.array(values)


class Scale(Step):
    """x * factor + offset, each one number or one for each channel."""

    op: Literal["scale"] = "scale"
    factor: PerChannel[FiniteFloat] = (1.0,)
    offset: PerChannel[FiniteFloat] = (0.0,)

    @field_validator("factor", mode="wrap")
    @classmethod
    def _fraction(cls, value: Any, check: Any) -> Any:
        """Text such as `1/255`."""
        parts = isinstance(value, str) and re.fullmatch(r"(-?\d{1,15})/([1-9]\d{0,15})", value)
        return check(int(parts[1]) / int(parts[2]) if parts else value)

    def apply(self, signal: Signal) -> Signal:
        factor = _per_channel("factor", self.factor, signal, 1)
        offset = _per_channel("offset", self.offset, signal, 0)
        unchanged = set(self.factor) == {1} and set(self.offset) == {0}
        node = pointwise("fma", signal.node, factor, offset)
        return signal.but(node, keeps_range=signal.keeps_range and unchanged)


class Clip(Step):
    """Limits samples to a range."""

    op: Literal["clip"] = "clip"
    min: FiniteFloat | None = None
    max: FiniteFloat | None = None

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("give min, max or both")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("min is above max: swap them")
        return self

    def apply(self, signal: Signal) -> Signal:
        low = -math.inf if self.min is None else self.min
        high = math.inf if self.max is None else self.max
        return signal.but(pointwise("clip", signal.real(), low, high))


class Abs(Step):
    """The absolute value, or the magnitude of a complex sample."""

    op: Literal["abs"] = "abs"

    def apply(self, signal: Signal) -> Signal:
        node = signal.node
        if not signal.is_complex:
            return signal.but(pointwise("abs", node))
        count = node.channels // 2
        real, imaginary = (
            slide(node, Conv(np.tile(part, count).reshape(count, 2, 1, 1), groups=count))
            for part in ([1.0, 0.0], [0.0, 1.0])
        )
        return signal.but(pointwise("hypot", real, imaginary), is_complex=False, keeps_range=False)


class Relu(Step):
    """Negative samples become zero."""

    op: Literal["relu"] = "relu"

    def apply(self, signal: Signal) -> Signal:
        return signal.but(pointwise("relu", signal.real()))


class Sigmoid(Step):
    """1 / (1 + exp(-x))."""

    op: Literal["sigmoid"] = "sigmoid"

    def apply(self, signal: Signal) -> Signal:
        return signal.but(pointwise("sigmoid", signal.real()), keeps_range=False)


class Threshold(Step):
    """1 where a sample is above `value`, and 0 elsewhere."""

    op: Literal["threshold"] = "threshold"
    value: FiniteFloat

    def apply(self, signal: Signal) -> Signal:
        node = pointwise("above", signal.real(), self.value)
        if signal.holes:
            node = pointwise("holes_of", node, signal.node)
        return signal.but(node, keeps_range=False, classes=2)
