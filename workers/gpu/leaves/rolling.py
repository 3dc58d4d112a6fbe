"""Stencils that roll down the image. A thread owns a few neighbouring samples of each row.

It loads each row of input once, adds it to the partial sums of every output row that reads it,
and so finishes one output row. A separable filter sums the row first. Several stencils may roll
together, as the two of a gradient do, or those of values and of their validity.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, product
from typing import NamedTuple

from haloband.planner.gpu.schedule import ROLLED_SPAN, Launch
from haloband.planner.graph import Node
from haloband.planner.ops import Stencil
from haloband.planner.ranges import COLUMNS, ROWS, ceil_to
from haloband.workers.gpu.leaves.code import BOOL, WARP, Call, Value, Variable
from haloband.workers.gpu.leaves.gather import in_fours
from haloband.workers.gpu.leaves.reader import Reader
from haloband.workers.gpu.leaves.site import Site
from haloband.workers.gpu.leaves.terms import Term, passes_of, taps_of
from haloband.workers.gpu.leaves.view import Place, Run

THREADS = WARP
LIGHT_TAPS = 25
"""Up to here, memory is the limit."""
BARE_LOADS = 32
"""Of a thread in one row."""

Sums = list[list[Value]]
"""By row, then by lane."""


class Tile(NamedTuple):
    """None of this changes the bits."""

    lanes: int
    """Samples of a row that a thread makes."""
    unrolled: int
    """Rows in one turn of the loop."""
    registers: int
    """Left to itself, the compiler takes all that the tiles at the edges could use."""
    rows: int
    """Of a program."""
    ahead: int
    """Rows are asked for this many before they are loaded."""
    bare: bool
    """Whether unaligned rows are loaded sample by sample, and not through shared memory."""


def choices(site: Site, launch: Launch) -> Iterator[Callable[[], Call]]:
    passes = [node for base in launch.bases for node in passes_of(launch, base)]
    span = max(node.reaches[COLUMNS][0].size for node in passes) - 1
    channels = launch.node.channels
    depth = (
        channels if site.stage.interleaves(launch.node) and span * channels <= ROLLED_SPAN else 1
    )
    for tile in _tiles(site, launch, passes, span * depth):
        yield partial(lambda tile: Rolling(site, launch, depth, tile).call(), tile)


def _tiles(site: Site, launch: Launch, passes: Sequence[Node], span: int) -> list[Tile]:
    """The first is about the best on an H100."""
    words, heights = (
        max(n.dtype.itemsize for n in passes) // 4,
        [n.reaches[ROWS][0].size for n in launch.bases],
    )
    sums, taps, warming = (
        words * sum(heights),
        sum(len(taps_of(n)) for n in passes),
        max(heights) - 1,
    )
    lanes = min(4 // words, 4 if sums <= 34 else 2 if sums <= 60 else 1)
    loads, light = span + lanes, taps <= LIGHT_TAPS
    unrolled = max(1, min(max(4, 8 // lanes), 800 // (taps * lanes + 1), 56 // loads))
    samples = unrolled * (min(loads, 104) * len(heights) + lanes)
    needed = sums * lanes + words * samples + (24 if light or not warming else 48)
    # Memory is read fastest by short programs. Those with more to compute warm up less often,
    # unless that leaves too few of them to fill the card.
    rows = min(max(3 * warming, 6), 12) if light else max(12, 16 * warming)
    down, across = site.spans[launch.target]
    tiles = math.ceil(site.frames * launch.node.channels * across.size / (THREADS * lanes))
    slots = site.card.processors * (16 if warming > 12 else 40)
    rows = min(rows, max(math.ceil(down.size / max(1, slots // tiles)), 8))
    registers, ahead = min(ceil_to(needed, 8), 255), 2 * unrolled * (not light)
    usual = Tile(lanes, unrolled, registers, rows, ahead, loads <= BARE_LOADS)
    others = [usual._replace(rows=count) for count in (rows // 2, rows * 2)]
    return [usual, *others, usual._replace(bare=not usual.bare)]


class Rolling:
    def __init__(self, site: Site, launch: Launch, depth: int, tile: Tile) -> None:
        """`depth` channels lie side by side in a row; any others are taken as planes."""
        self.reader = reader = Reader(site, launch)
        self.code = code = reader.code
        self.depth, self.tile, self.shape = depth, tile, [THREADS, tile.lanes]
        self.terms = [Term(reader, base, depth, tile.lanes) for base in launch.bases]
        code.bare = tile.bare and not all(term.aligned for term in self.terms)
        self.warming = max(term.height for term in self.terms) - 1
        """Rows that a program reads before it finishes one."""
        width, planes = THREADS * tile.lanes, launch.node.channels // depth
        rows = ceil_to(tile.rows + self.warming, tile.unrolled) - self.warming
        tiles, blocks = -(-reader.columns.size * depth // width), -(-reader.rows.size // rows)
        self.programs = site.frames * planes * blocks * tiles
        # Planes that share their memory run side by side.
        near = planes if site.stage.interleaves(launch.node) else 1
        plane, rest = code.program().digit(near)
        across, rest = rest.digit(code.number("tiles", tiles))
        down, rest = rest.digit(code.number("blocks", blocks))
        self.plane, self.frame = (plane, rest) if near > 1 else rest.digit(planes)
        self.top = down * code.number("rows", rows) + reader.start(ROWS)
        self.count = (reader.stop(launch.target, ROWS) - self.top).at_most(
            code.number("rows", rows)
        )
        self.threads = across * width + code.lanes(THREADS) * tile.lanes
        self.vectors = (
            across * width + code.lanes(THREADS, 0, 2) * tile.lanes + code.lanes(tile.lanes, 1, 2)
        )
        first = max(-(-term.clear.start // width) for term in self.terms)
        last = min((term.clear.stop + tile.lanes - 1) // width for term in self.terms)
        self.inside = (across >= code.number("first", first)) & (across < code.number("last", last))

    def call(self) -> Call:
        reader, code, tile = self.reader, self.code, self.tile
        carried = [
            [[Variable(zero) for zero in self._zeros(term)] for _ in range(term.height - 1)]
            for term in self.terms
        ]
        written = self.vectors < in_fours(reader, reader.columns.size * self.depth)
        with code.loop(self.count + self.warming, tile.unrolled) as turn:
            # Loads come first and stores last, so that many loads are in flight at once.
            rows = [turn + (step - self.warming) for step in range(tile.unrolled)]
            loaded, stores = self._load(rows), []
            sums = [[[each.value for each in row] for row in term] for term in carried]
            for row in rows:
                place = self._place(
                    self.vectors, 0, self.top + row, written & ((row >= 0) & (row < self.count))
                )
                for number, term in enumerate(self.terms):
                    *sums[number], finished = self._added(term, loaded[row, term], sums[number])
                    reader.bind(term.node, place, _joined(finished, self.shape))
                stores.append(reader.finish(place))
            for store in stores:
                store()
            for variable, value in zip(chain(*chain(*carried)), chain(*chain(*sums)), strict=True):
                variable.value = value
        return code.call("rolling", self.programs, THREADS // WARP, registers=tile.registers)

    def _zeros(self, term: Term) -> list[Value]:
        return [self.code.full(0, term.node.dtype, [THREADS])] * self.tile.lanes

    def _place(self, offsets: Value, before: int, y: Value, mask: Value) -> Place:
        """Of the samples at `offsets` from `before` the launch's first."""
        first = self.reader.columns.start * self.depth - before
        channel, x = (offsets + self.code.number(("from", before), first)).digit(self.depth)
        run = Run(offsets, first, self.depth)
        return Place(self.frame, channel if self.depth > 1 else self.plane, y, x, mask, run)

    def _row(self, term: Term, row: Value) -> Value:
        """The last row of input that a program's output `row` reads."""
        y = (self.top + row + (term.height - 1)).at_least(self.top)
        return y.at_most(self.reader.stop(term.source, ROWS) - 1)

    def _load(self, rows: Sequence[Value]) -> dict[tuple[Value, Term], dict[int, Value]]:
        """For each row and term, by offset: its samples, or their sums along the row."""
        code, lanes = self.code, self.tile.lanes
        held = {
            (row, term): {
                at: Variable(self._zeros(term)[0])
                for at in (range(lanes) if term.along else term.offsets)
            }
            for row, term in product(rows, self.terms)
        }
        for inside in (True, False):
            with code.block(f"if {self.inside}" if inside else "else"):
                code.do("pass")
                loaded = [
                    {at: self._sample(*key, at, inside) for at in key[1].offsets} for key in held
                ]
                for row, term in held if inside and self.tile.ahead else ():
                    y = self._row(term, row + self.tile.ahead)
                    place = self._place(self.threads, term.phase, y, code.full(True, BOOL))
                    self.reader.read(term.source, place._replace(inside=(COLUMNS,), early=True))
                for ((_, term), variables), samples in zip(held.items(), loaded, strict=True):
                    if term.along:
                        (sums,) = self._weighted(term.along, samples, [self._zeros(term)])
                        samples = dict(enumerate(sums))
                    for at, variable in variables.items():
                        variable.value = samples[at]
        return {key: {at: each.value for at, each in row.items()} for key, row in held.items()}

    def _sample(self, row: Value, term: Term, offset: int, inside: bool) -> Value:
        reader, code, phase = self.reader, self.code, term.phase * inside
        number, lane = divmod(offset + phase, self.tile.lanes)
        offsets, mask = self.vectors + number * self.tile.lanes, code.full(True, BOOL, self.shape)
        if not inside:
            # The compiler cannot see that this adds zero, so it holds no addresses for the edges.
            offsets += row * code.number("zero", 0)
            mask = (
                offsets < (reader.stop(term.source, COLUMNS) - reader.start(COLUMNS)) * self.depth
            )
        place = self._place(offsets, phase, self._row(term, row), mask)
        vector = reader.read(term.source, place._replace(inside=(COLUMNS,) * inside))
        return code.remembered((vector, "lanes"), partial(_parted, vector, self.shape))[lane]

    def _added(self, term: Term, samples: dict[int, Value], sums: Sums) -> Sums:
        """Each of `sums` a row further on, after a new one. The last is finished."""
        if term.along is term.node:
            return [list(samples.values())]
        return self._weighted(term.node, samples, [self._zeros(term), *sums])

    def _weighted(self, node: Node, samples: dict[int, Value], sums: Sums) -> Sums:
        assert isinstance(node.op, Stencil)
        for y, x in taps_of(node):
            weight = self.reader.by_channel(node, (y, x), node.op.weights[:, y, x], self.plane)
            sums[y] = [
                samples[lane + x * self.depth].fma(weight, total)
                for lane, total in enumerate(sums[y])
            ]
        return sums


def _parted(vector: Value, shape: Sequence[int]) -> Sequence[Value]:
    """Each thread's vector as its samples. No data moves."""
    code, whole = vector.code, vector.new(f"tl.broadcast_to({vector}, {shape})")
    if shape[1] == 1:
        return [whole.new(f"tl.reshape({whole}, {shape[:1]})")]
    if shape[1] == 2:
        return code.halves(whole)
    even, odd = map(code.halves, code.halves(whole.new(f"tl.reshape({whole}, [{shape[0]}, 2, 2])")))
    return even[0], odd[0], even[1], odd[1]


def _joined(samples: Sequence[Value], shape: Sequence[int]) -> Value:
    def joined(parts: Sequence[Value]) -> str:
        return (
            f"tl.join({joined(parts[::2])}, {joined(parts[1::2])})" if parts[1:] else str(parts[0])
        )

    return samples[0].code.let(f"tl.reshape({joined(samples)}, {shape})", samples[0].dtype)
