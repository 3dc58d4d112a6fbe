"""Stages: runs of operations fused so that their intermediates never reach main memory."""

import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache

import numpy as np

from haloband.planner.devices import Device
from haloband.planner.graph import Node, demands, densities, readers
from haloband.planner.ops import Pad, Pointwise, device_of
from haloband.planner.ranges import AXES, COLUMNS, ROWS, Axis, Span, Spans, ceil_to
from haloband.planner.rolling import roll

CACHE = 512 << 10
"""Bytes of rings that stay in a core's own cache."""
LEAST_BLOCK = 1024
"""Columns."""
STEP_SAMPLES = 4096
"""The fewest samples of the result that a step makes."""
ROWS_AT_ONCE = 4
"""Leaves work on up to this many rows together."""
FEW_CHANNELS = 8
"""Fewer would leave most of a vector empty, so they run as planes."""


@dataclass(frozen=True, eq=False)
class Stage:
    nodes: tuple[Node, ...]
    """Inputs before their readers; the last is the stage's result."""
    inputs: tuple[Node, ...]
    """The source, or results of earlier stages."""
    interleaved: bool
    """Whether the image's channels lie side by side."""
    tiled: bool = False
    """Whether the job has layers that need channels side by side, so that its others follow."""
    statistic: Node | None = None
    """What its result is gathered into, if that is all it is made for."""

    @property
    def output(self) -> Node:
        return self.nodes[-1]

    @cached_property
    def device(self) -> Device:
        return device_of(self.output)

    def interleaves(self, node: Node) -> bool:
        """Whether `node` is best held with its channels side by side."""
        return node.channels > 1 and (
            self.interleaved or (self.tiled and node.channels >= FEW_CHANNELS)
        )

    @cached_property
    def computed(self) -> list[Node]:
        return [node for node in self.nodes if node not in self.inputs]

    @cached_property
    def planewise(self) -> bool:
        """Whether it runs one channel after another."""
        alike = len({node.channels for node in self.nodes}) == 1
        return (
            alike
            and not self.interleaved
            and not self.tiled
            and all(n.op.planewise for n in self.computed)
        )

    @cached_property
    def density(self) -> tuple[dict[Node, Fraction], ...]:
        """By axis: samples of each node for one sample of the result."""
        return tuple(densities(self.nodes, axis) for axis in AXES)

    @cached_property
    def period(self) -> tuple[int, ...]:
        """By axis: results this far apart are computed in the same way, edges aside."""
        return tuple(
            math.lcm(*((n.op.period(axis) / density[n]).numerator for n in self.computed))
            for axis, density in zip(AXES, self.density, strict=True)
        )

    @cached_property
    def tile(self) -> tuple[int, ...]:
        """By axis: cuts between results waste least at multiples of this."""
        return tuple(
            max((math.ceil(n.op.tile(axis) / density[n]) for n in self.computed), default=1)
            for axis, density in zip(AXES, self.density, strict=True)
        )

    @cached_property
    def wraps_columns(self) -> bool:
        return any(reach.border == "wrap" for n in self.computed for reach in n.reaches[COLUMNS])

    def demands(self, span: Span, axis: Axis) -> dict[Node, Spans]:
        return demands(self.nodes, Spans(*span), axis, self.inputs)

    def window(self, span: Span, axis: Axis) -> list[list[Span]]:
        """For each input, the parts of it that `span` of the result reads."""
        needed = self.demands(span, axis)
        return [needed[node].one().wrapped(node.size[axis]) for node in self.inputs]

    @cached_property
    def windows(self) -> Callable[[Span, Span], list[tuple[Node, list[Span], Span]]]:
        """For rows and columns of the result: each input, and the rows and columns read of it."""
        stage = weakref.proxy(self)

        @lru_cache(256)
        def windows(rows: Span, columns: Span) -> list[tuple[Node, list[Span], Span]]:
            found = zip(
                stage.inputs, stage.window(rows, ROWS), stage.window(columns, COLUMNS), strict=True
            )
            # Padding alone reads nothing, but a leaf still needs an array to look at.
            return [
                (
                    node,
                    down or [Span(0, 1)],
                    Span(across[0].start, across[-1].stop) if across else Span(0, 1),
                )
                for node, down, across in found
            ]

        return windows

    def is_inner(self, rows: Span) -> bool:
        """Whether these rows of the result are clear of the top and bottom at every node."""
        wanted = self.demands(rows, ROWS)
        for node in self.computed:
            for source, reach in zip(node.inputs, node.reaches[ROWS], strict=True):
                start, stop = reach.reads(wanted[node])
                if start < 0 or stop > source.size[ROWS]:
                    return False
        return True

    def placing(self, rows: Span, windows: Iterable[Iterable[Span]]) -> Hashable:
        """Equal for strips that differ only in where they are. `windows` are rows of each input."""
        inner = self.is_inner(rows)
        moved = (rows.start - rows.start % self.period[ROWS]) * inner
        places = (
            tuple((span.start - moved * self.density[ROWS][node], span.size) for span in spans)
            for node, spans in zip(self.inputs, windows, strict=True)
        )
        return inner, rows.start - moved, rows.size, *places

    def __reduce__(self) -> tuple[type["Stage"], tuple[object, ...]]:
        return Stage, (self.nodes, self.inputs, self.interleaved, self.tiled, self.statistic)

    @cached_property
    def overlap(self) -> tuple[dict[Node, int], ...]:
        """By axis: the most samples of each node that a run of results needs beyond its share."""
        return tuple(self._overlap(axis) for axis in AXES)

    def _overlap(self, axis: Axis) -> dict[Node, int]:
        tile, cuts = self.tile[axis], self.period[axis] // self.tile[axis] + 1
        starts = np.arange(min(cuts, 1024)) * tile
        reads = {self.output: Spans(starts, starts + tile)}
        for node in reversed(self.computed):
            for source, reach in zip(node.inputs, node.reaches[axis], strict=True):
                read = reach.reads(reads[node])
                reads[source] = reads[source].hull(read) if source in reads else read
        return {
            node: max(int((stop - start).max()) - _times(tile, self.density[axis][node]), 0)
            for node, (start, stop) in reads.items()
        }

    def extent(self, node: Node, axis: Axis, count: int) -> int:
        """The most samples of `node` that `count` results need, cut at a multiple of `tile`."""
        share = _times(ceil_to(count, self.tile[axis]), self.density[axis][node])
        return min(share + self.overlap[axis][node], node.size[axis])

    def halo(self, axis: Axis) -> int:
        """How many results' worth of overlap a cut along `axis` costs."""
        return self._halos[axis]

    @cached_property
    def _halos(self) -> list[int]:
        axes = zip(self.overlap, self.density, strict=True)
        return [
            max(_times(extra[n], 1 / density[n]) for n in self.nodes) for extra, density in axes
        ]

    @cached_property
    def step(self) -> int:
        """Rows of the result made before moving on to the next node."""
        density = self.density[ROWS]
        windows = [node for node in self.computed if node.op.rows_at_once() > 1]
        last = windows[-1].op.rows_at_once() / density[windows[-1]] if windows else 1
        step = math.ceil(max(ROWS_AT_ONCE / min(density.values()), last))
        # Calls on a narrow image take more rows, to be worth making.
        row = self.output.size[COLUMNS] * (1 if self.planewise else self.output.channels)
        return step * max(1, STEP_SAMPLES // (step * row))

    @cached_property
    def rings(self) -> dict[Node, int]:
        """Bytes for each column of the ring that a node's rows may pass through."""
        height = self.output.size[ROWS]
        sample = Span(max(0, height - 2 * self.halo(ROWS) - 4 * self.step), height)
        rolled = roll(self.nodes, sample, self.step, self.inputs)
        return {
            node: (max(rolled[node].ring, self.step * (node is self.output)) + ROWS_AT_ONCE)
            * self.pixel_bytes(node)
            for node in self._stored()
        }

    def pixel_bytes(self, node: Node) -> int:
        """Of the channels that are worked on together."""
        return (1 if self.planewise else node.channels) * node.dtype.itemsize

    def _stored(self) -> Iterator[Node]:
        """The nodes whose rows are not another node's, and need not stay in registers."""
        read_by = readers(self.nodes)
        for node in self.nodes:
            reader = read_by[node][0] if len(read_by[node]) == 1 else None
            fused = reader and isinstance(reader.op, Pointwise) and len(reader.inputs) == 1
            if node in self.inputs or not (fused or isinstance(node.op, Pad)):
                yield node

    @cached_property
    def block(self) -> int:
        """Columns of the result in a column block: few enough for its rings to stay in cache."""
        if self.device.gpu:
            return self.output.size[COLUMNS]
        density = self.density[COLUMNS]
        column = sum(size * density[node] for node, size in self.rings.items())
        # Main memory is read and written fastest in long runs, even if rings then spill to L3.
        least = LEAST_BLOCK / math.sqrt(max(density.values()) * min(density.values()))
        least /= self.output.channels if self.interleaved and not self.tiled else 1
        columns = max(int(CACHE / column), 8 * self.halo(COLUMNS), int(least))
        tile = self.tile[COLUMNS]
        if tile > 64:
            return max(1, int(CACHE / column) // tile) * tile
        return int(ceil_to(columns, math.lcm(tile, 64)))

    @property
    def operations(self) -> list[str]:
        nodes = [*self.computed, *filter(None, [self.statistic])]
        return [str(node.op) for node in nodes] or ["copy"]

    def __str__(self) -> str:
        return ", ".join(self.operations)


def _times(count: int, ratio: Fraction) -> int:
    """Rounded up."""
    return -(-count * ratio.numerator // ratio.denominator)
