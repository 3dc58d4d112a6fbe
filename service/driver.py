"""The process that holds Ray and runs the jobs that the service hands it.

It only ever stops as if it had crashed: unfinished jobs keep their records, and the next driver
takes them up. So a restart, a lost cluster and `kill -9` all follow one path.
"""

import contextlib
import json
import os
import re
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from filelock import FileLock

from haloband.planner.devices import Device
from haloband.planner.errors import CancelledError, HalobandError, JobError, RefusedError
from haloband.planner.options import Options
from haloband.service import publishing, results
from haloband.service.admission import admit
from haloband.service.progress import Tracker
from haloband.service.references import References
from haloband.service.requests import parse_request
from haloband.service.settings import Settings
from haloband.service.state import StateFolder
from haloband.service.store import Store
from haloband.workers import runner
from haloband.workers.cluster import session
from haloband.workers.cluster.executor import Cluster
from haloband.workers.cores import usable_cores
from haloband.workers.executor import Executor
from haloband.workers.formats.faults import explained
from haloband.workers.formats.places import sync
from haloband.workers.report import Report
from haloband.workers.threads import Threads

HEARTBEAT_SECONDS = 0.5
CENSUS_SECONDS = 5.0
"""Between counts of the cluster's cores and GPUs, which ask its head about every node."""
TINY_WORK = 0.05
"""Core-seconds up to which handing a job to actors would cost more than it saves."""
SHORT_WORK = 10.0
"""Core-seconds up to which a job does not wait for actors that have a long one."""
LONG_SECONDS = 1.0
"""A job that is predicted to take longer than this may hold an actor for a noticeable time."""
RESUME_HINT = re.compile(r" \(the same job will resume from .held/.*")
"""Untrue of a stored result, whose folder is the job's own."""


@dataclass
class Orders:
    """What the service has said about a running job."""

    cancel: threading.Event = field(default_factory=threading.Event)
    answered: threading.Event = field(default_factory=threading.Event)
    """Set by `publish` and by `cancel`."""
    seconds: float = 0.0
    """Predicted, if it runs on the actors."""

    def check(self) -> None:
        if self.cancel.is_set():
            raise CancelledError("the job was cancelled")


