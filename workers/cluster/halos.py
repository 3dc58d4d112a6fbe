"""Fetching rows from the actors that own them."""

import functools
import itertools
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import ray

from haloband.planner.image import Array, Box
from haloband.planner.plan import Plan
from haloband.planner.ranges import Span
from haloband.workers.band import SOURCE, Piece
from haloband.workers.boxes import edges_of, meeting
from haloband.workers.cluster.parcels import part_count, unpack
from haloband.workers.leases import owner

SLOWEST_RATE = 10e6
"""Bytes a second that are allowed for, on top of the wait for any answer."""


class Holding(NamedTuple):
    """Which actor finished each strip of a stage."""

    boxes: Array
    """(strips, 3, 2): the start and stop of frames, rows and columns."""
    holders: Sequence[str]


@dataclass(frozen=True)
class Directory:
    """Where rows are, as the driver last knew. Actors go by name."""

    seats: dict[int, str] = field(default_factory=dict)
    """The owner of each planned worker's cores."""
    holdings: dict[int, Holding] = field(default_factory=dict)
    living: frozenset[str] = frozenset()


class ActorNeighbours:
    """An actor's view of the others. What they cannot give, the band rebuilds."""

    def __init__(
        self, job: str, plan: Plan, silence: float, local: Callable[[int, Box], Array]
    ) -> None:
        self.directory = Directory()
        self._job, self._plan, self._silence, self._local = job, plan, silence, local
        self._name = ray.get_runtime_context().get_actor_name()
        self._silent: set[str] = set()
        """Nobody waits twice for the same actor."""

    def request(self, stage: int, box: Box) -> list[Piece]:
        parts = self._cores(box) if stage == SOURCE else self._strips(stage, box)
        by_rows: dict[Span, list[tuple[Box, str | None]]] = defaultdict(list)
        for part, holder in parts:
            by_rows[part.rows].append((part, holder))
        edges = sorted({*box.rows, *itertools.chain.from_iterable(by_rows)})
        cuts = map(Span, edges, edges[1:])
        return [self._piece(stage, box._replace(rows=rows), by_rows[rows]) for rows in cuts]

    def _cores(self, box: Box) -> Iterator[tuple[Box, str | None]]:
        plan, start = self._plan, box.rows.start
        bands = range(plan.bands)
        while start < box.rows.stop:
            band = bisect_right(bands, start, key=lambda band: plan.cores[band].stop)
            seat = owner(band, plan.bands, plan.workers)
            after = bisect_right(bands, seat, key=lambda b: owner(b, plan.bands, plan.workers))
            stop = min(plan.cores[after - 1].stop, box.rows.stop)
            yield box._replace(rows=Span(start, stop)), self.directory.seats.get(seat)
            start = stop

    def _strips(self, stage: int, box: Box) -> Iterator[tuple[Box, str | None]]:
        """The strips of one band share their row cuts, so parts that overlap in rows match."""
        boxes, holders = self.directory.holdings.get(stage, Holding(edges_of([]), ()))
        for index in meeting(boxes, box):
            spans = (
                Span(*span).overlap(b) for span, b in zip(boxes[index].tolist(), box, strict=True)
            )
            yield Box(*spans), holders[index]

    def _piece(self, stage: int, box: Box, parts: list[tuple[Box, str | None]]) -> Piece:
        covered = sum(part.frames.size * part.columns.size for part, _ in parts)
        if covered < box.frames.size * box.columns.size:
            # A resumed job has not run every strip of its earlier stages.
            return Piece(box.rows, lambda: None)
        holders = {holder for _, holder in parts}
        if len(holders) == 1:
            return Piece(box.rows, self._ask(stage, box, *holders), holders != {self._name})
        waits = [(part, self._ask(stage, part, holder)) for part, holder in parts]

        def assembled() -> Array | None:
            whole = None
            for part, wait in waits:
                if (pixels := wait()) is None:
                    return None
                if whole is None:
                    shape = (box.frames.size, pixels.shape[1], box.rows.size, box.columns.size)
                    whole = np.empty_like(pixels, shape=shape)
                frames, columns = part.frames.slice(box.frames.start), part.columns
                whole[frames, :, :, columns.slice(box.columns.start)] = pixels
            return whole

        return Piece(box.rows, assembled, remote=True)

    def _ask(self, stage: int, box: Box, holder: str | None) -> Callable[[], Array | None]:
        if holder == self._name:
            return lambda: self._local(stage, box)
        if holder not in self.directory.living or holder in self._silent:
            return lambda: None
        plan = self._plan
        node = plan.recipe.input if stage == SOURCE else plan.stages[stage].output
        pixel = node.channels * node.dtype.itemsize
        nbytes = pixel * box.frames.size * box.rows.size * box.columns.size
        parts = part_count(nbytes)
        try:
            call = _handle(holder).rows.options(num_returns=1 + parts)
        except ValueError:
            return lambda: None
        answers = call.remote(self._job, stage, box, parts)

        def wait() -> Array | None:
            seconds = 0 if holder in self._silent else self._silence + nbytes / SLOWEST_RATE
            try:
                return unpack(ray.get(answers, timeout=seconds))
            except ray.exceptions.RayTaskError:
                return None
            except ray.exceptions.RayError:
                self._silent.add(holder)
                return None

        return wait


@functools.lru_cache(256)
def _handle(name: str) -> Any:
    return ray.get_actor(name)
