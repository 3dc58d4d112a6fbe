"""Memory on the card: where the tensors between launches lie, and what a strip needs in all."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from haloband.planner.gpu.schedule import Schedule, by_cufft, schedule
from haloband.planner.graph import Node, Spread, Statistic, unspread
from haloband.planner.layers.resampling import Resample
from haloband.planner.layers.statistics import BINS, SORTED_AT_ONCE, Percentiles, SortedPercentiles
from haloband.planner.ops import Fourier, Pad, Pair, Window
from haloband.planner.ranges import AXES, COLUMNS, ROWS, Span, ceil_to
from haloband.planner.recipe import Recipe
from haloband.planner.stages import Stage

ALIGNMENT = 512
"""Bytes."""
ROW_MULTIPLE = 16
"""Rows of a tensor start this many samples apart, or a multiple of it."""
RING_BYTES = 4 << 20
"""The pinned memory of a thread that feeds a card. It is small enough to stay in cache."""
CONVEYOR_RING_BYTES = 2 * RING_BYTES
"""A conveyor's threads use both ways of the bus at once."""
BATCH_SAMPLES = 8 << 20
"""Complex samples that are transformed together, unless one pair of tiles has more."""
EXACT_SHARE = 8
"""The exact path takes a batch that is this many times smaller."""
HISTOGRAMS = 8
"""That a plane is counted into."""
SORTING = 16
"""PyTorch's copies of what it sorts, with their indices."""


class Arena(NamedTuple):
    offsets: dict[Node, int]
    size: int


def lay_out(schedule: Schedule, frames: int, size_of: Callable[[Node], Pair]) -> Arena:
    """Largest first, each at the lowest offset that is free for as long as it is alive."""
    lives: dict[Node, Span] = {}
    for number, launch in enumerate(schedule.launches):
        for node in (launch.target, *launch.reads):
            lives[node] = Span(lives.get(node, Span(number, 0)).start, number + 1)
    sizes = {
        node: tensor_bytes((frames, node.channels, *size_of(node)), dtype.itemsize)
        for node, dtype in schedule.types.items()
    }
    placed: dict[Node, Span] = {}
    for node in sorted(sizes, key=sizes.__getitem__, reverse=True):
        start = 0
        for taken in sorted(at for n, at in placed.items() if lives[n].overlap(lives[node]).size):
            if taken.start >= start + sizes[node]:
                break
            start = max(start, taken.stop)
        placed[node] = Span(start, start + sizes[node])
    size = max((span.stop for span in placed.values()), default=0)
    return Arena({node: span.start for node, span in placed.items()}, size)


def tensor_bytes(shape: Sequence[int], itemsize: int) -> int:
    """`shape` ends with its columns."""
    samples = math.prod(shape[:-1]) * ceil_to(shape[-1], ROW_MULTIPLE)
    return int(ceil_to(samples * itemsize, ALIGNMENT))


