"""A job from file to file: `prepare` does all that can refuse it, and `Job.run` the rest."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import psutil

from haloband.planner.bands import Strip
from haloband.planner.devices import device_for
from haloband.planner.errors import JobError, RefusedError
from haloband.planner.memory import describe_bytes
from haloband.planner.options import Options
from haloband.planner.plan import Plan
from haloband.planner.recipe import Recipe, make_recipe, marker
from haloband.planner.steps.base import Step, network_channels
from haloband.planner.steps.filters import Filter
from haloband.planner.steps.implied import Crop, Halve, UnderAlpha
from haloband.workers.cpu.unit import host_unit
from haloband.workers.devices import leaves_for
from haloband.workers.executor import Executor, Ledger
from haloband.workers.executors import executor_for, plan_for
from haloband.workers.formats.meaning import Meaning
from haloband.workers.formats.overviews import level_source
from haloband.workers.formats.places import Location, Place, locate
from haloband.workers.formats.source import StoredSource, open_source
from haloband.workers.formats.table import FORMATS, target_format
from haloband.workers.formats.target import FileTarget, Request
from haloband.workers.gauge import Gauge
from haloband.workers.report import Report
from haloband.workers.resume.attempt import Attempt
from haloband.workers.resume.key import digest, job_key
from haloband.workers.threads import Threads

OnStrip = Callable[[Strip, float], None]


class Pass(NamedTuple):
    """One run of the executor. The first makes the result, and each other an overview."""

    source: StoredSource
    plan: Plan
    target: FileTarget


@dataclass(frozen=True, eq=False)
class Job:
    """A job that has been accepted. It holds nothing open."""

    passes: tuple[Pass, ...]
    executor: Executor
    origin: Place
    key: Callable[[], str]
    """Equal for jobs with equal results. Working it out looks at every file of the source."""

    @property
    def plan(self) -> Plan:
        return _whole_plan(self.passes)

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
        ledgers = [
            Ledger(each.plan, each.target, on_strip and self._share(number, on_strip), cancel)
            for number, each in enumerate(self.passes)
        ]
        unit = host_unit().name
        if isinstance(self.executor, Threads):
            # The code that runs leaves is part of a worker's idle size.
            leaves_for(plan)

        def report() -> Report:
            result, on_actors = plan.recipe.result, max(ledger.peak_memory for ledger in ledgers)
            return Report(
                shape=result.shape,
                axes=result.axes,
                dtype=result.dtype.name,
                nodata=marker(result),
                image=source.name,
                format=target.request.format,
                seconds=time.perf_counter() - started,
                bands=plan.bands,
                workers=ledgers[0].workers or plan.workers,
                halo_bytes=sum(ledger.halo_bytes for ledger in ledgers),
                halo_bytes_rebuilt=sum(ledger.halo_bytes_rebuilt for ledger in ledgers),
                peak_memory=on_actors or gauge.rise // plan.workers,
                rows_resumed=ledgers[0].rows_resumed,
                retries=sum(ledger.retries for ledger in ledgers),
                clipped=ledgers[0].clipped,
                vector_unit=unit,
                device=target.request.options.device,
            )

        key = digest([self.key(), source.revision]) if source.revision else self.key()
        with Attempt(self.origin, [each.target for each in self.passes], key) as attempt:
            try:
                with Gauge() as gauge:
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

    def _share(self, number: int, on_strip: OnStrip) -> OnStrip:
        """`on_strip` for one pass, whose progress is a part of the job's."""
        sizes = [each.plan.recipe.result.nbytes for each in self.passes]
        before, total = sum(sizes[:number]), sum(sizes)
        return lambda strip, done: on_strip(strip, (before + done * sizes[number]) / total)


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
    recipe, written = _result(opened, steps, options, place, name)
    written.check()
    executor = executor or executor_for(options.cluster)
    executor.require(recipe.device)
    passes = _passes(opened, recipe, written, options, executor)
    job = Job(passes, executor, origin, lambda: job_key(origin, digest(steps), options))
    if not options.cluster and (need := job.plan.peak_memory) > (
        has := psutil.virtual_memory().total
    ):
        raise RefusedError(
            f"the job needs {describe_bytes(need)} and this machine has {describe_bytes(has)}: "
            "use a source and a target that are tiled, such as TIFF or Zarr"
        )
    return job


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
    recipe, written = _result(opened, steps, options, place, target_format(place, options))
    executor = executor or executor_for(options.cluster)
    return _whole_plan(_passes(opened, recipe, written, options, executor))


def recipe_for(source: StoredSource, steps: Sequence[Step], options: Options) -> Recipe:
    """`steps` on `source`, with regard for its alpha and its own type, and for a region."""
    image = source.image
    steps = [_under_alpha(s, source.meaning, source) if isinstance(s, Filter) else s for s in steps]
    if options.region:
        steps.append(Crop(region=options.region, size=(image.height, image.width)))
    return make_recipe(image, steps, source.dtype_for(options.dtype), device_for(options))


def _under_alpha(step: Step, meaning: Meaning, source: StoredSource) -> Step:
    if meaning.alpha is None or meaning.premultiplied:
        return step
    opaque = np.iinfo(source.own_dtype).max if source.own_dtype.kind in "iu" else 1
    return UnderAlpha(op=step.op, step=step, alpha=meaning.alpha, opaque=opaque)


def _result(
    source: StoredSource, steps: Sequence[Step], options: Options, place: Place, name: str
) -> tuple[Recipe, FileTarget]:
    recipe = recipe_for(source, steps, options)
    if FORMATS[name].integers_only and options.dtype is None and not recipe.labels:
        if not recipe.keeps_range or source.own_dtype.kind not in "bu":
            raise RefusedError(
                f"{name.upper()} holds only unsigned integers, which this result may not fit: "
                "bring it into range with scale and set dtype, or write TIFF"
            )
        recipe = recipe_for(source, steps, options.model_copy(update={"dtype": "same"}))
    request = Request(place, name, recipe.result, source.meaning.after(recipe), options)
    return recipe, FORMATS[name].target(request)


def _whole_plan(passes: Sequence[Pass]) -> Plan:
    """The result's plan, with the memory and time of any overviews counted in."""
    plans = [each.plan for each in passes]
    peak = max(plan.peak_memory for plan in plans)
    return replace(plans[0], peak_memory=peak, seconds=sum(plan.seconds for plan in plans))


def _passes(
    source: StoredSource,
    recipe: Recipe,
    target: FileTarget,
    options: Options,
    executor: Executor,
) -> tuple[Pass, ...]:
    plan = plan_for(executor, recipe, options, source.storage, target.storage)
    if len(plan.phases) > 1:
        # Results of earlier phases spill where the record is kept.
        plan = replace(plan, scratch=str(target.staging.record.parent))
    passes = [Pass(source, plan, target)]
    options = options.model_copy(update={"bands": None, "region": None})
    for level in range(1, len(target.levels)):
        above = level_source(target.at(level - 1))
        step: Step = Halve(labels=recipe.labels or above.image.dtype == bool)
        halved = make_recipe(
            above.image, [_under_alpha(step, target.request.meaning, above)], "same", recipe.device
        )
        plan = plan_for(executor, halved, options, above.storage, target.storage)
        passes.append(Pass(above, plan, target.at(level)))
    return tuple(passes)
