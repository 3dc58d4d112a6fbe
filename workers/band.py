"""Running a band, strip by strip. Threads and Ray actors are thin wrappers around this."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from haloband.planner.bands import Strip
from haloband.planner.graph import Node
from haloband.planner.image import Array, Box
from haloband.planner.plan import Plan
from haloband.planner.ranges import Span
from haloband.workers.cpu.engine import Window, engine_for
from haloband.workers.executor import Done
from haloband.workers.formats.protocol import Reader, Writer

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

    def run(self, strip: Strip) -> Done:
        return self.finish(self.start(strip))

    def start(self, strip: Strip) -> Pending:
        """Asks for a strip's halos, so that they can travel while other strips are computed."""
        core = self.plan.cores[strip.band] if self.neighbours else None
        return Pending(strip, list(self._requests(strip.stage, strip.box, core)))

    def finish(self, pending: Pending) -> Done:
        """Reads, computes and writes a strip."""
        stage, _, box = pending.strip
        windows = [self._window(request, pending) for request in pending.requests]
        out, marker = self.writer.buffer(box), self.plan.recipe.result.nodata
        clipped = engine_for(self.plan.stages[stage]).run(
            windows, box.rows, box.columns, out, marker
        )
        del windows
        receipt = self.writer.write(box, out)
        return Done(pending.strip, receipt, clipped, pending.halo_bytes, pending.halo_bytes_rebuilt)

    def rows(self, stage: int, box: Box) -> Array:
        """Any part of the source or of a stage's result, with no help from neighbours.

        This answers a neighbour's request, and rebuilds a halo when a neighbour is gone.
        """
        if stage == SOURCE:
            return self.reader.read(box)
        pending = Pending(Strip(stage, 0, box))
        return self._computed(stage, box, list(self._requests(stage, box, None)), pending)

    def _requests(self, stage: int, box: Box, core: Span | None) -> Iterator[Request]:
        for node, rows, columns in self.plan.stages[stage].windows(box.rows, box.columns):
            origin = self.plan.origins[node]
            parts = (Box(box.frames, span, columns) for span in rows)
            pieces = [piece for part in parts for piece in self._pieces(origin, part, core)]
            yield Request(origin, box.frames, columns, pieces)

    def _pieces(self, stage: int, box: Box, core: Span | None) -> Iterator[Piece]:
        if core is None or self.neighbours is None or stage != SOURCE:
            yield Piece(box.rows, lambda: self.rows(stage, box))
            return
        above, below = Span(box.rows.start, core.start), Span(core.stop, box.rows.stop)
        for span in (above, core, below):
            part = box._replace(rows=span.overlap(box.rows))
            if part.rows.size and span is core:
                yield from self._pieces(stage, part, None)
            elif part.rows.size:
                yield from self.neighbours.request(stage, part)

    def _window(self, request: Request, pending: Pending) -> Window:
        stage, frames, columns, pieces = request
        arrays = []
        for piece in pieces:
            pixels = piece.wait()
            if pixels is None:
                pixels = self.rows(stage, Box(frames, piece.rows, columns))
                pending.halo_bytes_rebuilt += pixels.nbytes
            elif piece.remote:
                pending.halo_bytes += pixels.nbytes
            arrays.append(pixels)
        return Window(tuple([piece.rows for piece in pieces]), columns, arrays)

    def _computed(self, stage: int, box: Box, requests: list[Request], pending: Pending) -> Array:
        windows = [self._window(request, pending) for request in requests]
        out = _blank(self.plan.stages[stage].output, box, self.plan.stages[stage].interleaved)
        engine_for(self.plan.stages[stage]).run(windows, box.rows, box.columns, out)
        return out


def _blank(node: Node, box: Box, interleaved: bool) -> Array:
    """An array for `box` whose rows are each contiguous, so that any of its rows are laid out alike."""
    frames, rows, columns = (span.size for span in box)
    if interleaved:
        return np.empty((frames, rows, columns, node.channels), node.dtype).transpose(0, 3, 1, 2)
    return np.empty((frames, rows, node.channels, columns), node.dtype).transpose(0, 2, 1, 3)