def pairs_at_once(node: Node) -> int:
    """The batch of a `Fourier` node. cuFFT picks kernels by it, so no strip has a say."""
    op = node.op
    assert isinstance(op, Fourier)
    pairs = node.channels * math.prod(-(-node.size[axis] // op.tile(axis)) for axis in AXES)
    most = max(1, BATCH_SAMPLES // math.prod(op.transform))
    return max(math.ceil(pairs / math.ceil(pairs / most)), most // 16)


def crossing_bytes(recipe: Recipe, stage: Stage, shape: tuple[int, int, int]) -> tuple[int, int]:
    """What a strip sends over the bus, and what it gets back."""
    frames, rows, columns = shape

    def size(node: Node) -> int:
        image = {recipe.input: recipe.source, recipe.output: recipe.result}.get(node)
        itemsize = (
            image.dtype.itemsize * image.channels // node.channels if image else node.dtype.itemsize
        )
        itemsize = max(itemsize, node.dtype.itemsize * (recipe.input is recipe.output))
        extents = stage.extent(node, ROWS, rows), stage.extent(node, COLUMNS, columns)
        return tensor_bytes((frames, node.channels, *extents), itemsize)

    sent = sum(size(node) for node in stage.inputs if not isinstance(node.op, Spread))
    return sent, size(stage.output)


def packing_bytes(stage: Stage) -> int:
    """On the host, while one operation's weights or spectrum are made."""
    ops = [node.op for node in stage.computed if isinstance(node.op, Window)]
    sizes = (math.prod(op.transform) if isinstance(op, Fourier) else op.weights.size for op in ops)
    return 40 * max(sizes, default=0)


class Need:
    """The bytes on a card for strips of a stage, and of the stages that it computes on demand."""

    def __init__(
        self,
        recipe: Recipe,
        stage: Stage,
        on_demand: Sequence[Stage],
        buffers: int,
        arenas: int = 1,
    ) -> None:
        """`buffers` strips cross the bus at once. They take turns with so many `arenas`."""
        self._recipe, self._stage, self._buffers, self._arenas = recipe, stage, buffers, arenas
        converts = stage.output is recipe.output and recipe.result.dtype != stage.output.dtype
        self._schedule = schedule(stage, stage.inputs, converts=converts)
        self._earlier = [
            Need(recipe, each, on_demand, max(buffers, 1))
            for each in on_demand
            if each.output in map(unspread, stage.inputs)
        ]

    def __call__(self, shape: tuple[int, int, int]) -> int:
        stage, (frames, rows, columns) = self._stage, shape
        sent, returned = crossing_bytes(self._recipe, stage, shape)
        total = self._buffers * (sent + returned) + self._gathering(frames, returned)
        if not self._buffers:
            total += self._copied(sent, returned, whole=rows >= stage.output.size[ROWS])
        for node in stage.inputs:
            if isinstance(node.op, Spread | Statistic):
                # One pixel of each frame comes from the host, wherever the job's tensors are.
                pixels = tensor_bytes((frames, node.channels, 1, 1), node.dtype.itemsize)
                total += max(self._buffers, 1) * pixels
        for need in self._earlier:
            node, extents = need._stage.output, (1, 1)
            if node in stage.inputs:
                extents = stage.extent(node, ROWS, rows), stage.extent(node, COLUMNS, columns)
            total += need((frames, *extents))
        return total + _leaf_bytes(self._schedule, shape, self._arenas)

    def _gathering(self, frames: int, strip: int) -> int:
        """For a statistic, whose `strip` is in no buffer if the job's tensors are on the card."""
        if not (node := self._stage.statistic):
            return 0
        total, source = strip * (not self._buffers), self._stage.output
        if isinstance(node.op, Percentiles):
            # A table, and its sum.
            total += 12 * HISTOGRAMS * BINS + 2 * ALIGNMENT
        if isinstance(node.op, SortedPercentiles) and not self._buffers:
            planes = frames * source.channels * node.op.plane
            total += 3 * planes + SORTING * min(planes, SORTED_AT_ONCE * source.dtype.itemsize)
        return total

    def _copied(self, sent: int, returned: int, *, whole: bool) -> int:
        """On the card, a window in pieces is joined, and complex planes are parted."""
        stage, recipe = self._stage, self._recipe
        kept = any(n is not recipe.input and not isinstance(n.op, Spread) for n in stage.inputs)
        wraps = any(reach.border == "wrap" for n in stage.computed for reach in n.reaches[ROWS])
        parted = recipe.source.dtype.kind == "c"
        return sent * (2 * kept + (wraps and not whole) + parted) + returned * parted


def _leaf_bytes(schedule: Schedule, shape: tuple[int, int, int], arenas: int) -> int:
    """Arenas, tables, packed weights and transforms."""
    stage, (frames, rows, columns) = schedule.stage, shape

    def size_of(node: Node) -> Pair:
        return stage.extent(node, ROWS, rows), stage.extent(node, COLUMNS, columns)

    total, transforms = arenas * lay_out(schedule, frames, size_of).size, 0
    for node in stage.computed:
        # Tables outlast their strips.
        if isinstance(node.op, Resample):
            total += node.op.taps * (4 + node.dtype.itemsize) * node.size[node.op.axis]
        elif isinstance(node.op, Pad) and node.op.border != "constant":
            total += 5 * sum(node.size) + 16 * ALIGNMENT
        if isinstance(node.op, Fourier):
            batch, area = pairs_at_once(node) * by_cufft(node), math.prod(node.op.transform)
            quick, exact = 8 * node.dtype.itemsize * batch, 112 * math.ceil(batch / EXACT_SHARE)
            transforms = max(transforms, area * max(quick, exact))
            total += 48 * area
        if isinstance(node.op, Window):
            weights = node.op.weights
            total += 16 * ceil_to(len(weights), 1 if node.op.planewise else 16) * weights[0].size
    return total + transforms
