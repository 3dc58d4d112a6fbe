"""Running a band, strip by strip. Threads and Ray actors are thin wrappers around this."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from haloband.planner.bands import Strip
from haloband.planner.graph import Node, Spread, Statistic, unspread
from haloband.planner.image import Array, Box
from haloband.planner.plan import Plan
from haloband.planner.ranges import Span
from haloband.workers.devices import leaves_for
from haloband.workers.engine import Leaves, Window
from haloband.workers.executor import Done
from haloband.workers.formats.protocol import Reader, Writer
from haloband.workers.statistics import Statistics, gatherer
from haloband.workers.store import Store
from haloband.workers.voids import fill_void

SOURCE = -1
"""In place of a stage's number: the source image."""


class Piece(NamedTuple):
    """Rows of a window that are here, or on their way."""

    rows: Span
    wait: Callable[[], Array | None]
    """Gives their pixels, or None if the neighbour that was asked does not answer."""
    remote: bool = False


class Neighbours(Protocol):
    """The workers that own the other bands."""

    def request(self, stage: int, box: Box) -> list[Piece]:
        """Asks the owners of `box` for it, without waiting. The pieces cover it, in order."""


class Request(NamedTuple):
    """A window that has been asked for."""

    stage: int
    frames: Span
    columns: Span
    pieces: list[Piece]


@dataclass
class Pending:
    """A strip whose windows have been asked for."""

    strip: Strip
    requests: list[Request] = field(default_factory=list)
    halo_bytes: int = 0
    halo_bytes_rebuilt: int = 0


@dataclass(eq=False)
class Band:
    """Runs whichever strips it is given, from any number of threads.

    Without `neighbours`, all rows are at hand and a halo is simply read with its core.
    """

    plan: Plan
    reader: Reader
    writer: Writer
    neighbours: Neighbours | None = None
    counts: bool = True
    """Whether clipped samples are counted."""
    statistics: Statistics = field(default_factory=dict)
    """Those of earlier phases. The driver gathers them."""
    leaves: Leaves | None = None
    """In place of those of the plan's device."""

    def __post_init__(self) -> None:
        sharing = 1 if self.neighbours else self.plan.workers
        allowance = math.inf if self.plan.on_card else self.plan.kept_memory * sharing
        self._store = Store(allowance, self.plan.scratch)
        self._leaves = self.leaves or leaves_for(self.plan)
        self._pixels: dict[tuple[Node, Span], Array] = {}

    def run(self, strip: Strip) -> Done:
        return self.finish(self.start(strip))

    def start(self, strip: Strip) -> Pending:
        """Asks for a strip's halos, so that they can travel while other strips are computed."""
        core = self.plan.cores[strip.band] if self.neighbours else None
        return Pending(strip, list(self._requests(strip.stage, strip.box, core)))

    def finish(self, pending: Pending) -> Done:
        """Reads and computes a strip, and then writes it, keeps it or sums it up."""
        number, _, box = pending.strip
        stage, clipped, receipt = self.plan.stages[number], 0, None
        if len(self.plan.phases) > 1:
            self._store.keep_only(self.plan.needed[number])
        if stage is self.plan.stages[-1]:
            out, marker = self.writer.buffer(box), self.plan.recipe.result.nodata
            windows = self._windows(pending)
            run = partial(self._leaves.run, stage, windows, marker=marker, counts=self.counts)
            if (
                marker is None
                or stage.device.gpu
                or not fill_void(self.plan, windows, box, out, run)
            ):
                clipped = run(box.rows, box.columns, out)
            del windows, run
            receipt = self.writer.write(box, out)
        elif node := stage.statistic:
            gathers = gatherer(node, box.frames, self.plan.origins, self.statistics)
            receipt = gathers.part(self._computed(pending))
        else:
            blank = partial(self._leaves.blank, stage)
            self._store.put(number, blank, box, self._computed(pending))
        return Done(pending.strip, receipt, clipped, pending.halo_bytes, pending.halo_bytes_rebuilt)

    def rows(self, stage: int, box: Box) -> Array:
        """Any part of the source or of a stage's result, with no help from neighbours.

        This answers a neighbour's request, and rebuilds a halo when a neighbour is gone.
        """
        if stage == SOURCE:
            return self.reader.read(box)
        pixels = self._store.get(stage, box)
        if pixels is None:
            pixels = self._computed(
                Pending(Strip(stage, 0, box), list(self._requests(stage, box, None)))
            )
        return pixels

    def close(self) -> None:
        self._leaves.close()
        if len(self.plan.phases) > 1:
            self._store.keep_only(())

    def _requests(self, stage: int, box: Box, core: Span | None) -> Iterator[Request]:
        for node, rows, columns in self.plan.stages[stage].windows(box.rows, box.columns):
            parts = (Box(box.frames, span, columns) for span in rows)
            pieces = [piece for part in parts for piece in self._pieces(node, part, core)]
            yield Request(self.plan.origins.get(node, SOURCE), box.frames, columns, pieces)

    def _pieces(self, node: Node, box: Box, core: Span | None) -> Iterator[Piece]:
        """With a `core`, neighbours are asked for what is theirs."""
        if isinstance(node.op, Statistic | Spread):
            shape = (box.frames.size, node.channels, box.rows.size, box.columns.size)
            yield Piece(box.rows, lambda: np.broadcast_to(self._pixel(node, box.frames), shape))
            return
        stage = self.plan.origins[node]
        if core is None or self.neighbours is None:
            cuts = [box.rows] if stage == SOURCE else self._store.cuts(stage, box)
            yield from (self._local(stage, Box(box.frames, rows, box.columns)) for rows in cuts)
        elif stage == SOURCE:
            for span in (Span(box.rows.start, core.start), core, Span(core.stop, box.rows.stop)):
                part = box._replace(rows=span.overlap(box.rows))
                if part.rows.size:
                    yield from (
                        [self._local(stage, part)]
                        if span is core
                        else self.neighbours.request(stage, part)
                    )
        elif any(phase.stage == stage for phase in self.plan.phases):
            yield from self.neighbours.request(stage, box)
        else:
            yield self._local(stage, box)

    def _local(self, stage: int, box: Box) -> Piece:
        return Piece(box.rows, lambda: self.rows(stage, box))

    def _pixel(self, node: Node, frames: Span) -> Array:
        """A statistic, or something made of statistics."""
        node = unspread(node)
        stage = self.plan.origins[node]
        if (node, frames) not in self._pixels:
            if isinstance(node.op, Statistic):
                found = [self.statistics[stage, frame].pixel for frame in range(*frames)]
                self._pixels[node, frames] = np.array(found)[..., None, None]
            else:
                self._pixels[node, frames] = self.rows(stage, Box(frames, Span(0, 1), Span(0, 1)))
        return self._pixels[node, frames]

    def _windows(self, pending: Pending) -> list[Window]:
        windows = []
        for stage, frames, columns, pieces in pending.requests:
            arrays = []
            for piece in pieces:
                pixels = piece.wait()
                if pixels is None:
                    pixels = self.rows(stage, Box(frames, piece.rows, columns))
                    pending.halo_bytes_rebuilt += pixels.nbytes
                elif piece.remote:
                    pending.halo_bytes += pixels.nbytes
                arrays.append(pixels)
            windows.append(Window(tuple([piece.rows for piece in pieces]), columns, arrays))
        return windows

    def _computed(self, pending: Pending) -> Array:
        number, _, box = pending.strip
        stage = self.plan.stages[number]
        out = self._leaves.blank(stage, box)
        self._leaves.run(stage, self._windows(pending), box.rows, box.columns, out)
        return out
