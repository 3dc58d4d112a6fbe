"""Computing a box of a stage's result on a GPU, from windows on the card or on the host."""

import contextlib
import threading
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from haloband.planner.errors import JobError
from haloband.planner.gpu.memory import ALIGNMENT
from haloband.planner.image import Array, Box
from haloband.planner.layers.statistics import Percentiles, Ranking
from haloband.planner.ops import Input
from haloband.planner.plan import Plan
from haloband.planner.ranges import Span, merged
from haloband.planner.stages import Stage
from haloband.workers.engine import Window, all_weight, as_real, blank
from haloband.workers.gpu import lanes
from haloband.workers.gpu.card import Card
from haloband.workers.gpu.held import Held, held_as
from haloband.workers.gpu.leaves.site import COUNTER, INPUTS, RESULT
from haloband.workers.gpu.leaves.view import View
from haloband.workers.gpu.program import Program
from haloband.workers.gpu.script import Address

KEPT_PROGRAMS = 256
KEPT_STRIPS = 4096
COUNT = held_as(np.zeros((1, 1, 1, 1), np.int64), 1)
"""Of clipped samples."""


class Prepared(NamedTuple):
    program: Program
    helds: tuple[Held, ...]
    """Of each window, and then of the result."""
    offsets: list[int]
    """In a lane's memory on the card: of each window, the count of clipped samples, the result
    and the end."""


class Programs:
    """Of one stage."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.kinds: dict[Hashable, Prepared] = {}
        self.strips: dict[Hashable, Prepared] = {}
        """The same by a strip's own rows, which is quicker to look up."""


_programs: WeakKeyDictionary[Stage, Programs] = WeakKeyDictionary()


class CardLeaves:
    def __init__(self, plan: Plan, card: Card) -> None:
        self.card, self._on_card = card, plan.on_card

    def blank(self, stage: Stage, box: Box) -> Array:
        if stage.statistic:
            on_card = isinstance(stage.statistic.op, Ranking if self._on_card else Percentiles)
        else:
            on_card = self._on_card and stage.output.size != (1, 1)
        return blank(stage, box, self.card.empty if on_card else np.empty)

    def close(self) -> None:
        lanes.release(self.card)

    def run(
        self,
        stage: Stage,
        windows: Sequence[Window],
        rows: Span,
        columns: Span,
        out: Any,
        marker: float | None = None,
        counts: bool = False,
    ) -> int:
        windows, target = [_real(window) for window in windows], _as_real(out)
        with enough_memory(self.card):
            prepared = self.prepare(stage, windows, rows, columns, target, marker, counts)
            if counts or any(held.size for held in prepared.helds):
                clipped = self._over_the_bus(prepared, windows, target, counts)
            else:
                inputs = (window.pieces[0] for window in windows)
                with self.card.current():
                    prepared.program.run([0, 0, *map(_address, (target, *inputs))])
                clipped = 0
        if target is not out and _address(target) != _address(out):
            out.real[...], out.imag[...] = target[:, 0::2], target[:, 1::2]
        return clipped

    def prepare(
        self,
        stage: Stage,
        windows: Sequence[Window],
        rows: Span,
        columns: Span,
        out: Any,
        marker: float | None,
        counts: bool,
    ) -> Prepared:
        heights = (sum(span.size for span in window.rows) for window in windows)
        helds = (
            *(held_as(w.pieces[0], height) for w, height in zip(windows, heights, strict=True)),
            held_as(out, rows.size, written=True),
        )
        programs = _programs.get(stage) or _programs.setdefault(stage, Programs())
        key = (self.card, rows, columns, marker, counts, helds)
        if found := programs.strips.get(key):
            return found
        spans = [tuple(merged(window.rows)) for window in windows]
        kind = (self.card, stage.placing(rows, spans), columns, marker, counts, helds)
        with programs.lock, self.card.current():
            if len(programs.kinds) > KEPT_PROGRAMS or len(programs.strips) > KEPT_STRIPS:
                programs.kinds, programs.strips = {}, {}
            if kind not in programs.kinds:
                inputs = [
                    _view(
                        INPUTS + number,
                        held,
                        down,
                        window.columns,
                        node.op.marker if isinstance(node.op, Input) else None,
                    )
                    for number, (node, window, down, held) in enumerate(
                        zip(stage.inputs, windows, spans, helds, strict=False)
                    )
                ]
                result = _view(RESULT, helds[-1], (rows,), columns, marker, counts=counts)
                total = partial(all_weight, interleaved=stage.interleaved, run=self.run)
                program = Program(
                    self.card, stage, (len(out), rows, columns), inputs, result, total
                )
                sizes = [*(held.size for held in helds[:-1]), ALIGNMENT, helds[-1].size]
                programs.kinds[kind] = Prepared(program, helds, [0, *np.cumsum(sizes).tolist()])
            programs.strips[key] = programs.kinds[kind]
            return programs.kinds[kind]

    def _over_the_bus(
        self, prepared: Prepared, windows: Sequence[Window], out: Any, counts: bool
    ) -> int:
        """Takes what is on the host to the card, runs the program and brings its result back."""
        program, helds, (*starts, counter, result, end) = prepared
        apart = all(held.size for held in helds)
        with (
            lanes.borrowed(self.card) as (lane,),
            lane.stream.current() if apart else contextlib.nullcontext(),
        ):
            lane.reserve(end)
            there, clipped = lane.there, np.zeros((1, 1, 1, 1), np.int64)
            slots = [0, there + counter, there + result if helds[-1].size else _address(out)]
            for window, held, start in zip(windows, helds, starts, strict=False):
                if held.size:
                    lane.send(window.pieces, held, start)
                slots.append(there + start if held.size else _address(window.pieces[0]))
            if counts:
                lane.send([clipped], COUNT, counter)
            shares = apart and not program.alone
            with self.card.turn(lane.stream, lane.event) if shares else contextlib.nullcontext():
                program.run(slots)
            if shares or not helds[-1].size:
                lane.event.wait(self.card.stream())
            if helds[-1].size:
                lane.fetch(out, helds[-1], result)
            if counts:
                lane.fetch(clipped, COUNT, counter)
            return int(clipped.item())


@contextlib.contextmanager
def enough_memory(card: Card) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise JobError(f"{card.name} ran out of memory: set a lower device_memory") from None


def _view(
    slot: int,
    held: Held,
    rows: tuple[Span, ...],
    columns: Span,
    marker: float | None,
    *,
    counts: bool = False,
) -> View:
    counter = Address(COUNTER) if counts else None
    return View(
        Address(slot), held.residue, held.dtype, held.pitches, rows, columns, marker, counter
    )


def _real(window: Window) -> Window:
    """`window` with real samples; on the card, in one piece."""
    pieces: list[Any] = [_as_real(piece) for piece in window.pieces]
    if len(pieces) > 1 and isinstance(pieces[0], torch.Tensor):
        pieces = [torch.cat(pieces, 2)]
    return window._replace(pieces=pieces)


def _as_real(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return as_real(array) if array.dtype.kind == "c" else array
    return torch.view_as_real(array).movedim(4, 2).flatten(1, 2) if array.is_complex() else array


def _address(array: Any) -> int:
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr())
