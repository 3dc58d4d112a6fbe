"""Bringing each channel to a standard range, by statistics of the whole image."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from haloband.planner.layers import statistics
from haloband.planner.ops import pointwise
from haloband.planner.signal import Signal
from haloband.planner.steps.base import Step

Percent = Annotated[float, Field(ge=0, le=100)]


class Standardize(Step):
    """Zero mean and unit variance; or two `percentiles` mapped to 0 and 1."""

    op: Literal["standardize"] = "standardize"
    percentiles: tuple[Percent, Percent] | None = None

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.percentiles and self.percentiles[0] >= self.percentiles[1]:
            raise ValueError("percentiles must be [low, high], with low below high")
        return self

    def apply(self, signal: Signal) -> Signal:
        node = signal.real()
        if not self.percentiles:
            return signal.but(statistics.standardized(node, holes=signal.holes), keeps_range=False)
        found = statistics.percentiles(node, self.percentiles, holes=signal.holes)
        low, high = statistics.parts(found, 2)
        return signal.but(
            statistics.rescaled(node, low, pointwise("sub", high, low)), keeps_range=False
        )
