"""Many jobs at once. A small image goes whole to one worker, and a large one is banded over all."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal, NamedTuple

from haloband.planner.errors import ClusterError, JobError
from haloband.planner.options import Options
from haloband.planner.steps.base import Step, network_channels
from haloband.workers.cluster.executor import Cluster
from haloband.workers.cluster.work import as_job_error
from haloband.workers.executor import Executor
from haloband.workers.formats.faults import explained
from haloband.workers.formats.places import LocalPlace, Place, locate
from haloband.workers.formats.source import open_source
from haloband.workers.report import Report
from haloband.workers.resume.claims import WRITERS_SECONDS, BusyError
from haloband.workers.resume.finished import Receipt, clear_after
from haloband.workers.resume.key import digest, job_key
from haloband.workers.runner import prepare
from haloband.workers.threads import Threads

SMALL_SECONDS = 1.0
"""An image that is predicted to take one worker less than this is not worth banding."""
CROWD = 4
CROWDED_SECONDS = 60.0
"""With `CROWD` images or more for each worker, neither is one that takes less than this."""


@dataclass(frozen=True, eq=False)
class Treatment:
    """What is done to an image. Many entries share one, so it travels once."""

    steps: tuple[Step, ...]
    options: Options


class Entry(NamedTuple):
    """One job of a batch."""

    number: int
    source: str
    target: str
    treatment: int
    """Its place among the batch's treatments."""


class Result(NamedTuple):
    number: int
    state: Literal["succeeded", "skipped", "failed", "large"]
    """`large` is never final: the job has yet to be banded."""
    report: Report | None = None
    error: str | None = None


@dataclass(frozen=True)
class Packed:
    """Runs small images, each on the calling thread alone."""

    treatments: Sequence[Treatment]
    seconds: float

    def run(self, entry: Entry, check: Callable[[], None]) -> Result:
        treatment = self.treatments[entry.treatment]
        return _Turn(entry, treatment, Threads(), 1, self.seconds, check).outcome()


def run_batch(
    entries: Sequence[Entry],
    treatments: Sequence[Treatment],
    executor: Executor,
    workers: int | None,
    tell: Callable[[Result], None],
) -> None:
    """Tells of each entry once, one call at a time. Only a fault of the cluster stops the rest."""
    # Jobs on a GPU take turns, since each is planned to have its memory to itself.
    large = {
        entry.number for entry in entries if treatments[entry.treatment].options.device != "cpu"
    }

    def accept(result: Result) -> None:
        if result.state == "large":
            large.add(result.number)
        else:
            tell(result)

    if untried := [entry for entry in entries if entry.number not in large]:
        _pack(untried, treatments, executor, workers, accept)
    for entry in entries:
        if entry.number in large:
            treatment = treatments[entry.treatment]
            tell(_Turn(entry, treatment, executor, treatment.options.workers or workers).outcome())


def _pack(
    entries: Sequence[Entry],
    treatments: Sequence[Treatment],
    executor: Executor,
    workers: int | None,
    accept: Callable[[Result], None],
) -> None:
    capacity = workers or executor.capacity()
    count, is_crowded = min(capacity, len(entries)), len(entries) >= CROWD * capacity
    packed = Packed(treatments, CROWDED_SECONDS if is_crowded else SMALL_SECONDS)
    if isinstance(executor, Cluster):
        pool = executor.pool()
        from haloband.workers.cluster.images import run_images

        run_images(pool, packed, entries, count, accept, grows=not workers)
    else:
        _on_threads(packed, entries, count, accept)


def _on_threads(
    packed: Packed, entries: Sequence[Entry], count: int, accept: Callable[[Result], None]
) -> None:
    stop = threading.Event()

    def check() -> None:
        if stop.is_set():
            raise KeyboardInterrupt

    pool = ThreadPoolExecutor(count, "haloband-batch")
    try:
        for result in pool.map(lambda entry: packed.run(entry, check), entries):
            accept(result)
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)


@dataclass(frozen=True)
class _Turn:
    """One entry on one executor."""

    entry: Entry
    treatment: Treatment
    executor: Executor
    workers: int | None
    seconds: float = math.inf
    """A job that would take longer is left as `large`."""
    check: Callable[[], None] = lambda: None
    """Called between strips."""

    def outcome(self) -> Result:
        limit = time.monotonic() + WRITERS_SECONDS
        while True:
            try:
                return self._run()
            except ClusterError:
                raise
            except Exception as error:
                # The actor that had this entry before may still be dying.
                if not isinstance(error, BusyError) or time.monotonic() > limit:
                    return Result(self.entry.number, "failed", error=str(as_job_error(error)))
            time.sleep(0.1)
            self.check()

    def _run(self) -> Result:
        entry, options = self.entry, self.treatment.options
        source, target = locate(entry.source), locate(entry.target)
        receipt = Receipt.of(target, options.scratch)
        with explained(JobError, "read", target):
            if receipt.exists() and receipt.holds(_key(source, self.treatment)):
                clear_after(target)
                return Result(entry.number, "skipped")
        options = options.model_copy(update={"workers": self.workers})
        job = prepare(entry.source, entry.target, self.treatment.steps, options, self.executor)
        if job.plan.seconds > self.seconds:
            return Result(entry.number, "large")

        def staged(_: Report) -> None:
            # Written first, so that no crash leaves a result without its receipt.
            if isinstance(target, LocalPlace):
                receipt.write(job.key(), job.passes[0].target.staging.result)

        report = job.run(lambda *_: self.check(), on_staged=staged)
        if not isinstance(target, LocalPlace):
            receipt.write(job.key(), target)
        return Result(entry.number, "succeeded", report)


def _key(source: Place, treatment: Treatment) -> str:
    """Of a job that is not prepared, since its target is in the way."""
    opened = open_source(source, treatment.options, network_channels(treatment.steps))
    return job_key(source, opened, digest(treatment.steps), treatment.options)
