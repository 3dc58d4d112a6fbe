"""A job from file to file: `prepare` does all that can refuse it, and `Job.run` the rest."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import psutil

from haloband.planner.bands import Strip
from haloband.planner.errors import JobError, RefusedError
from haloband.planner.memory import describe_bytes
from haloband.planner.options import Options
from haloband.planner.plan import Plan
from haloband.planner.recipe import marker
from haloband.planner.steps.base import Step, network_channels
from haloband.workers.cpu.unit import host_unit
from haloband.workers.devices import leaves_for
from haloband.workers.executor import Executor, Ledger
from haloband.workers.executors import executor_for
from haloband.workers.formats.places import Location, Place, locate
from haloband.workers.formats.source import open_source
from haloband.workers.formats.table import target_format
from haloband.workers.gauge import Gauge
from haloband.workers.passes import Course, Pass, whole_plan
from haloband.workers.report import Report
from haloband.workers.resume.attempt import Attempt
from haloband.workers.resume.bits import parts_key
from haloband.workers.resume.key import job_key
from haloband.workers.threads import Threads

OnStrip = Callable[[Strip, float], None]
BRIEF = 0.02
"""Predicted seconds."""


@dataclass(frozen=True, eq=False)
class Job:
    """A job that has been accepted. One that is never run needs no closing."""

    passes: tuple[Pass, ...]
    executor: Executor
    origin: Place
    key: Callable[[], str]
    """Equal for jobs with equal results. The first call looks at every file of the source."""

    @property
    def plan(self) -> Plan:
        return whole_plan(self.passes)

    def run(
        self,
        on_strip: OnStrip | None = None,
        cancel: threading.Event | None = None,
        on_staged: Callable[[Report], None] | None = None,
    ) -> Report:
        """Publishes the whole result, or raises and leaves the target as it was.

        `on_strip` is told of each finished strip, and of the job's progress from 0 to 1.
        `on_staged` is called just before the result appears. A job that was interrupted resumes.
        """
        started = time.perf_counter()
        source, plan, target = self.passes[0]
        is_brief = self._is_brief()
        gauge = Gauge(watches=not is_brief)
        if is_brief:
            on_strip = _after(gauge.look, on_strip)
        ledgers = [
            Ledger(each.plan, each.target, on_strip and self._share(number, on_strip), cancel)
            for number, each in enumerate(self.passes)
        ]
        if isinstance(self.executor, Threads):
            # The code that runs leaves is part of a worker's idle size.
            leaves_for(plan)

        def report() -> Report:
            return report_of(ledgers, started, gauge, target.request.format, source.name)

        key = parts_key(self.key(), plan.recipe)
        targets = [each.target for each in self.passes]
        with Attempt(self.origin, targets, key, is_brief=is_brief) as attempt:
            try:
                with gauge:
                    for level, ledger in enumerate(ledgers):
                        ledger.grows = not target.request.options.workers
                        ledger.journal = attempt.journal(level, ledger.plan)
                        self.executor.execute(self.passes[level].source, ledger)
                    ledgers[0].check()
                    with attempt.publishing():
                        target.publish(on_staged and (lambda: on_staged(report())))
            except MemoryError as error:
                raise JobError(
                    "the job ran out of memory: set a lower memory or workers"
                ) from error
        return report()

    def _is_brief(self) -> bool:
        """One short strip, which is not worth the threads that watch memory and keep the record."""
        plan = self.passes[0].plan
        is_single = len(self.passes) == len(plan.phases) == plan.bands == 1
        return is_single and plan.seconds < BRIEF and len(plan.strips(plan.phases[0], 0)) == 1

    def _share(self, number: int, on_strip: OnStrip) -> OnStrip:
        """`on_strip` for one pass, whose progress is a part of the job's."""
        sizes = [each.plan.recipe.result.nbytes for each in self.passes]
        before, total = sum(sizes[:number]), sum(sizes)
        return lambda strip, done: on_strip(strip, (before + done * sizes[number]) / total)


def report_of(
    ledgers: Sequence[Ledger], started: float, gauge: Gauge, format: str, image: str = ""
) -> Report:
    """`ledgers` are those of the result and of its overviews."""
    first, plan = ledgers[0], ledgers[0].plan
    result, on_actors = plan.recipe.result, max(ledger.peak_memory for ledger in ledgers)
    return Report(
        shape=result.shape,
        axes=result.axes,
        dtype=result.dtype.name,
        nodata=marker(result),
        image=image,
        format=format,
        seconds=time.perf_counter() - started,
        bands=plan.bands,
        workers=first.workers or plan.workers,
        halo_bytes=sum(ledger.halo_bytes for ledger in ledgers),
        halo_bytes_rebuilt=sum(ledger.halo_bytes_rebuilt for ledger in ledgers),
        peak_memory=on_actors or gauge.rise // plan.workers,
        rows_resumed=first.rows_resumed,
        retries=sum(ledger.retries for ledger in ledgers),
        clipped=first.clipped,
        vector_unit=host_unit().name,
        device="cuda" if plan.recipe.device.gpu else "cpu",
    )


def _after(first: Callable[[], None], on_strip: OnStrip | None) -> OnStrip:
    def both(strip: Strip, done: float) -> None:
        first()
        if on_strip:
            on_strip(strip, done)

    return both


def prepare(
    source: Location,
    target: Location,
    steps: Sequence[Step],
    options: Options,
    executor: Executor | None = None,
) -> Job:
    """Accepts or refuses a job. Reads no pixels and changes nothing."""
    origin, place = locate(source), locate(target)
    name = target_format(place, options)
    opened = open_source(origin, options, network_channels(steps))
    if place.holds(origin) or origin.holds(place):
        raise RefusedError("the source and the target lie one inside the other: write elsewhere")
    if place == origin and opened.others:
        raise RefusedError(
            f"{str(place)!r} would be replaced by a result from just one of its images: "
            "write elsewhere"
        )
    course = Course(opened, steps, options)
    recipe, written = course.result(place, name)
    written.check()
    executor = executor or executor_for(options.cluster)
    executor.require(recipe.device)
    key = cache(partial(job_key, origin, opened, course.digest, options))
    job = Job(course.passes(recipe, written, executor), executor, origin, key)
    if executor.address in (None, "local"):
        _check_fits_here(job.plan.peak_memory)
    return job


@cache
def _machine_memory() -> int:
    return psutil.virtual_memory().total


def _check_fits_here(need: int) -> None:
    if need > (has := _machine_memory()):
        raise RefusedError(
            f"the job needs {describe_bytes(need)} and this machine has {describe_bytes(has)}: "
            "use a source and a target that are tiled, such as TIFF or Zarr"
        )


def plan_job(
    source: Location,
    steps: Sequence[Step],
    options: Options,
    target: Location | None = None,
    executor: Executor | None = None,
) -> Plan:
    """The plan of a job. With no target or format, the result is taken to be like the source."""
    opened = open_source(locate(source), options, network_channels(steps))
    place = locate(target or "result")
    if target is None and not options.format:
        tiled = options.pyramid or options.chunks or options.compression
        alike = opened.format == "zarr" or (opened.format == "npy" and not tiled)
        name = "zarr" if options.shards else opened.format if alike else "tiff"
        options = options.model_copy(update={"format": name})
    course = Course(opened, steps, options)
    recipe, written = course.result(place, target_format(place, options))
    return whole_plan(course.passes(recipe, written, executor or executor_for(options.cluster)))
