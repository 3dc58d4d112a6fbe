"""Winograd's minimal filtering: 3x3 and 5x5 layers with a quarter of the products, or fewer."""

from dataclasses import dataclass

from haloband.planner.graph import Node
from haloband.planner.ops import Conv, Pad, Pair, Pointwise, device_of, pad
from haloband.planner.ranges import AXES, Axis, Border, Reach, ceil_to

TILE = 4
"""Outputs along each side of a tile."""
POINTS = {3: (1.0, 2.0), 5: (1.0, 2.0, 0.5)}
"""By kernel size: where polynomials are sampled, with both signs, besides zero and infinity."""
TILES_AT_ONCE = 48
"""Enough to pay for reading the weights."""
STAGGERED_FROM = 96
"""On a smaller image, the extra tiles of a shifted grid cost more than its thinner halo saves."""


@dataclass(frozen=True, eq=False)
class Winograd(Conv):
    """A `Conv` of stride 1 on a grid of tiles. Its input is padded to whole tiles."""

    phase: Pair = (0, 0)
    """The first tile starts this far before the first output."""
    width: int = 1
    """Of the result."""

    @property
    def side(self) -> int:
        """Of a tile of inputs."""
        return TILE + int(self.weights.shape[-1]) - 1

    def reach(self, axis: Axis, index: int) -> Reach:
        phase = self.phase[axis]
        return Reach(self.extent(axis), offset=phase, tile=TILE * self.dilation[axis], phase=phase)

    def rows_at_once(self) -> int:
        across = -(-self.width // TILE) * self.dilation[0]
        return self.tile(0) * -(-TILES_AT_ONCE // across)

    def work(self) -> float:
        outputs, inputs = len(self.weights) // self.groups, self.weights.shape[1]
        products = inputs * ceil_to(outputs, 16)
        transforms = 1.5 * self.side * (ceil_to(inputs, 16) + ceil_to(outputs, 16))
        return float(self.side**2 / TILE**2 * (products + transforms) / outputs)

    def scratch(self, itemsize: int) -> int:
        inputs, outputs = (ceil_to(n, 16) for n in self.weights.shape[:2])
        return int(itemsize * self.side**2 * (2 * inputs * outputs + 64 * (inputs + outputs)))


def winograd(node: Node, op: Conv, before: Pair, after: Pair, border: Border) -> Node | None:
    """The layer in tiles, if they suit it and are faster."""
    rows, columns = op.weights.shape[2:]
    if rows != columns or rows not in POINTS or op.stride != (1, 1) or max(op.dilation) > 16:
        return None
    if device_of(node).gpu:
        return None
    height, width = (node.size[a] + before[a] + after[a] for a in AXES)
    size = op.output_size((height, width))
    earlier = _earlier_phase(node)
    phase, extra = [0, 0], [0, 0]
    for axis in AXES:
        tile = TILE * op.dilation[axis]
        if earlier and size[axis] >= STAGGERED_FROM and op.dilation[axis] == 1:
            # Reads then start on the earlier layer's grid, so halos round out on one side only.
            phase[axis] = (earlier[axis] - before[axis]) % tile
        extra[axis] = -(size[axis] + phase[axis]) % tile
    tiled = Winograd(op.weights, (1, 1), op.dilation, op.groups, (phase[0], phase[1]), size[1])
    covered = (size[0] + phase[0] + extra[0]) * (size[1] + phase[1] + extra[1])
    if 1.1 * tiled.work() * covered >= op.work() * size[0] * size[1]:
        return None
    # What lies under a tile but under no output's window only has to be of ordinary size.
    filler = border if any(before + after) else "constant"
    wider = (before[0] + phase[0], before[1] + phase[1]), (after[0] + extra[0], after[1] + extra[1])
    return pad(node, *wider, filler).then(tiled, channels=len(op.weights), size=size)


def _earlier_phase(node: Node) -> Pair | None:
    """The phase of the tiles that made `node`, if any did."""
    rows = columns = 0
    while isinstance(node.op, Pointwise | Pad):
        if isinstance(node.op, Pad):
            rows, columns = rows - node.op.before[0], columns - node.op.before[1]
        node = node.inputs[0]
    if isinstance(node.op, Winograd):
        return node.op.phase[0] + rows, node.op.phase[1] + columns
    return None
