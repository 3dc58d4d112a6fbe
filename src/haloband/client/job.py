"""A job on a service."""

import math
import time
import zipfile
from collections.abc import Callable
from typing import BinaryIO
from urllib.parse import quote

import httpx

from haloband.client.connection import Connection, Unavailable
from haloband.planner.errors import CancelledError, JobError, RefusedError
from haloband.service.models import JobStatus
from haloband.service.results import is_store
from haloband.workers.formats.faults import explained
from haloband.workers.formats.places import LocalPlace, Location, locate, sync
from haloband.workers.formats.raw import start_flush
from haloband.workers.formats.staging import Staging
from haloband.workers.report import Report
from haloband.workers.resume.claims import claimed

Progress = Callable[[float], None] | None

FLUSH_BYTES = 4 << 20
"""The disk starts on this much of a download at a time, so that the last sync has little to do."""


def staging_for(target: Location, overwrite: bool) -> Staging:
    """Where a download gathers. Refuses a target that is in the way."""
    place = locate(target)
    if not isinstance(place, LocalPlace):
        raise RefusedError(f"cannot download to {str(place)!r}: give it as the job's target")
    staging = Staging.of(place, is_store=False, overwrite=overwrite, scratch=None)
    with explained(RefusedError, "write", place):
        staging.check(0)
    return staging


class RemoteJob:
    """Any process can take a job up again from its `id`, with `Client.job`."""

    def __init__(self, connection: Connection, id: str) -> None:
        self.id = id
        self._connection, self._path = connection, f"jobs/{quote(id, safe='')}"

    def __repr__(self) -> str:
        return f"<RemoteJob {self.id}>"

    def status(self) -> JobStatus:
        return JobStatus.model_validate(self._connection.call("GET", self._path))

    def cancel(self) -> None:
        self._connection.call("POST", f"{self._path}/cancel")

    def delete(self) -> None:
        """Stops the job, and removes it and its stored result from the service."""
        self._connection.call("DELETE", self._path)

    def wait(self, *, progress: Progress = None, timeout: float | None = None) -> Report:
        """The report, once the job succeeds. After `timeout` seconds, raises `TimeoutError`."""
        events, deadline = 0, time.monotonic() + (math.inf if timeout is None else timeout)

        def left() -> float:
            if (seconds := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"{self.id} has not ended after {timeout:g} s")
            return seconds

        def follow() -> JobStatus:
            nonlocal events
            silence = min(left(), 60)
            with self._connection.stream("GET", f"{self._path}/events", timeout=silence) as stream:
                for line in stream.iter_lines():
                    if line.startswith("data:"):
                        events, status = events + 1, JobStatus.model_validate_json(line[5:])
                        if progress:
                            progress(status.progress)
                        if status.done:
                            return status
                    if left() < silence / 2:
                        break
            raise Unavailable("the service stopped reporting")

        status = self._connection.persist(follow, lambda: events)
        if status.report:
            return status.report
        if status.state == "cancelled":
            raise CancelledError(f"{self.id} was cancelled")
        raise JobError(status.error)

    def download(
        self, target: Location, *, overwrite: bool = False, progress: Progress = None
    ) -> None:
        """Fetches the stored result. It appears at `target` whole or not at all."""
        staging, zipped = staging_for(target, overwrite), is_store(self.status().format)
        with explained(JobError, "write", staging.target), claimed(staging.claim, staging.target):
            staging.discard()
            try:
                staging.create()
                fetched = staging.path("archive" if zipped else "result")
                with fetched.open("wb") as file:
                    self._connection.persist(lambda: self._fetch_rest(file, progress), file.tell)
                if zipped:
                    with zipfile.ZipFile(fetched) as archive:
                        archive.extractall(staging.path())
                sync([staging.path(), *staging.path().rglob("*")])
                staging.publish()
            finally:
                staging.discard()

    def _fetch_rest(self, file: BinaryIO, progress: Progress) -> None:
        """A result never changes, so a broken download goes on where it stopped."""
        headers = {"Accept-Encoding": "identity"}
        if file.tell():
            headers["Range"] = f"bytes={file.tell()}-"
        with self._connection.stream("GET", f"{self._path}/result", headers=headers) as response:
            if response.status_code != httpx.codes.PARTIAL_CONTENT:
                file.truncate(file.seek(0))
            size = file.tell() + int(response.headers.get("Content-Length", 0))
            flushed = file.tell()
            for piece in response.iter_raw():
                file.write(piece)
                if file.tell() >= flushed + FLUSH_BYTES:
                    start_flush(file.fileno(), flushed, FLUSH_BYTES)
                    flushed += FLUSH_BYTES
                if progress and size:
                    progress(file.tell() / size)
