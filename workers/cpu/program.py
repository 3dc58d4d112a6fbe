"""A linked stage laid out for one strip: rings, row tables, column blocks and a schedule."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from haloband.planner.graph import Node, demands
from haloband.planner.image import Array
from haloband.planner.ops import Join, Pad
from haloband.planner.ranges import COLUMNS, ROWS, Span, Spans, ceil_to, fold
from haloband.planner.rolling import roll
from haloband.planner.stages import Stage
from haloband.workers.cpu import abi
from haloband.workers.cpu.abi import LINE
from haloband.workers.cpu.buffers import aligned
from haloband.workers.cpu.linking import Link, Linked
from haloband.workers.cpu.lowering import is_interleaved


class Pieces(NamedTuple):
    """Which arrays hold the window of an input."""

    first_slot: int
    rows: Sequence[Span]
    """Of each array, in order."""
    columns: Span


class Ring(NamedTuple):
    offset: int
    """Into the arena."""
    pitch: int
    rows: int


class Place(NamedTuple):
    """Where the columns and channels of a ring or an array are."""

    origin: Array | int
    """The column at the start of a row, by block."""
    channel_pitch: int
    column_pitch: int
    row_bytes: int


class Program:
    """What the driver runs. It holds no address that changes from one strip to the next."""

    def __init__(
        self, stage: Stage, linked: Linked, rows: Span, columns: Span, inputs: Mapping[Node, Pieces]
    ) -> None:
        self._linked, self._inputs, self._rows, self._columns = linked, inputs, rows, columns
        self._rolls = roll(linked.nodes, rows, stage.step, inputs)
        self._wanted = demands(linked.nodes, _blocks(stage, columns), COLUMNS, inputs)
        self.steps = len(self._rolls[linked.nodes[-1]].fronts) - 1
        self._viewed = list(dict.fromkeys(rows for link in linked.links for rows, _ in link.views))
        self._slack = abi.ROWS_SLACK * max(
            int(link.record["stride_y"]) or 1 for link in linked.links
        )
        self.table_bytes = 8 * sum(self._span(node).size + self._slack for node in self._viewed)
        self._arrays: list[Array] = []

    def lay_out(self, tables: int, memory: int, steps: int) -> tuple[int, int]:
        """Puts row tables and working memory at these offsets of the arena.

        Returns the program's address, and where its memory ends.
        """
        linked = self._linked
        scratch = memory
        memory += ceil_to(max(map(self._scratch, linked.links)), LINE)
        self._places = self._place_all()
        self._rings = {}
        for node, place in self._places.items():
            if not linked.held(node):
                self._rings[node] = Ring(memory, place.row_bytes, self._rolls[node].ring)
                memory += place.row_bytes * self._rolls[node].ring
        entries, self._tables = [], {}
        offset = tables
        for node in self._viewed:
            start, stop = self._span(node)
            self._tables[node] = offset - 8 * start
            rows = np.minimum(np.arange(start, stop + self._slack), stop - 1)
            entries.append(np.stack(self._locate(node, rows), axis=1))
            offset += 8 * len(rows)
        leads = self._leads()
        calls = np.empty((len(self._wanted[linked.nodes[-1]].start), len(linked.links)), abi.CALL)
        for index, link in enumerate(linked.links):
            self._fill(calls[:, index], link, steps)
            calls["lead"][:, index] = leads[link.rows]
        calls["scratch"] = scratch
        table = np.concatenate(entries).astype(np.int64)
        fields = (self._kept(calls), *calls.shape, steps, max(leads.values()), linked.planes)
        header = np.array((*fields, self._kept(table), len(table), tables), abi.PROGRAM)
        return self._kept(header), memory

    def _scratch(self, link: Link) -> int:
        rows = link.packed.scratch_rows
        return rows * self._scratch_pitch(link) if rows else link.packed.scratch

    def _scratch_pitch(self, link: Link) -> int:
        node, (start, stop) = link.columns, self._wanted[link.columns]
        columns = int((stop - start).max()) + node.reaches[COLUMNS][0].size
        samples = columns * (node.channels if is_interleaved(node) else 1)
        return _odd_lines(samples * node.dtype.itemsize + 2 * LINE)

    def _kept(self, array: Array) -> int:
        self._arrays.append(array)
        return int(array.ctypes.data)

    def _span(self, node: Node) -> Span:
        fronts = self._rolls[node].fronts
        return Span(int(fronts[0]), int(fronts[-1]))

    def _place_all(self) -> dict[Node, Place]:
        linked = self._linked
        covered: dict[Node, Spans] = {}
        for node in linked.nodes:
            home, (start, stop) = linked.home(node), self._wanted[node]
            spans = Spans(start - _padding(node), stop - _padding(node))
            covered[home] = covered[home].hull(spans) if home in covered else spans
        places = {}
        for node, spans in covered.items():
            if held := linked.held(node):
                columns = self._inputs[node].columns if node in self._inputs else self._columns
                size = columns.size * abs(held.column_pitch)
                places[node] = Place(columns.start, held.channel_pitch, held.column_pitch, size)
                continue
            width, size = max(int((spans.stop - spans.start).max()), 0), node.dtype.itemsize
            if is_interleaved(node):
                pixel = node.channels * size
                places[node] = Place(spans.start, size, pixel, _odd_lines(width * pixel))
            else:
                plane = _odd_lines(width * size)
                places[node] = Place(spans.start, plane, size, _odd_lines(plane * node.channels))
        return places

    def _locate(self, node: Node, rows: Array) -> tuple[Array, Array]:
        """The slot of each of a node's `rows`, and its row within that slot."""
        if isinstance(node.op, Pad):
            source = node.inputs[0]
            inner = fold(rows - node.op.before[ROWS], source.size[ROWS], node.op.border)
            slots, lines = self._locate(source, inner)
            if inner.min() < 0:
                slots = np.where(inner < 0, abi.ABSOLUTE_SLOT, slots)
                lines = np.where(inner < 0, self._padding_row(source, node.op.value), lines)
            return slots, lines
        if node in self._inputs:
            pieces = self._inputs[node]
            starts = np.array([span.start for span in pieces.rows] or [0])
            piece = np.maximum(np.searchsorted(starts, rows, "right") - 1, 0)
            return pieces.first_slot + piece, rows - starts[piece]
        if node is self._linked.nodes[-1]:
            return np.full_like(rows, abi.OUTPUT_SLOT), rows - self._rows.start
        ring = self._rings[node]
        return np.full_like(rows, abi.ARENA_SLOT), ring.offset + rows % ring.rows * ring.pitch

    def _padding_row(self, node: Node, value: float) -> int:
        held = self._linked.held(node)
        dtype = held.dtype if held else node.dtype
        row = aligned(self._places[self._linked.home(node)].row_bytes // dtype.itemsize, dtype)
        with np.errstate(all="ignore"):
            row[:] = np.array(value).astype(dtype)
        return self._kept(row)

    def _leads(self) -> dict[Node, int]:
        """How many steps back each node must start, for the result to be right from now on."""
        leads = {self._linked.nodes[-1]: 0}
        for node in reversed(self._linked.nodes):
            for source in node.inputs:
                passes = isinstance(source.op, Pad) or isinstance(node.op, Join)
                age = 0 if passes or source in self._inputs else self._rolls[source].age
                leads[source] = max(leads.get(source, 0), leads[node] + age)
        return leads

    def _fill(self, calls: Array, link: Link, steps: int) -> None:
        calls[:] = link.record
        if link.packed.scratch_rows:
            calls["plane_pitch"] = self._scratch_pitch(link)
        fronts = self._rolls[link.rows].fronts
        early = np.full(steps - self.steps, fronts[0])
        calls["fronts"] = self._kept(np.concatenate([early, fronts]).astype(np.int64))
        start, stop = self._wanted[link.columns]
        calls["left"] = np.maximum(start, link.within.start)
        calls["right"] = np.minimum(stop, link.within.stop)
        for index, (rows, columns) in enumerate(link.views):
            place, view = self._places[self._linked.home(columns)], calls["views"][:, index]
            view["rows"] = self._tables[rows]
            view["shift"] = -(place.origin + _padding(columns)) * place.column_pitch
            view["shift"] += place.channel_pitch * (0 if index else link.channel)
            view["channel_pitch"] = place.channel_pitch if columns.channels > 1 else 0
            view["column_pitch"] = place.column_pitch


def _blocks(stage: Stage, columns: Span) -> Spans:
    """Column blocks of about equal width, cut on the stage's grid."""
    tile = stage.tile[COLUMNS]
    unit = tile if tile > 64 else math.lcm(tile, 64)
    width = min(
        ceil_to(math.ceil(columns.size / math.ceil(columns.size / stage.block)), unit), stage.block
    )
    starts = np.arange(columns.start - columns.start % tile, columns.stop, width)
    return Spans(np.maximum(starts, columns.start), np.minimum(starts + width, columns.stop))


def _padding(node: Node) -> int:
    """The columns that paddings have put before the samples in `node`'s ring or array."""
    return node.op.before[COLUMNS] + _padding(node.inputs[0]) if isinstance(node.op, Pad) else 0


def _odd_lines(size: int) -> int:
    """An odd number of cache lines, which spreads rows or planes over all cache sets."""
    return (-(-size // LINE) | 1) * LINE
