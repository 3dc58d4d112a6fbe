"""The actors of one job: hiring them, hearing from them, and replacing those that fail."""

import itertools
import logging
import queue
import secrets
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ray
from ray import cloudpickle

from haloband.planner.errors import ClusterError, HalobandError, RefusedError
from haloband.workers.cluster import deadlines
from haloband.workers.cluster.pool import Actor, Pool
from haloband.workers.cluster.work import (
    INLINE_BYTES,
    Hello,
    Work,
    product_version,
    storage_settings,
)
from haloband.workers.cpu.unit import host_unit

TICK = 0.1
"""Seconds between looks at deadlines and for cancellation."""
REVIEW = 1.0
"""Seconds between looks at the cluster itself."""
OPEN_ATTEMPTS = 3
FAILED_STARTS = 4
"""For each actor wanted, how many may be lost in a row before any has opened the job."""


@dataclass(eq=False)
class Member:
    actor: Actor
    hello: Hello | None = None
    ready: bool = False
    """The job is open on it."""
    leaving: bool = False
    seat: int | None = None
    """The planned worker whose bands it owns. Seats past the plan's own no band."""
    leases: list[list[Any]] = field(default_factory=list)
    pace: float = 0.0
    """Seconds an item; 0 until it has finished one."""
    edition: int = -1
    """The last briefing that it is known to have."""
    silent: float = 0.0
    pulsing: bool = False
    opens: int = 0


def shared(value: Any) -> Any:
    """`value` as an argument for many calls: its pickle, stored once if that is large."""
    data = cloudpickle.dumps(value)
    return data if len(data) <= INLINE_BYTES else ray.put(data)


