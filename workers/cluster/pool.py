"""The actors of this process, kept warm between jobs and shared by those that run at once."""

import functools
import secrets
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import ray

from haloband.workers.cluster import deadlines
from haloband.workers.cluster.actor import CONCURRENCY, GROUPS, Worker
from haloband.workers.cluster.session import Session
from haloband.workers.cluster.work import Hello
from haloband.workers.cores import usable_cores
from haloband.workers.cpu.unit import host_unit

PREFIX = "haloband-"
EMBEDDED_ACTORS = 8
"""An embedded Ray runs up to this many actors, or two a core if that is more."""


@dataclass(eq=False)
class Actor:
    name: str
    """Neighbours find each other by name, so that handles need not be passed around."""
    handle: Any
    hello: Future[Hello]
    guest: bool
    """Runs beside the driver and asks for no CPU, for when the cluster has none free."""
    born: float = field(default_factory=time.monotonic)
    idle_since: float = field(default_factory=time.monotonic)
    jobs: int = 0


class Pool:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.kept = 0
        """This many actors are never given back."""
        self._class: Any = ray.remote(concurrency_groups=GROUPS)(Worker)
        self._lock = threading.RLock()
        self._actors: list[Actor] = []
        self._closed = threading.Event()
        session.cleanup.callback(self._close)
        if not session.embedded:
            threading.Thread(target=self._give_back, daemon=True).start()

    def capacity(self) -> int:
        return max(1, int(ray.cluster_resources().get("CPU", 0)))

    def actors(self) -> list[Actor]:
        with self._lock:
            return list(self._actors)

    def hire(self, count: int, held: set[Actor]) -> list[Actor]:
        """Up to `count` more actors for a job that has `held`: warm and idle ones first."""
        with self._lock:
            regular = [actor for actor in self._actors if not actor.guest]
            free = [actor for actor in regular if actor not in held]
            wanted = count - len(free)
            # Jobs that run at once spread over the cluster before they share actors.
            if (busy := count - sum(not actor.jobs for actor in free)) > max(wanted, 0):
                wanted = max(wanted, min(busy, self.capacity() - len(regular)))
            if self.session.embedded:
                wanted = min(wanted, max(EMBEDDED_ACTORS, 2 * usable_cores()) - len(regular))
            free += [self._start(guest=False) for _ in range(wanted)]
            hired = sorted(free, key=lambda actor: (not actor.hello.done(), actor.jobs))[:count]
            for actor in hired:
                actor.jobs += 1
            return hired

    def guest(self) -> Actor:
        with self._lock:
            actor = next((a for a in self._actors if a.guest), None) or self._start(guest=True)
            actor.jobs += 1
            return actor

    def release(self, actor: Actor) -> None:
        with self._lock:
            actor.jobs -= 1
            actor.idle_since = time.monotonic()

    def kill(self, actor: Actor) -> None:
        with self._lock:
            if actor in self._actors:
                self._actors.remove(actor)
                if self.session.alive():
                    ray.kill(actor.handle)

    def _start(self, *, guest: bool) -> Actor:
        name = PREFIX + secrets.token_hex(6)
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        handle = self._class.options(
            name=name,
            num_cpus=0 if guest or self.session.embedded else 1,
            max_concurrency=CONCURRENCY,
            label_selector=here if guest else None,
            # Otherwise a job inside a placement group would wait for that group's own CPUs.
            scheduling_strategy="DEFAULT",
            enable_task_events=False,
        ).remote(host_unit().name)
        self._actors.append(Actor(name, handle, handle.hello.remote().future(), guest))
        return self._actors[-1]

    def _give_back(self) -> None:
        while not self._closed.wait(1):
            with self._lock:
                kept = [actor for actor in self._actors if not actor.guest][: self.kept]
                for actor in set(self._actors) - set(kept):
                    if not actor.jobs and time.monotonic() - actor.idle_since > deadlines.IDLE:
                        self.kill(actor)

    def _close(self) -> None:
        self._closed.set()
        with self._lock:
            self._actors.clear()


_lock = threading.Lock()
_pool = functools.lru_cache(1)(Pool)


def pool_of(session: Session) -> Pool:
    with _lock:
        return _pool(session)
