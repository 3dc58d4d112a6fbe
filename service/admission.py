"""From a request to a job that may run: references resolved, a format chosen, limits held.

The service calls this to accept or refuse a job, and the driver again to run it, since files and
links may have changed in between.
"""

import contextlib
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from haloband.planner.devices import CPU, Device, device_for
from haloband.planner.errors import RefusedError
from haloband.planner.options import Options
from haloband.planner.plan import Plan
from haloband.planner.steps.base import Step, network_channels
from haloband.planner.steps.filters import Disk
from haloband.service.references import URL, References
from haloband.service.requests import JobRequest
from haloband.service.settings import Limits
from haloband.workers import runner
from haloband.workers.executor import Executor, Ledger
from haloband.workers.formats.faults import explained
from haloband.workers.formats.kernels import load_array
from haloband.workers.formats.places import LocalPlace, locate
from haloband.workers.formats.protocol import Source
from haloband.workers.formats.source import StoredSource, open_source
from haloband.workers.formats.table import FORMATS, identify, target_format
from haloband.workers.passes import recipe_for

FALLBACK = "tiff"
LOSSY = ("jpeg",)


@dataclass(frozen=True)
class Elsewhere:
    """Stands for the cluster that the driver has joined, in the process that only plans."""

    address: str
    cores: int
    gpus: int | None
    """None until the driver has said."""

    def capacity(self, device: Device = CPU) -> int:
        return self.gpus or 1 if device.gpu else self.cores

    def require(self, device: Device) -> None:
        if device.gpu and self.gpus == 0:
            raise RefusedError("the service's cluster has no GPU: set device to cpu")

    def execute(self, source: Source, ledger: Ledger) -> None:
        raise TypeError("only the driver runs jobs")


def admit(
    request: JobRequest, references: References, executor: Executor, spare: Path
) -> runner.Job:
    """The job, or a refusal. With no target of its own, its result goes in the folder `spare`."""
    settings = references.settings
    with references.in_callers_terms():
        source = references.image(request.source)
        target = request.target and references.target(request.target)
        options = capped(request.options, settings.limits, executor)
        options = options.model_copy(update={"cluster": settings.cluster})
        steps = load_steps(request.steps, references)
        if named := request.target or request.suffix:
            name = target_format(LocalPlace(Path(named)), options)
            options = options.model_copy(update={"format": name})
        if target:
            scratch = str(spare) if URL.match(target) else None
            options = options.model_copy(update={"scratch": scratch})
            job = runner.prepare(source, target, steps, options, executor)
        else:
            stored = references.name(spare / f"result{request.suffix}", "result")
            job = prepare_stored(source, stored, steps, options, executor)
    check_plan(job.plan, settings.limits)
    return job


def capped(options: Options, limits: Limits, executor: Executor) -> Options:
    """Resources above the service's are lowered to them, which never changes a result."""
    workers = options.workers and min(options.workers, executor.capacity(device_for(options)))
    memory = options.memory and min(options.memory, limits.memory)
    on_device = options.device_memory and min(options.device_memory, limits.device_memory)
    lowered = {"workers": workers, "memory": memory, "device_memory": on_device}
    return options.model_copy(update=lowered)


def load_steps(steps: Sequence[Step], references: References) -> list[Step]:
    """`steps` with the contents of their files."""
    loaded, weights = [], 0.0
    with contextlib.ExitStack() as stack:
        for step in steps:
            if files := step.files():
                scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                paths = {name: references.step_file(file, scratch) for name, file in files.items()}
                with explained(RefusedError, "read", ", ".join(files.values())):
                    step = step.model_copy(update=paths).loaded(load_array)
            weights += count_weights(step)
            references.settings.limits.check("weights", weights, "weights in the kernels")
            loaded.append(step)
    return loaded


def count_weights(step: Step) -> float:
    """Those that planning will hold. Separable kernels have too few to count."""
    if isinstance(step, Disk):
        return (2 * step.radius + 1) * (2 * step.radius + 1)
    return sum(value.size for _, value in step if isinstance(value, np.ndarray))


def prepare_stored(
    source: str, target: str, steps: Sequence[Step], options: Options, executor: Executor
) -> runner.Job:
    """A job in the format asked for, or else the source's if that loses nothing, or else TIFF."""

    def prepare(name: str) -> runner.Job:
        chosen = options.model_copy(update={"format": name, "overwrite": True})
        return runner.prepare(source, target, steps, chosen, executor)

    if options.format:
        return prepare(options.format)
    with explained(RefusedError, "read", source):
        own = identify(locate(source))
    if own not in (FALLBACK, *LOSSY):
        with contextlib.suppress(RefusedError):
            job = prepare(own)
            if not FORMATS[own].integers_only:
                return job
            opened = open_source(locate(source), options, network_channels(steps))
            exact = recipe_for(opened, steps, options).result.dtype.name
            if job.plan.dtype == exact and not opened.meaning.geo:
                return job
    return prepare(FALLBACK)


def check_source(source: StoredSource, limits: Limits) -> None:
    """For a source that is read with no plan. A chunk is decoded whole."""
    image, (rows, columns) = source.image, source.storage.chunk
    limits.check("decoded", image.nbytes, "the image's pixels")
    limits.check("memory", rows * columns * image.channels * image.dtype.itemsize, "a chunk")


def check_plan(plan: Plan, limits: Limits, kind: str = "") -> None:
    """`kind` is the prefix of the limits that apply: none, or `run_`."""
    limits.check(f"{kind}decoded", plan.recipe.source.nbytes, "the source's pixels")
    limits.check(f"{kind}decoded", plan.recipe.result.nbytes, "the result's pixels")
    limits.check(f"{kind}work", plan.seconds * plan.workers, "predicted core-seconds")
    limits.check("memory", plan.peak_memory, "predicted memory of a worker")
    limits.check("device_memory", plan.device_memory, "predicted memory on a GPU")
