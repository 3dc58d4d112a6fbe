"""Stages: runs of operations fused so that their intermediates never reach main memory."""

import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache

from haloband.planner.graph import Node, demands, densities, ordered, readers
from haloband.planner.ops import Pad, Pointwise, Rescale
from haloband.planner.ranges import AXES, COLUMNS, ROWS, Axis, Span, Spans, ceil_to
from haloband.planner.recipe import Recipe
from haloband.planner.rolling import roll

CACHE = 512 << 10
"""Bytes of rings that stay in a core's own cache."""
ROWS_AT_ONCE = 4
"""Leaves work on up to this many rows together."""


@dataclass(frozen=True, eq=False)
class Stage:
    nodes: tuple[Node, ...]
    """Inputs before their readers; the last is the stage's result."""
    inputs: tuple[Node, ...]
    """The source, or results of earlier stages."""
    interleaved: bool
    """Whether the image's channels lie side by side."""

    @property
    def output(self) -> Node:
        return self.nodes[-1]

    @cached_property
    def computed(self) -> list[Node]:
        return [node for node in self.nodes if node not in self.inputs]

    @cached_property
    def planewise(self) -> bool:
        """Whether it runs one channel after another."""
        return not self.interleaved and all(node.op.planewise for node in self.computed)

    @cached_property
    def density(self) -> tuple[dict[Node, Fraction], ...]:
        """By axis: samples of each node for one sample of the result."""
        return tuple(densities(self.nodes, axis) for axis in AXES)

    @cached_property
    def period(self) -> tuple[int, ...]:
        """By axis: results this far apart are computed in the same way, edges aside."""
        return tuple(
            math.lcm(*((n.op.period(axis) / density[n]).numerator for n in self.nodes))
            for axis, density in zip(AXES, self.density, strict=True)
        )

    @cached_property
    def tile(self) -> tuple[int, ...]:
        """By axis: cuts between results waste least at multiples of this."""
        return tuple(
            max(math.ceil(n.op.period(axis) / density[n]) for n in self.nodes)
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

    def __reduce__(self) -> tuple[type["Stage"], tuple[object, ...]]:
        return Stage, (self.nodes, self.inputs, self.interleaved)

    @cached_property
    def overlap(self) -> tuple[dict[Node, int], ...]:
        """By axis: the most samples of each node that a run of results needs beyond its share."""
        found = []
        for axis, density in zip(AXES, self.density, strict=True):
            extra = {self.output: 0}
            for node in reversed(self.computed):
                for source, reach in zip(node.inputs, node.reaches[axis], strict=True):
                    aligned = density[node] * self.tile[axis] == reach.tile and not extra[node]
                    slack = 0 if aligned and not reach.phase else 2 * (reach.tile - 1)
                    more = reach.size - (reach.per == 1)
                    more += math.ceil((extra[node] + slack) * reach.step / reach.per)
                    extra[source] = max(extra.get(source, 0), more)
            found.append(extra)
        return tuple(found)

    def extent(self, node: Node, axis: Axis, count: int) -> int:
        """The most samples of `node` that `count` results need, cut at a multiple of `tile`."""
        share = math.ceil(ceil_to(count, self.tile[axis]) * self.density[axis][node])
        return min(share + self.overlap[axis][node], node.size[axis])

    def halo(self, axis: Axis) -> int:
        """How many results' worth of overlap a cut along `axis` costs."""
        return max(math.ceil(self.overlap[axis][n] / self.density[axis][n]) for n in self.nodes)

    @cached_property
    def step(self) -> int:
        """Rows of the result made before moving on to the next node."""
        density = self.density[ROWS]
        windows = [node for node in self.computed if node.op.rows_at_once() > 1]
        last = windows[-1].op.rows_at_once() / density[windows[-1]] if windows else 1
        return math.ceil(max(ROWS_AT_ONCE / min(density.values()), last))

    @cached_property
    def rings(self) -> dict[Node, int]:
        """Bytes for each column of the ring that a node's rows may pass through."""
        height = self.output.size[ROWS]
        sample = Span(max(0, height - 2 * self.halo(ROWS) - 4 * self.step), height)
        rolled = roll(self.nodes, sample, self.step, self.inputs)
        return {
            node: (max(rolled[node].ring, self.step * (node is self.output)) + 2 * ROWS_AT_ONCE)
            * (1 if self.planewise else node.channels)
            * node.dtype.itemsize
            for node in self._stored()
        }

    def _stored(self) -> Iterator[Node]:
        """The nodes whose rows are not certain to be another node's, or to stay in registers."""
        read_by = readers(self.nodes)
        for node in self.nodes:
            fused = len(read_by[node]) == 1 and isinstance(read_by[node][0].op, Pointwise | Rescale)
            if node in self.inputs or not (fused and isinstance(node.op, Pointwise)):
                yield node

    @cached_property
    def block(self) -> int:
        """Columns of the result in a column block: few enough for its rings to stay in cache."""
        density = self.density[COLUMNS]
        column = sum(
            size * density[node]
            for node, size in self.rings.items()
            if not isinstance(node.op, Pad)
        )
        columns = max(int(CACHE / column), 8 * self.halo(COLUMNS), 64)
        tile = self.tile[COLUMNS]
        if tile > 64:
            return max(1, int(CACHE / column) // tile) * tile
        return int(ceil_to(columns, math.lcm(tile, 64)))

    def __str__(self) -> str:
        return ", ".join(str(node.op) for node in self.computed) or "copy"


def cut_stages(recipe: Recipe) -> tuple[Stage, ...]:
    """The recipe's stages, each after those it reads."""
    nodes = ordered(recipe.output)
    # `wrap` reads the far end of its input, which rolling rows have not reached or have left.
    cuts = {n.inputs[0] for n in nodes if isinstance(n.op, Pad) and n.op.border == "wrap"}
    cuts.add(recipe.input)
    outputs = [node for node in nodes[:-1] if node in cuts and node is not recipe.input]
    interleaved = recipe.source.interleaved or recipe.source.dtype.kind == "c"
    stages = []
    for output in [*outputs, recipe.output]:
        given = cuts - {output} | {recipe.input}
        members = tuple(ordered(output, given))
        stages.append(Stage(members, tuple(n for n in members if n in given), interleaved))
    return tuple(stages)
