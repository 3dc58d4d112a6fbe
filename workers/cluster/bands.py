"""Bands on actors: the actor's side of a job, and the driver's."""

import functools
import pickle
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from haloband.planner.bands import Strip
from haloband.planner.image import Array, Box
from haloband.planner.plan import Plan
from haloband.workers.band import Band, Pending
from haloband.workers.boxes import edges_of
from haloband.workers.cluster import deadlines
from haloband.workers.cluster.arrays import ReturnedArray, StoredArray
from haloband.workers.cluster.crew import Crew, Member
from haloband.workers.cluster.dealer import Dealer
from haloband.workers.cluster.halos import ActorNeighbours, Directory, Holding
from haloband.workers.cluster.pool import Pool
from haloband.workers.cluster.sight import Sights, require_seen, sights
from haloband.workers.cluster.work import Host
from haloband.workers.executor import Done, Ledger
from haloband.workers.formats.arrays import ArrayImage
from haloband.workers.formats.protocol import Source
from haloband.workers.resume.claims import writing
from haloband.workers.statistics import Statistics

_plan = functools.lru_cache(2)(pickle.loads)
"""A plan that comes again keeps its programs and packed weights."""


@dataclass(frozen=True)
class BandWork:
    plan: bytes
    source: Any
    target: Any
    silence: float
    counts: bool
    sights: Sights
    fence: Path | None

    def open(self, host: Host) -> "BandDesk":
        require_seen(self.sights)
        return BandDesk(host.name, self)


class BandDesk:
    def __init__(self, job: str, work: BandWork) -> None:
        plan: Plan = _plan(work.plan)
        with ExitStack() as stack:
            if work.fence:
                stack.enter_context(writing(work.fence))
            reader = stack.enter_context(closing(work.source.reader()))
            self._writer = stack.enter_context(closing(work.target.writer()))
            self._neighbours = ActorNeighbours(job, plan, work.silence, self.rows)
            self._band = Band(plan, reader, self._writer, self._neighbours, counts=work.counts)
            stack.callback(self._band.close)
            self._stack = stack.pop_all()

    def brief(self, news: tuple[Directory, Statistics]) -> None:
        self._neighbours.directory, self._band.statistics = news

    def start(self, item: Strip) -> Pending:
        return self._band.start(item)

    def finish(self, started: Pending) -> Done:
        return self._band.finish(started)

    def rows(self, stage: int, box: Box) -> Array:
        return self._band.rows(stage, box)

    def sync(self) -> None:
        self._writer.sync()

    def close(self) -> None:
        self._stack.close()
        # The band and its neighbours refer to each other, and hold the job's memory.
        del self._band, self._neighbours


class BandDealer(Dealer[Strip]):
    def __init__(self, crew: Crew, ledger: Ledger) -> None:
        super().__init__(crew, ledger.check, grows=ledger.grows)
        self._ledger = ledger
        self._holdings: dict[int, Holding] = {}
        self._finished: list[tuple[Box, str]] = []

    def run(self) -> None:
        plan = self._ledger.plan
        for phase in plan.phases:
            leases = self._ledger.leases(phase)
            if phase == plan.phases[-1] and isinstance(self._ledger.target, ArrayImage):
                # A lease's pixels wait in the actor's memory until it ends.
                self.longest = plan.threads
            self.crew.usual = plan.seconds * plan.workers / max(leases.left, 1)
            self._holdings = {
                stage: self._holdings[stage]
                for stage in plan.needed[phase.stage] & self._holdings.keys()
            }
            self.deal(leases)
            if self._finished:
                boxes, holders = zip(*self._finished, strict=True)
                self._holdings[phase.stage] = Holding(edges_of(boxes), holders)
                self._finished = []

    def news(self) -> tuple[Directory, Statistics]:
        seats = {m.seat: m.actor.name for m in self.crew.members if m.seat is not None}
        return Directory(seats, self._holdings, frozenset(seats.values())), self._ledger.statistics

    def accept(self, member: Member, result: Done) -> None:
        ledger, (stage, _, box) = self._ledger, result.strip
        if stage != ledger.plan.phases[-1].stage:
            if not ledger.plan.stages[stage].statistic:
                self._finished.append((box, member.actor.name))
        elif isinstance(ledger.target, ArrayImage):
            ledger.target.buffer(box)[...] = result.receipt.pixels
        ledger.accept(result)


def run_bands(pool: Pool, source: Source, ledger: Ledger) -> None:
    plan, target, journal = ledger.plan, ledger.target, ledger.journal
    fence = journal.fence if journal else None
    seen = sights(journal.paths if journal else ())
    if fence:
        seen[fence] = str(fence.parent.parent), fence.stat().st_size
    ends: tuple[Any, Any] = source, target
    if isinstance(target, ArrayImage):
        ends = StoredArray.of(source), ReturnedArray(target.image)
    work = BandWork(pickle.dumps(plan), *ends, deadlines.silence(), ledger.counts, seen, fence)
    crew = Crew(pool, work, plan.workers)
    with crew.working():
        dealer = BandDealer(crew, ledger)
        dealer.run()
    ledger.retries += dealer.retries
    ledger.workers, ledger.peak_memory = crew.largest, crew.peak_memory
