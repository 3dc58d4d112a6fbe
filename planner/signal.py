"""What flows between steps: a node, and what its values mean."""

from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

from haloband.planner.errors import RefusedError
from haloband.planner.graph import Node


class Grid(NamedTuple):
    """Pixel `i` of an axis covers the source from `origin + i * spacing`, for `spacing` pixels."""

    origin: Fraction = Fraction(0)
    spacing: Fraction = Fraction(1)

    def resampled(self, centre: Fraction, step: Fraction = Fraction(1)) -> "Grid":
        """The grid whose pixel `i` is centred on this one's pixel `centre + i * step`."""
        return Grid(self.origin + (centre + (1 - step) / 2) * self.spacing, step * self.spacing)


@dataclass(frozen=True)
class Signal:
    node: Node
    holes: bool = False
    """Whether NaN means missing, rather than being a number."""
    is_complex: bool = False
    """Whether channels alternate between real and imaginary parts."""
    keeps_range: bool = True
    keeps_channels: bool = True
    classes: int | None = None
    """How many labels there are, if the values are labels."""
    grid: tuple[Grid, Grid] = (Grid(), Grid())

    def but(self, node: Node, **changes: Any) -> "Signal":
        """A later signal. It holds quantities unless `classes` is given again."""
        changes.setdefault("classes", None)
        return replace(self, node=node, **changes)

    def real(self) -> Node:
        """The node, for a step that has no meaning for complex samples."""
        if self.is_complex:
            raise RefusedError("complex samples are not supported here: take abs first")
        return self.node
