"""The Ray actor: its computing threads, which the jobs that are open on it take in turns."""

import os
import pickle
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from typing import Any

import ray

from haloband.planner.errors import HalobandError, RefusedError
from haloband.planner.image import Box
from haloband.planner.phasing import ACTOR_THREADS
from haloband.workers.cluster.parcels import Parcel, pack
from haloband.workers.cluster.work import (
    Hello,
    Outcome,
    as_job_error,
    product_version,
    storage_settings,
)
from haloband.workers.cpu.engine import Processor, arena
from haloband.workers.cpu.unit import host_unit
from haloband.workers.devices import gpus
from haloband.workers.gauge import Gauge

GROUPS = {"halos": 2, "pulse": 1}
"""Threads apart from those of leases, so that a busy actor still answers."""
CONCURRENCY = 32


class Job:
    """One job on this actor."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.desk: Any = None
        self.edition = -1
        """Of the last briefing."""
        self.closing = False
        self.turn = threading.Lock()
        """Held by the lease that is being computed."""
        self.syncing = threading.Lock()
        """One sync may take over the parts of another, which must then wait for it."""
        self.changed = threading.Condition()
        self.users = 0
        self.gauge = Gauge()
        self.stack = ExitStack()
        self.since: dict[int, float] = {}
        """When each thread began the step that it is in."""

    def run(self, items: list[Any], computer: ThreadPoolExecutor, threads: int) -> Outcome:
        """One lease. While it is synced, the next is already being computed."""
        results: list[Any] = []
        running: deque[Future[Any]] = deque()
        seconds, failure = 0.0, None
        try:
            started = self.desk.start(items[0])
            with self.turn:
                began = time.monotonic()
                for index in range(1, len(items) + threads):
                    if index <= len(items) and not self.closing:
                        following = self.desk.start(items[index]) if index < len(items) else None
                        running.append(computer.submit(self.timed, self.desk.finish, started))
                        started = following
                    if running and index >= threads:
                        results.append(running.popleft().result())
                        seconds = time.monotonic() - began
        except Exception as error:
            wait(running)
            failure = as_job_error(error)
        try:
            with self.syncing:
                self.timed(self.desk.sync)
        except Exception as error:
            return Outcome([], 0.0, as_job_error(error))
        return Outcome(results, seconds, failure)

    def beat(self) -> None:
        self.since[threading.get_ident()] = time.monotonic()

    def timed(self, step: Any, *arguments: Any) -> Any:
        self.beat()
        try:
            return step(*arguments)
        finally:
            del self.since[threading.get_ident()]


_ENDED = Job("")
_ENDED.closing = True


class Worker:
    """Calls arrive in any order and on several threads."""

    def __init__(self, vector_unit: str, gpu: bool, card: str | None) -> None:
        """Every node runs the driver's leaves, so a mixed cluster still gives one set of bits."""
        os.environ["HALOBAND_VECTOR_UNIT"] = vector_unit
        host_unit.cache_clear()
        self._jobs: dict[str, Job] = {}
        if card is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = card
        self._gpu, self._threads = gpu, ACTOR_THREADS if gpu else 1
        self._computer = ThreadPoolExecutor(self._threads, "haloband")

    def hello(self) -> Hello:
        node = ray.get_runtime_context().get_node_id()
        try:
            fits = bool(host_unit())
        except RefusedError:
            fits = False
        card = next(iter(gpus()), None) if self._gpu else None
        return Hello(node, socket.gethostname(), os.getpid(), product_version(), fits, card)

    def open(self, name: str, work: bytes, storage: dict[str, str] | None) -> HalobandError | None:
        """`storage` replaces this process's own settings for buckets."""
        if storage is not None:
            for stale in storage_settings().keys() - storage.keys():
                os.environ.pop(stale, None)
            os.environ.update(storage)
        job = self._jobs[name] = Job(name)
        try:
            job.timed(Processor)
            job.desk = job.timed(lambda: pickle.loads(work).open(job))
            job.stack.callback(job.desk.close)
            # The code that the job has loaded is part of a worker's idle size.
            job.stack.enter_context(job.gauge)
        except Exception as error:
            job.stack.close()
            del self._jobs[name]
            return as_job_error(error)
        return None

    def run(self, name: str, items: list[Any], edition: int, news: bytes | None) -> Outcome:
        with self._using(name) as job:
            if job is None:
                return Outcome([], 0.0, None)
            with job.changed:
                if news is not None and edition > job.edition:
                    job.desk.brief(pickle.loads(news))
                    job.edition = edition
            return job.run(items, self._computer, self._threads)

    @ray.method(concurrency_group="halos")
    def rows(self, name: str, stage: int, box: Box, parts: int) -> Parcel:
        """Pixels for a neighbour. Any error here makes the neighbour rebuild them."""
        with self._using(name) as job:
            if job is None:
                raise LookupError("the job has ended")
            return pack(job.desk.rows(stage, box), parts)

    @ray.method(concurrency_group="pulse")
    def pulse(self, name: str) -> float:
        """Seconds that the job's oldest unfinished step has taken so far."""
        now, job = time.monotonic(), self._jobs.get(name)
        return now - min(job.since.copy().values(), default=now) if job else 0.0

    def close(self, name: str) -> HalobandError | int:
        """Once nothing of the job is running, returns the most memory that it took."""
        job = self._jobs[name]
        with job.changed:
            job.closing = True
            job.changed.wait_for(lambda: not job.users)
        try:
            job.timed(job.stack.close)
        except Exception as error:
            return as_job_error(error)
        finally:
            del self._jobs[name]
            self._computer.submit(lambda: arena.trim())
        return job.gauge.rise

    @contextmanager
    def _using(self, name: str) -> Iterator[Job | None]:
        """Holds the job open. A call may arrive after the one that closed it."""
        job = self._jobs.get(name) or _ENDED
        with job.changed:
            ended = job.closing
            job.users += 1
        try:
            yield None if ended else job
        finally:
            with job.changed:
                job.users -= 1
                job.changed.notify_all()
