"""The life of a job: queued, handed to the driver, ended. All of it runs on the event loop."""

import asyncio
import bisect
import logging
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Collection, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from haloband.service import metrics
from haloband.service.keeper import Keeper
from haloband.service.logs import log
from haloband.service.models import State
from haloband.service.settings import Settings
from haloband.service.store import Job, Store
from haloband.service.supervisor import Message, Supervisor

T = TypeVar("T")

LANES = (0.25, 5.0, 100.0)
"""Predicted seconds that part the lanes. A job only ever waits for others in its own lane."""
LANE_WIDTH = 2
"""Jobs of one lane that run at once. They share the actors strip by strip."""
MOST_CRASHES = 3
STOP_SECONDS = 1.5
"""How long a cancellation waits to hear that the workers have stopped."""
GRACE_SECONDS = 5.0
"""How long running jobs may go on once the service is asked to stop."""


@dataclass(eq=False)
class Live:
    """A job that has not ended, or that the driver still holds."""

    job: Job
    progress: float = 0.0
    bands: list[Any] = field(default_factory=list)
    ending: bool = False
    """Its outcome is decided, and on its way to the store."""
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    """Set at the next change, and then replaced."""
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once the outcome is stored."""
    stopped: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once no worker is at it, and what it leaves is cleared away."""

    @property
    def lane(self) -> int:
        return bisect.bisect(LANES, self.job.seconds)

    def notify(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()


class Scheduler:
    def __init__(self, settings: Settings, store: Store, keeper: Keeper) -> None:
        self._store, self._keeper = store, keeper
        self.driver = Supervisor(settings, self)
        self.live = {job.id: Live(job) for job in store.active()}
        """Oldest first."""
        self.closing = False
        self._running: dict[str, Live] = {}
        self._clearing: set[Live] = set()
        self._writer = ThreadPoolExecutor(1, "haloband-store")
        self._tasks: set[asyncio.Task[None]] = set()
        metrics.JOBS.labels("running").set_function(lambda: len(self._running))
        metrics.JOBS.labels("queued").set_function(lambda: len(self.live.keys() - self._running))

    def start(self) -> None:
        for live in self.live.values():
            log("job recovered", job=live.job.id)
            self._update(live, state="queued")
        self._supervising = asyncio.create_task(self.driver.run())

    def drain(self) -> None:
        """Starts no more jobs, and ends the streams that follow them."""
        self.closing = True
        for live in self.live.values():
            live.notify()

    async def stop(self) -> None:
        self.drain()
        if waits := [asyncio.create_task(live.stopped.wait()) for live in self._running.values()]:
            await asyncio.wait(waits, timeout=GRACE_SECONDS)
        self._supervising.cancel()
        await asyncio.wait([self._supervising, *self._tasks], timeout=3 * GRACE_SECONDS)
        self._writer.shutdown()

    def write(self, change: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        """Changes the store off the event loop. Changes land in the order of these calls."""
        return asyncio.get_running_loop().run_in_executor(self._writer, change, *arguments)

    async def add(self, job: Job, request: str, files: Collection[str]) -> None:
        await self.write(self._store.add_job, job, request, files)
        self.live[job.id] = Live(replace(job))
        log("job queued", job=job.id, predicted_seconds=round(job.seconds, 4))
        self._dispatch()

    async def cancel(self, job_id: str) -> None:
        """Returns when the job has ended: as cancelled, unless it was too late for that."""
        if not (live := self.live.get(job_id)):
            return
        if not live.job.receipt:
            self._end(live, "cancelled")
            self.driver.send("cancel", job_id)
        await asyncio.wait([asyncio.create_task(live.stopped.wait())], timeout=STOP_SECONDS)
        if live.ending:
            await live.ended.wait()

    def driver_ready(self) -> None:
        self._dispatch()

    def driver_said(self, message: Message) -> None:
        live = self._running[message["job"]]
        match message["event"]:
            case "progress":
                live.progress = max(live.progress, message["progress"])
                live.bands = message["bands"]
                live.notify()
            case "staging":
                self._update(live, staging=message["folder"], receipt=None)
            case "publishing" if not live.ending:
                self._spawn(self._allow(live, self._update(live, receipt=message["receipt"])))
            case "ended":
                if "traceback" in message:
                    log("job raised", logging.ERROR, job=live.job.id, text=message["traceback"])
                state: State = "succeeded" if "report" in message else "failed"
                self._end(live, state, report=message.get("report"), error=message.get("error"))
                self._release(live)
                self._dispatch()

    def driver_lost(self) -> None:
        for live in list(self._running.values()):
            crashes = live.job.crashes + (not self.closing)
            if crashes >= MOST_CRASHES:
                cause = f"Ray or its driver died {crashes} times during this job: see the log"
                self._end(live, "failed", error=cause)
            elif not live.ending:
                log("job interrupted", logging.WARNING, job=live.job.id)
                self._update(live, state="queued", crashes=crashes)
            self._release(live)

    def _dispatch(self) -> None:
        if self.closing or not self.driver.ready:
            return
        taken = Counter(live.lane for live in self._running.values())
        # Jobs that saw a crash run apart, so that the one that causes it takes no other along.
        suspect = any(live.job.crashes for live in self._running.values())
        held = {live.job.target for live in self._clearing} - {None}
        for job_id, live in self.live.items():
            waits = taken[live.lane] >= LANE_WIDTH or (suspect and live.job.crashes)
            if waits or live.ending or job_id in self._running or live.job.target in held:
                continue
            self._running[job_id] = live
            taken[live.lane] += 1
            suspect = suspect or live.job.crashes > 0
            self.driver.send("run", job_id)
            attempts, started = live.job.attempts + 1, live.job.started or time.time()
            log("job started", job=job_id, attempt=attempts)
            self._update(live, state="running", attempts=attempts, started=started)

    def _update(self, live: Live, **changes: Any) -> asyncio.Task[None]:
        vars(live.job).update(changes)
        return self._spawn(self._record(live, changes))

    async def _record(self, live: Live, changes: dict[str, Any]) -> None:
        """A full disk delays a change, and does not lose it."""
        while True:
            try:
                current = {name: getattr(live.job, name) for name in changes}
                await self.write(self._store.update, live.job.id, current)
            except sqlite3.OperationalError as error:
                log("store failed", logging.ERROR, job=live.job.id, cause=str(error))
                await asyncio.sleep(1)
            else:
                return live.notify()

    async def _allow(self, live: Live, recorded: asyncio.Task[None]) -> None:
        await recorded
        self.driver.send("publish", live.job.id)

    def _end(self, live: Live, state: State, **outcome: str | None) -> None:
        """The first outcome stands."""
        if live.ending:
            return
        live.ending, job = True, live.job
        self._clearing.add(live)
        recorded = self._update(live, state=state, finished=time.time(), **outcome)

        async def announce() -> None:
            await recorded
            del self.live[job.id]
            live.ended.set()
            live.notify()
            metrics.JOBS_FINISHED.labels(state).inc()
            metrics.JOB_SECONDS.observe(time.time() - job.created)
            log(f"job {state}", job=job.id, error=job.error)

        self._spawn(announce())
        if job.id not in self._running:
            self._spawn(self._clear(live))

    def _release(self, live: Live) -> None:
        del self._running[live.job.id]
        live.bands = []
        if live.ending:
            self._spawn(self._clear(live))

    async def _clear(self, live: Live) -> None:
        await live.ended.wait()
        try:
            await asyncio.to_thread(self._keeper.tidy, live.job)
        finally:
            self._clearing.remove(live)
            live.stopped.set()
            self._dispatch()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
