"""The parts of a running service, and the taking of jobs."""

import asyncio
import contextlib
import logging
import math
import secrets
from collections.abc import AsyncIterator, Callable
from datetime import UTC, datetime
from typing import Any, TypeVar

import anyio
from starlette.exceptions import HTTPException

from haloband.planner.errors import RefusedError
from haloband.service import results
from haloband.service.admission import Elsewhere, admit
from haloband.service.keeper import Keeper
from haloband.service.logs import log
from haloband.service.models import JobStatus
from haloband.service.references import References
from haloband.service.requests import JobRequest, digest, parse_request, read_document
from haloband.service.scheduler import Scheduler
from haloband.service.settings import Settings
from haloband.service.state import StateFolder, new_id
from haloband.service.store import Job, Store
from haloband.workers import runner
from haloband.workers.cluster.executor import Cluster
from haloband.workers.report import Report

T = TypeVar("T")

PLANNERS = 4
"""Requests that are planned at once. More would only take turns from the event loop."""
RUNS = 8
"""Calls of /v1/run that hold a body in memory at once."""
PREVIEWS = 2
LONGEST_RETRY = 5
"""Seconds. A cancellation may make room long before any job ends."""


class Service:
    def __init__(self, settings: Settings, store: Store) -> None:
        self.settings, self.limits, self.store = settings, settings.limits, store
        self.state = StateFolder(settings.state_dir)
        self.keeper = Keeper(self.state, store, settings.keep_seconds)
        self.scheduler = Scheduler(settings, store, self.keeper)
        self.link_key = secrets.token_bytes(32)
        self.runs = asyncio.Semaphore(RUNS)
        self.previews = anyio.CapacityLimiter(PREVIEWS)
        self._planners = anyio.CapacityLimiter(PLANNERS)
        self._accepting = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def lifespan(self, _: object) -> AsyncIterator[None]:
        self.keeper.recover()
        self.scheduler.start()
        expiring = asyncio.create_task(self._expire())
        yield
        expiring.cancel()
        await self.scheduler.stop()
        log("stopped")

    async def _expire(self) -> None:
        while True:
            await asyncio.sleep(min(60, max(self.settings.keep_seconds / 100, 0.1)))
            try:
                await asyncio.to_thread(self.keeper.expire)
            except Exception as error:
                log("expiry failed", logging.ERROR, cause=str(error))

    async def planning(self, work: Callable[..., T], *arguments: Any) -> T:
        return await anyio.to_thread.run_sync(work, *arguments, limiter=self._planners)

    def references(self) -> References:
        return References(self.settings, self.store)

    def plan(self, body: bytes) -> dict[str, Any]:
        document = read_document(body, self.limits)
        return self._admit(parse_request(document, self.limits), self.references()).plan.to_dict()

    def _admit(self, request: JobRequest, references: References) -> runner.Job:
        address, driver = self.settings.cluster, self.scheduler.driver
        # An embedded cluster has this machine's cores and GPUs, so asking does not start it.
        joined = Elsewhere(address, driver.capacity, driver.gpus)
        executor = Cluster(address) if address == "local" else joined
        return admit(request, references, executor, self.state.held)

    async def submit(self, body: bytes, key: str | None) -> Job:
        """The job, once it is on disk. One that was accepted under `key` is not accepted again."""
        if not (key and self.store.job_with_key(key)):
            self._check_room()
        job, files = await self.planning(self._draft, body, key)
        async with self._accepting:
            if earlier := self._earlier(key, job.digest):
                return earlier
            if job.number is not None:
                raise HTTPException(409, "the job with this Idempotency-Key was just deleted")
            self._check_room()
            for live in self.scheduler.live.values():
                if job.target and live.job.target == job.target:
                    raise HTTPException(409, f"{live.job.id} has the same target: wait for its end")
            await self.scheduler.add(job, body.decode(), files)
        return job

    def _draft(self, body: bytes, key: str | None) -> tuple[Job, set[str]]:
        document, references = read_document(body, self.limits), self.references()
        mark = digest(document)
        if earlier := self._earlier(key, mark):
            return earlier, set()
        request = parse_request(document, self.limits)
        try:
            admitted = self._admit(request, references)
        except RefusedError:
            # A twin of this request may have got in meanwhile, and written the target.
            if earlier := self._earlier(key, mark):
                return earlier, set()
            raise
        source, _, target = admitted.passes[0]
        plan = admitted.plan
        job = Job(
            id=new_id("job"),
            key=key,
            digest=mark,
            name=references.names[source.subject],
            steps=" ".join(step.op for step in request.steps),
            axes=source.image.axes,
            format=target.request.format,
            target=str(target.request.place) if request.target else None,
            seconds=plan.seconds,
            eight_bit=plan.recipe.keeps_range and source.own_dtype == "uint8",
        )
        return job, references.uploads

    def _earlier(self, key: str | None, mark: str) -> Job | None:
        earlier = self.store.job_with_key(key) if key else None
        if earlier and earlier.digest != mark:
            raise RefusedError("this Idempotency-Key belongs to a different job: use a new key")
        return earlier

    def _check_room(self) -> None:
        waiting = self.scheduler.live.values()
        if len(waiting) >= self.limits.queue:
            soonest = min(live.job.seconds * (1 - live.progress) for live in waiting)
            seconds = min(max(math.ceil(soonest), 1), LONGEST_RETRY)
            detail = f"the queue is full, with {len(waiting)} jobs: try again in {seconds} s"
            raise HTTPException(429, detail, {"Retry-After": str(seconds)})

    def job(self, job_id: str) -> Job:
        if job := self.store.job(job_id):
            return job
        raise HTTPException(404, "there is no such job: it may have been deleted, or have expired")

    def status(self, job: Job, *, bands: bool = True) -> JobStatus:
        live = self.scheduler.live.get(job.id)
        return JobStatus(
            id=job.id,
            state=job.state,
            progress=1.0 if job.state == "succeeded" else live.progress if live else 0.0,
            bands=live.bands if bands and live and job.state == "running" else [],
            name=job.name,
            steps=job.steps.split(),
            format=job.format,
            result_name=None if job.target else results.result_name(job.name, job.format),
            created=datetime.fromtimestamp(job.created, UTC),
            started=_moment(job.started),
            finished=_moment(job.finished),
            attempts=job.attempts,
            report=Report.model_validate_json(job.report) if job.report else None,
            error=job.error,
        )


def _moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)
