"""Small images, filtered on this process's threads while the caller waits."""

import functools
import io
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from haloband.planner.image import IN_MEMORY, Array
from haloband.planner.options import Options
from haloband.planner.plan import Plan
from haloband.planner.steps import parse_steps
from haloband.planner.steps.base import Step, network_channels
from haloband.service import results
from haloband.service.admission import capped, check_plan, count_weights, load_steps, prepare_stored
from haloband.service.references import References
from haloband.service.requests import read_options, read_steps
from haloband.service.state import StateFolder, new_id, plain_name
from haloband.workers.executor import Ledger
from haloband.workers.executors import plan_for
from haloband.workers.formats.arrays import ArrayImage
from haloband.workers.formats.foreign import array_source
from haloband.workers.formats.npy import header_for
from haloband.workers.gauge import Gauge
from haloband.workers.passes import recipe_for
from haloband.workers.report import Report
from haloband.workers.runner import report_of
from haloband.workers.threads import Threads

FILE_OPTIONS = ("compression", "chunks", "shards", "pyramid", "hdu", "series", "level")
REMEMBERED_WEIGHTS = 1 << 16
"""Plans with more weights than this are not kept for the next request."""


class Result(NamedTuple):
    content: bytes | memoryview
    report: Report


def run_now(
    body: bytes, name: str, texts: Sequence[str], values: dict[str, Any], references: References
) -> Result:
    limits = references.settings.limits
    options = capped(read_options(values, limits), limits, Threads())
    steps = read_steps(texts, limits)
    plain = options.format in (None, "npy") and not any(getattr(options, o) for o in FILE_OPTIONS)
    light = not any(step.files() for step in steps)
    with references.in_callers_terms():
        steps = tuple(load_steps(steps, references))
        light = light and sum(map(count_weights, steps)) <= REMEMBERED_WEIGHTS
        if plain and light and (array := _as_array(body)) is not None:
            plan = _plan(array.shape, array.dtype, tuple(texts), options)
            check_plan(plan, limits, "run_")
            return _in_memory(array, plan, steps, options)
        return _through_files(body, name, steps, options, references)


def _as_array(body: bytes) -> Array | None:
    """A view of the pixels of a sound `.npy` file. The file reader explains any other."""
    stream = io.BytesIO(body)
    try:
        if npy.read_magic(stream) != (1, 0):
            return None
        shape, fortran, dtype = npy.read_array_header_1_0(stream)
        if dtype.kind not in "biufc" or min(shape) < 1:
            return None
        flat = np.frombuffer(body, dtype, math.prod(shape), stream.tell())
    except Exception:
        return None
    return flat.reshape(shape, order="F" if fortran else "C")


@functools.lru_cache(32)
def _plan(
    shape: tuple[int, ...], dtype: np.dtype[Any], texts: tuple[str, ...], options: Options
) -> Plan:
    steps = parse_steps(texts)
    blank = np.broadcast_to(np.zeros((), dtype), shape)
    source = array_source(blank, options, network_channels(steps))
    recipe = recipe_for(source, steps, options)
    Threads().require(recipe.device)
    return plan_for(Threads(), recipe, options, source.storage, IN_MEMORY)


def _in_memory(array: Array, plan: Plan, steps: Sequence[Step], options: Options) -> Result:
    """Computes straight into the response."""
    started, result = time.perf_counter(), plan.recipe.result
    header = header_for(result)
    with Gauge() as gauge:
        content = np.empty(len(header) + result.nbytes, np.uint8)
        content.data[: len(header)] = header
        out = content[len(header) :].view(result.dtype).reshape(result.shape)
        ledger = Ledger(plan, ArrayImage(result, out))
        Threads().execute(array_source(array, options, network_channels(steps)), ledger)
    return Result(content.data, report_of([ledger], started, gauge, "npy"))


def _through_files(
    body: bytes, name: str, steps: Sequence[Step], options: Options, references: References
) -> Result:
    state, owner = StateFolder(references.settings.state_dir), new_id("job")
    folder = state.folder(owner)
    source, target = folder / plain_name(name), state.result(owner)
    try:
        folder.mkdir()
        source.write_bytes(body)
        paths = references.name(source, name), references.name(target, "result")
        job = prepare_stored(*paths, steps, options, Threads())
        check_plan(job.plan, references.settings.limits, "run_")
        report = job.run()
        results.settle(target, target)
        return Result(target.read_bytes(), report)
    finally:
        state.remove(owner)
