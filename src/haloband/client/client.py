"""The client: `run` as on this machine, and `submit` to come back later."""

import json
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from numpy.typing import DTypeLike

from haloband.client.connection import Connection
from haloband.client.job import Progress, RemoteJob, staging_for
from haloband.client.sending import Sender, remote_name
from haloband.jobs import Region, Size
from haloband.pipeline import Nodata, Pipeline
from haloband.planner.errors import HalobandError, RefusedError
from haloband.planner.options import Options, parse_options
from haloband.planner.steps import StepLike, parse_steps
from haloband.service.models import JobPage, JobStatus
from haloband.service.results import usual_suffix
from haloband.workers.formats.places import Location
from haloband.workers.formats.table import suffix_of, target_format
from haloband.workers.report import Report

SHARES = {"upload": (0.0, 0.2), "job": (0.2, 0.8), "download": (0.8, 1.0)}
"""The parts of a run's progress."""


class Client:
    """A connection to `haloband serve`, for any number of threads.

    Local files are uploaded. `server:PATH` names a path under the service's data root, and a URL or
    a file id is passed on as it is. `token` defaults to `HALOBAND_TOKEN`. A service that is full or
    out of reach is tried again for `patience` seconds.
    """

    def __init__(self, url: str, token: str | None = None, *, patience: float = 120.0) -> None:
        token = (token or os.environ.get("HALOBAND_TOKEN", "")).strip()
        if not token:
            raise RefusedError("the service needs its token: set HALOBAND_TOKEN")
        self._connection = Connection(url, token, patience)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def run(
        self,
        source: Location,
        target: Location,
        pipeline: Pipeline | Sequence[StepLike],
        *,
        axes: str | None = None,
        dtype: DTypeLike | None = None,
        nodata: Nodata = None,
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
        progress: Progress = None,
    ) -> Report:
        """As `haloband.run`, on the service. Ctrl-C cancels the job there."""
        options, theirs = _options(locals()), remote_name(target)
        where = {"target": theirs} if theirs else _stored_like(target, options)
        sender, job = Sender(self._connection), None
        try:
            job = self._submit(sender, source, where, pipeline, options, _part(progress, "upload"))
            report = job.wait(progress=_part(progress, "job"))
            if theirs is None:
                job.download(target, overwrite=overwrite, progress=_part(progress, "download"))
            elif progress:
                progress(1.0)
        except BaseException as error:
            # Ctrl-C, or a `progress` that raises, would stop a job on this machine too.
            if job and not isinstance(error, HalobandError):
                self._connection.tidy("POST", f"jobs/{job.id}/cancel")
            raise
        finally:
            sender.withdraw()
        return report

    def submit(
        self,
        source: Location,
        pipeline: Pipeline | Sequence[StepLike],
        *,
        target: str | None = None,
        axes: str | None = None,
        dtype: DTypeLike | None = None,
        nodata: Nodata = None,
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
    ) -> RemoteJob:
        """Returns once the service has accepted the job. With no `target`, it keeps the result."""
        options, theirs = _options(locals()), target and remote_name(target)
        if target and not theirs:
            raise RefusedError(
                f"the service cannot write {str(target)!r}: use server:PATH or a URL, "
                "or leave target out and download the result"
            )
        sender = Sender(self._connection)
        try:
            return self._submit(sender, source, {"target": theirs}, pipeline, options, None)
        except RefusedError:
            sender.withdraw()
            raise

    def upload(self, path: Location, *, progress: Progress = None) -> str:
        """Stores a file or a Zarr store, and returns an id that any number of jobs can use."""
        return Sender(self._connection).upload(path, progress)

    def job(self, id: str) -> RemoteJob:
        return RemoteJob(self._connection, id)

    def jobs(self) -> Iterator[JobStatus]:
        """Every job that the service has, newest first."""
        query: dict[str, int | None] = {}
        while None not in query.values():
            page = JobPage.model_validate(self._connection.call("GET", "jobs", params=query))
            yield from page.jobs
            query = {"cursor": page.next}

    def _submit(
        self,
        sender: Sender,
        source: Location,
        where: Mapping[str, str | None],
        pipeline: Pipeline | Sequence[StepLike],
        options: Options,
        progress: Progress,
    ) -> RemoteJob:
        steps = pipeline.steps if isinstance(pipeline, Pipeline) else parse_steps(pipeline)
        body = {
            "steps": [sender.step(step) for step in steps],
            "source": sender.reference(source, progress),
            **where,
            "options": json.loads(options.model_dump_json(exclude_defaults=True, exclude={*where})),
        }
        # The key makes it safe to send again a request whose answer was lost.
        headers = {"Idempotency-Key": str(uuid.uuid4()), "Content-Type": "application/json"}
        answer = self._connection.call("POST", "jobs", content=json.dumps(body), headers=headers)
        return self.job(answer["id"])


def _options(arguments: dict[str, Any]) -> Options:
    return parse_options({name: arguments.get(name) for name in Options.model_fields})


def _stored_like(target: Location, options: Options) -> dict[str, str]:
    """The fields of a job whose stored result is what `target` would hold."""
    place = staging_for(target, options.overwrite).target
    name = target_format(place, options)
    suffix = suffix_of(place)
    return {"format": name} | (
        {"suffix": suffix} if suffix and suffix != usual_suffix(name) else {}
    )


def _part(progress: Progress, name: str) -> Progress:
    start, stop = SHARES[name]
    return progress and (lambda done: progress(start + done * (stop - start)))
