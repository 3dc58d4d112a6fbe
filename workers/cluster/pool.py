"""The actors of this process, kept warm between jobs and shared by those that run at once."""

import functools
import os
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
from haloband.workers.devices import gpus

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
    card: str | None = None
    """The GPU that it was given, on an embedded Ray."""


class Pool:
    """Its actors each take a core or, with `gpu`, a GPU."""

    def __init__(self, session: Session, gpu: bool) -> None:
        self.session, self.gpu = session, gpu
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
        if not self.gpu:
            return max(1, int(ray.cluster_resources().get("CPU", 0)))
        return len(gpus()) if self.session.embedded else int(ray.cluster_resources().get("GPU", 0))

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
        asks, card = not (guest or self.session.embedded), self._freest_card()
        handle = self._class.options(
            name=name,
            # CPU actors may hold every core of a GPU's node, and must not keep the GPU idle.
            num_cpus=int(asks and not self.gpu),
            num_gpus=int(asks and self.gpu),
            max_concurrency=CONCURRENCY,
            label_selector=here if guest else None,
            # Otherwise a job inside a placement group would wait for that group's own CPUs.
            scheduling_strategy="DEFAULT",
            enable_task_events=False,
        ).remote(host_unit().name, self.gpu, card)
        self._actors.append(Actor(name, handle, handle.hello.remote().future(), guest, card=card))
        return self._actors[-1]

    def _freest_card(self) -> str | None:
        """An embedded Ray counts no GPUs, so its actors are dealt this process's."""
        if not (self.gpu and self.session.embedded):
            return None
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        cards = visible.split(",")[: len(gpus())] if visible else map(str, range(len(gpus())))
        return min(cards, key=[actor.card for actor in self._actors].count)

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
_pool = functools.lru_cache(2)(Pool)


def pool_of(session: Session, *, gpu: bool = False) -> Pool:
    with _lock:
        return _pool(session, gpu)
