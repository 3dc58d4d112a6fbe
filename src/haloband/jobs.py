"""Jobs on files: `run` and `plan`."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from haloband.pipeline import Nodata, Pipeline
from haloband.planner.errors import RefusedError
from haloband.planner.options import Options, parse_options
from haloband.planner.plan import Plan
from haloband.planner.steps import StepLike
from haloband.workers import runner
from haloband.workers.formats.places import Location
from haloband.workers.report import Report

SELECTORS = ("hdu", "series", "level", "channels", "region")

Size = int | Sequence[int]
Region = str | Sequence[slice | Sequence[int | None]]


def run(
    source: Location,
    target: Location,
    pipeline: Pipeline | Sequence[StepLike],
    *,
    axes: str | None = None,
    dtype: DTypeLike | None = None,
    nodata: Nodata = None,
    cluster: str | None = None,
    workers: int | None = None,
    bands: int | None = None,
    memory: int | str | None = None,
    device: str = "cpu",
    precision: str = "float32",
    device_memory: int | str | None = None,
    overwrite: bool = False,
    format: str | None = None,
    compression: str | None = None,
    chunks: Size | None = None,
    shards: Size | None = None,
    pyramid: bool = False,
    hdu: int | str | None = None,
    series: int | str | None = None,
    level: int | None = None,
    channels: int | str | Sequence[int | str] | None = None,
    region: Region | None = None,
    scratch: Location | None = None,
    progress: Callable[[float], None] | None = None,
) -> Report:
    """Runs `pipeline` on the file at `source`. The result appears at `target` whole or not at all.

    Each is a path or an `s3://` URL. `progress` is told how much is done, from 0 to 1.
    """
    options = _options(locals())
    job = runner.prepare(source, target, _pipeline(pipeline).steps, options)
    return job.run(progress and (lambda _, done: progress(done)))


def plan(
    source: Location | ArrayLike,
    pipeline: Pipeline | Sequence[StepLike],
    *,
    target: Location | None = None,
    axes: str | None = None,
    dtype: DTypeLike | None = None,
    nodata: Nodata = None,
    cluster: str | None = None,
    workers: int | None = None,
    bands: int | None = None,
    memory: int | str | None = None,
    device: str = "cpu",
    precision: str = "float32",
    device_memory: int | str | None = None,
    overwrite: bool = False,
    format: str | None = None,
    compression: str | None = None,
    chunks: Size | None = None,
    shards: Size | None = None,
    pyramid: bool = False,
    hdu: int | str | None = None,
    series: int | str | None = None,
    level: int | None = None,
    channels: int | str | Sequence[int | str] | None = None,
    region: Region | None = None,
    scratch: Location | None = None,
) -> Plan:
    """How `pipeline` would run on a file or an array. Reads no pixels.

    Strips follow the target's chunks, so name `target` or `format` for a file's exact plan.
    """
    options = _options(locals())
    if isinstance(source, str | os.PathLike):
        return runner.plan_job(source, _pipeline(pipeline).steps, options, target)
    given = [name for name in SELECTORS if getattr(options, name) is not None]
    if given:
        raise RefusedError(f"{given[0]} selects from a file: index the array instead")
    return _pipeline(pipeline).plan(source, options)


def _options(arguments: dict[str, Any]) -> Options:
    values = {name: arguments[name] for name in Options.model_fields if name in arguments}
    scratch = values["scratch"]
    return parse_options(values | {"scratch": scratch and os.fspath(scratch)})


def _pipeline(pipeline: Pipeline | Sequence[StepLike]) -> Pipeline:
    return pipeline if isinstance(pipeline, Pipeline) else Pipeline(pipeline)
