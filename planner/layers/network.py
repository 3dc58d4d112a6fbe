"""Running a network, or one layer of it, on a signal."""

from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

from haloband.planner.graph import FLOAT32, Node
from haloband.planner.layers.channels import reduce
from haloband.planner.layers.resampling import resample
from haloband.planner.ops import Pair, Window, cast, pointwise
from haloband.planner.ranges import AXES
from haloband.planner.signal import Grid, Signal

HALF = Fraction(1, 2)


class Tensor(NamedTuple):
    """A node of a network, and where its pixels lie in the network's input."""

    node: Node
    grid: tuple[Grid, Grid] = (Grid(), Grid())
    classes: int | None = None

    def but(self, node: Node) -> "Tensor":
        return Tensor(node, self.grid)

    def resampled(self, node: Node, centres: list[Fraction], steps: list[Fraction]) -> "Tensor":
        """`node`, whose pixel `i` is centred on this one's pixel `centre + i * step`."""
        rows, columns = (self.grid[a].resampled(centres[a], steps[a]) for a in AXES)
        return Tensor(node, (rows, columns))

    def windowed(self, node: Node, op: Window, before: Pair) -> "Tensor":
        centres = [Fraction(op.extent(a) - 1, 2) - before[a] for a in AXES]
        return self.resampled(node, centres, [Fraction(step) for step in op.stride])

    def scattered(self, node: Node, op: Window, before: Pair) -> "Tensor":
        """The reverse of `windowed`, as under a transposed layer."""
        centres = [(before[a] - Fraction(op.extent(a) - 1, 2)) / op.stride[a] for a in AXES]
        return self.resampled(node, centres, [Fraction(1, step) for step in op.stride])


def run_network(
    signal: Signal, build: Callable[[Tensor], Tensor], *, planewise: bool = False
) -> Signal:
    """A network sees zero at missing samples, and its result is missing over them.

    A `planewise` one keeps channels apart, and so their holes.
    """
    source = cast(signal.real(), FLOAT32)
    node, grid, classes = build(Tensor(pointwise("known", source) if signal.holes else source))
    if signal.holes:
        holes = pointwise("holes_of", pointwise("constant", source, 0), source)
        holes = holes if planewise or holes.channels == 1 else reduce(holes, "sum")
        for axis in AXES:
            origin, spacing = grid[axis]
            holes = resample(holes, axis, node.size[axis], origin + spacing * HALF, spacing)
        node = pointwise("holes_of", node, holes)
    rows, columns = (
        Grid(outer.origin + inner.origin * outer.spacing, inner.spacing * outer.spacing)
        for outer, inner in zip(signal.grid, grid, strict=True)
    )
    kept = {} if planewise else {"keeps_range": False, "keeps_channels": False}
    return signal.but(node, grid=(rows, columns), classes=classes, **kept)