class Crew:
    """Everything happens on the job's own thread, in `turn`."""

    def __init__(self, pool: Pool, work: Work, size: int) -> None:
        self.name = secrets.token_hex(8)
        self.members: list[Member] = []
        self.usual = 0.0
        """The most seconds that an item is expected to take."""
        self.changes = 0
        """Counts changes of seats."""
        self.largest = 0
        """The most members that had seats at once."""
        self.most = size
        """As the cluster grows, so does the crew, up to this many members."""
        self.peak_memory = 0
        self.on_loss: Callable[[Member, str], None] = lambda member, cause: None
        self.silence = deadlines.silence()
        self._pool, self._work, self._size = pool, shared(work), size
        self._replies: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._unfit: set[Actor] = set()
        """Held to the end, so that their replacements start on other nodes."""
        self._looked = self._reviewed = self._began = time.monotonic()
        self._failed_starts, self._patience = 0, 1
        self._closing = self._mustered = False

    def call(self, member: Member, then: Callable[[Any], None], method: str, *given: Any) -> None:
        """Calls the actor, and `then` with its answer. A member that fails to answer is lost."""
        answer = getattr(member.actor.handle, method).remote(self.name, *given)
        self._expect(member, answer.future(), then)

    def seated(self) -> list[Member]:
        return [member for member in self.members if member.seat is not None]

    def turn(self) -> None:
        """Waits a moment for answers, and acts on them and on deadlines."""
        if not self._closing and not self.members:
            self._hire()
        with suppress(queue.Empty):
            self._replies.get(timeout=TICK)()
            for _ in range(self._replies.qsize()):
                self._replies.get()()
        now = time.monotonic()
        if now - self._looked >= TICK:
            # Time in which this process was itself stopped is not the actors' silence.
            self._watch(min(now - self._looked, 5 * TICK))
            self._looked = now
        if now - self._reviewed >= REVIEW:
            self._review()
            self._reviewed = time.monotonic()
        if not self._closing:
            self._seat()

    @contextmanager
    def working(self) -> Iterator[None]:
        """When this ends, no member is running the job."""
        try:
            yield
        except BaseException:
            self._close(early=True)
            raise
        self._close(early=False)

    def _close(self, *, early: bool) -> None:
        self._closing = True
        limit = time.monotonic() + deadlines.STOP
        try:
            while self.members and self._pool.session.alive():
                for member in list(self.members):
                    self._dismiss(member)
                    if early and time.monotonic() > limit and member.actor.jobs == 1:
                        self._pool.kill(member.actor)
                if self.members:
                    with suppress(*[HalobandError] * early):
                        self.turn()
        finally:
            for member in list(self.members):
                self._pool.kill(member.actor)
                self._remove(member)
            for actor in self._unfit:
                self._pool.release(actor)

    def _expect(self, member: Member, answer: Future[Any], then: Callable[[Any], None]) -> None:
        def hear() -> None:
            if member not in self.members:
                return
            if error := answer.exception():
                self._lose(member, _cause(error))
            else:
                member.silent = 0.0
                then(answer.result())

        answer.add_done_callback(lambda _: self._replies.put(hear))

    def _hire(self) -> None:
        held = {member.actor for member in self.members if not member.actor.guest}
        if len(held) < self._size:
            for actor in self._pool.hire(self._size - len(held), held | self._unfit):
                self._add(actor)

    def _add(self, actor: Actor) -> None:
        member = Member(actor)
        self.members.append(member)
        self._expect(member, actor.hello, partial(self._greet, member))

    def _greet(self, member: Member, hello: Hello) -> None:
        member.hello = hello
        if hello.version != product_version():
            self._reject(
                member,
                f"node {hello.host} has haloband {hello.version} and the driver has "
                f"{product_version()}: install one version everywhere",
            )
        elif self._pool.gpu and not hello.card:
            self._reject(
                member,
                f"node {hello.host} cannot use its GPU: check its driver, and install "
                "haloband[gpu] there",
            )
        elif others := {m.hello.card for m in self.members if m.hello} - {hello.card}:
            self._reject(
                member,
                f"node {hello.host} has a {hello.card} and another a {others.pop()}, whose bits "
                "may differ: give the cluster one kind of GPU",
            )
        elif not hello.fits and not self._pool.gpu:
            self._reject(
                member,
                f"node {hello.host} cannot run the driver's {host_unit().name} leaves: "
                "set HALOBAND_VECTOR_UNIT on the driver to a unit that every node has",
            )
        else:
            self._open(member)

    def _open(self, member: Member) -> None:
        # Credentials are never sent over a network: a cluster's nodes have their own.
        storage = storage_settings() if self._pool.session.embedded else None
        self.call(member, partial(self._opened, member), "open", self._work, storage)

    def _opened(self, member: Member, error: HalobandError | None) -> None:
        member.opens += 1
        if error is None:
            member.ready, self._failed_starts = True, 0
        elif isinstance(error, RefusedError):
            self._reject(member, str(error))
        elif member.opens < OPEN_ATTEMPTS and not self._closing:
            self._open(member)
        else:
            self._remove(member)
            raise error

    def _reject(self, member: Member, cause: str) -> None:
        """A node that cannot take part refuses a job at its start, and is passed over later."""
        self.members.remove(member)
        self._unfit.add(member.actor)
        if not self._mustered or member.actor.guest:
            raise RefusedError(cause)
        logging.getLogger("haloband").warning("%s", cause)

    def _seat(self) -> None:
        """Members on one node sit side by side, so that few halos cross the network."""
        waiting = [m for m in self.members if m.ready and m.seat is None and not m.leaving]
        if not waiting or not (self._mustered or self._all_here()):
            return
        self._mustered = True
        taken = {member.seat for member in self.members}
        vacant = (seat for seat in itertools.count() if seat not in taken)
        for member in sorted(waiting, key=lambda m: m.hello.node if m.hello else ""):
            member.seat = next(vacant)
        self.changes += 1
        self.largest = max(self.largest, len(self.seated()))

    def _all_here(self) -> bool:
        """A first strip waits for its neighbours, but not for those that may never come."""
        now = time.monotonic()
        late = self.silence if self._pool.session.embedded else deadlines.LATE_START
        return all(
            member.ready or now - (self._began if member.hello else member.actor.born) > late
            for member in self.members
        )

    def _watch(self, elapsed: float) -> None:
        now = time.monotonic()
        for member in list(self.members):
            if not member.hello:
                needs_no_cpu = member.actor.guest or self._pool.session.embedded
                if needs_no_cpu and now - member.actor.born > deadlines.START:
                    self._lose(member, f"it did not start within {deadlines.START:g} s")
                continue
            member.silent += elapsed
            if member.silent > self.silence:
                self._lose(member, f"it did not answer for {self.silence:g} s")
            elif member.silent > self.silence / 4 and not member.pulsing:
                member.pulsing = True
                self.call(member, partial(self._pulsed, member), "pulse")
        if self._closing:
            return
        self._hire()
        guest = next((member for member in self.members if member.actor.guest), None)
        regular = [member for member in self.members if member is not guest]
        if guest and any(member.seat is not None for member in regular):
            self._dismiss(guest)
        elif not guest and not self._pool.session.embedded:
            waited = min((now - member.actor.born for member in regular), default=0)
            if any(member.hello for member in regular):
                return
            if self._pool.gpu and waited > deadlines.GPU_START:
                raise ClusterError(f"no GPU of the cluster came free within {waited:.0f} s")
            if not self._pool.gpu and waited > deadlines.LATE_START:
                self._add(self._pool.guest())

    def _pulsed(self, member: Member, running: float) -> None:
        member.pulsing = False
        usual = max(deadlines.STEP_TIMEOUTS * self.silence, deadlines.STEP_PACES * self.usual)
        if running > usual * self._patience:
            self._patience *= 2
            self._lose(member, f"it was stuck in one step for {running:.0f} s")

    def _review(self) -> None:
        if not self._pool.session.alive():
            raise ClusterError("the Ray cluster has gone")
        if self.most > self._size and not self._closing:
            self._size = max(self._size, min(self._pool.capacity(), self.most))

    def _dismiss(self, member: Member) -> None:
        """A member that is opening the job, or has leases to return, is left for a later call."""
        member.leaving = True
        if not member.hello:
            self._remove(member)
        elif member.ready and (self._closing or not member.leases):
            member.ready, member.seat = False, None
            self.changes += 1
            self.call(member, partial(self._closed, member), "close")

    def _closed(self, member: Member, answer: HalobandError | int) -> None:
        self._remove(member)
        if isinstance(answer, HalobandError):
            raise answer
        self.peak_memory = max(self.peak_memory, answer)

    def _remove(self, member: Member) -> None:
        self.members.remove(member)
        self._pool.release(member.actor)
        self.changes += 1

    def _lose(self, member: Member, cause: str) -> None:
        self._pool.kill(member.actor)
        self._remove(member)
        if self._closing:
            return
        self._failed_starts += not member.ready
        if self._failed_starts > FAILED_STARTS * self._size:
            raise ClusterError(f"actors keep failing as they start: {cause}")
        self.on_loss(member, cause)
        self._hire()


def _cause(error: BaseException) -> str:
    """Ray's messages are pages long, with the reason last."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[-1][:400] if lines else type(error).__name__