class Driver:
    def __init__(self, link: socket.socket) -> None:
        self._link, self._lines, self._sending = link, link.makefile("rb"), threading.Lock()
        self._settings = Settings.model_validate_json(self._lines.readline())
        self._state = StateFolder(self._settings.state_dir)
        self._store = Store(self._state.database)
        self._cluster = Cluster(self._settings.cluster)
        self._session: session.Session | None = None
        self._orders: dict[str, Orders] = {}
        self._dismissed = threading.Event()

    def serve(self) -> None:
        """Returns when the service or the cluster has gone."""
        threading.Thread(target=self._obey, daemon=True).start()
        # The driver of a killed service may need a moment to notice.
        with FileLock(self._state.lock("driver")):
            self._cluster.start(min(self._cluster.capacity(), usable_cores()))
            self._session = session.current()
            census, due = {}, 0.0
            while self._cluster_stands():
                if time.monotonic() >= due:
                    census, due = self._census(), time.monotonic() + CENSUS_SECONDS
                self._say("alive", **census, pid=os.getpid())
                if self._dismissed.wait(HEARTBEAT_SECONDS):
                    self._cluster.stop()
                    break
            halt()

    def _census(self) -> dict[str, int | None]:
        """Counting this machine's own GPUs would load PyTorch, which most services never need."""
        embedded = self._session and self._session.embedded
        gpus = None if embedded else self._cluster.pool(Device(gpu=True)).capacity()
        return {"capacity": self._cluster.capacity(), "gpus": gpus}

    def _cluster_stands(self) -> bool:
        return session.current() is self._session and self._cluster.alive()

    def _say(self, event: str, **fields: Any) -> None:
        with self._sending, contextlib.suppress(ConnectionError):
            self._link.sendall(json.dumps({"event": event, **fields}).encode() + b"\n")

    def _obey(self) -> None:
        with contextlib.suppress(ConnectionError):
            for line in self._lines:
                message = json.loads(line)
                if message["action"] == "run":
                    orders = self._orders[message["job"]] = Orders()
                    threading.Thread(target=self._attempt, args=[message["job"], orders]).start()
                elif known := self._orders.get(message["job"]):
                    if message["action"] == "cancel":
                        known.cancel.set()
                    known.answered.set()
        if self._orders or not self._session:
            halt()
        self._dismissed.set()

    def _attempt(self, job_id: str, orders: Orders) -> None:
        def say(event: str, **fields: Any) -> None:
            self._say(event, job=job_id, **fields)

        try:
            outcome = {"report": self._run(job_id, orders, say).model_dump_json()}
        except BaseException as error:
            if not self._cluster_stands():
                halt()
            outcome = {"error": RESUME_HINT.sub("", str(error))}
            if not isinstance(error, HalobandError):
                cause = f"unexpected {type(error).__name__}: the service's log has the details"
                outcome = {"error": cause, "traceback": traceback.format_exc()}
        del self._orders[job_id]
        say("ended", **outcome)

    def _run(self, job_id: str, orders: Orders, say: Callable[..., None]) -> Report:
        record, body = self._store.job(job_id), self._store.request(job_id)
        if record is None or body is None:
            raise CancelledError("the job was deleted")
        request = parse_request(json.loads(body), self._settings.limits)
        references, folder = References(self._settings, self._store), self._state.folder(job_id)
        with references.in_callers_terms():
            if request.target and record.receipt:
                target = references.target(request.target)
                if report := publishing.finish(record.receipt, target, request.options.overwrite):
                    return report
            with explained(JobError, "store", "result"):
                folder.mkdir(exist_ok=True)
            job = self._placed(
                # Each plan counts the request's files anew.
                lambda executor: admit(request, replace(references), executor, folder),
                request.options,
                record.seconds,
                orders,
            )
            staging = job.passes[0].target.staging
            if request.target:
                say("staging", folder=str(staging.folder))

            def ask(report: Report) -> None:
                say("publishing", receipt=publishing.receipt(staging, report))
                orders.answered.wait()
                orders.check()

            tracker = Tracker(job.plan, say)
            report = job.run(tracker.on_strip, orders.cancel, ask if request.target else None)
            if not request.target:
                with explained(JobError, "store", "result"):
                    self._keep(job_id, request.suffix, orders)
            return report

    def _placed(
        self,
        plan_on: Callable[[Executor], runner.Job],
        options: Options,
        seconds: float,
        orders: Orders,
    ) -> runner.Job:
        """A tiny job runs here, and so does a short one if the actors have a long one.

        `seconds` is what it was predicted to take on the actors.
        """
        if options.device != "cpu":
            # It has actors of its own, and this node may have no GPU.
            return plan_on(self._cluster)
        longest = max(each.seconds for each in self._orders.copy().values())
        may_be_tiny = seconds <= LONG_SECONDS and not (options.workers or options.bands)
        would_wait = seconds <= SHORT_WORK and longest > max(LONG_SECONDS, seconds)
        if may_be_tiny or would_wait:
            # A refusal that holds for the actors too comes again below.
            with contextlib.suppress(RefusedError):
                job = plan_on(Threads())
                if job.plan.seconds * job.plan.workers <= (SHORT_WORK if would_wait else TINY_WORK):
                    return job
        orders.seconds = seconds
        return plan_on(self._cluster)

    def _keep(self, job_id: str, suffix: str, orders: Orders) -> None:
        """Leaves a stored result as one file that would survive a power cut."""
        result = self._state.result(job_id)
        results.settle(result.with_suffix(suffix), result, orders.check)
        sync([result, result.parent, self._state.held])


def halt() -> NoReturn:
    """Ends this process and its Ray at one stroke, so that no job sees a failure and cleans up."""
    os.killpg(os.getpid(), signal.SIGKILL)
    while True:
        time.sleep(1)


def main() -> None:
    link = socket.socket(fileno=int(sys.argv[1]))
    link.set_inheritable(False)
    try:
        Driver(link).serve()
    except HalobandError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
