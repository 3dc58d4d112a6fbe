"""Leasing a job's items to its crew, and leasing again those that were lost or failed."""

from collections import Counter, deque
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Generic, TypeVar

from haloband.planner.errors import ClusterError, HalobandError
from haloband.planner.scaling import lease_seconds
from haloband.workers.cluster.crew import Crew, Member, shared
from haloband.workers.cluster.work import Outcome
from haloband.workers.leases import Shares

T = TypeVar("T", bound=Hashable)

ERRORS = 3
"""An item that raises this many times has failed."""
LOSSES = 6
"""So has one that this many actors were lost with."""


class Dealer(Generic[T]):
    """Subclasses say what the actors are told, and what becomes of results."""

    longest = 4096
    """The most items in a lease."""

    def __init__(self, crew: Crew, check: Callable[[], None], *, grows: bool) -> None:
        """With `grows`, nodes that join are used."""
        self.crew, self._check, self._grows = crew, check, grows
        self.retries = 0
        self._again: deque[T] = deque()
        self._errors: Counter[T] = Counter()
        self._losses: Counter[T] = Counter()
        self._edition, self._changes, self._news = 0, -1, None
        crew.on_loss = self._lost

    def news(self) -> Any:
        """What every actor must know. Asked for again when seats change, and for each round."""

    def accept(self, member: Member, result: Any) -> None:
        raise NotImplementedError

    def give_up(self, item: T, error: HalobandError) -> None:
        raise error

    def deal(self, shares: Shares[T]) -> None:
        """One round: returns when every item is accepted or given up."""
        self._changes = -1
        for member in self.crew.members:
            member.pace = 0.0
        while True:
            self._check()
            self._lease(shares)
            if not (shares.left or self._again or any(m.leases for m in self.crew.members)):
                return
            self.crew.turn()

    def _lease(self, shares: Shares[T]) -> None:
        """A member holds up to two leases, so that it never waits for the driver or a sync."""
        members = [member for member in self.crew.seated() if not member.leaving]
        paces = [member.pace for member in members if member.pace]
        rate = sum(1 / pace for pace in paces) * len(members) / max(len(paces), 1)
        seconds = lease_seconds(len(members))
        if self._grows:
            self.crew.most = len(members) + shares.left // 2
        fastest = min(paces, default=0)
        holding = sum(len(items) for member in members for items in member.leases)
        # A slow member would still be in its item when the others had finished all the rest.
        members = [
            member
            for member in members
            if member.pace <= 2 * fastest
            or member.pace * (rate - 1 / member.pace) <= shares.left + holding
        ]
        for held in (0, 1):
            # Owners go first, so that no member loses its share before it has had a turn.
            for member in sorted(members, key=lambda m: not shares.owned(m.seat or 0)):
                if len(member.leases) == held:
                    count = self._count(member, shares.left, rate, seconds)
                    if items := self._take(shares, member, count):
                        self._send(member, items)

    def _count(self, member: Member, left: int, rate: float, seconds: float) -> int:
        """Leases shrink towards the end, so that fast and slow members finish together."""
        if not member.pace:
            return 0 if member.leases else 1
        fair = left / rate / member.pace - sum(map(len, member.leases))
        count = min(int(fair / 2), max(int(seconds / member.pace), 1), self.longest)
        return max(count, 0 if member.leases else 1)

    def _take(self, shares: Shares[T], member: Member, count: int) -> list[T]:
        if self._again:
            # Alone, an item that kills its actor takes no other with it.
            return [] if member.leases else [self._again.popleft()]
        assert member.seat is not None
        taken = (shares.take(member.seat) for _ in range(count))
        return [item for item in taken if item is not None]

    def _send(self, member: Member, items: list[T]) -> None:
        if self._changes != self.crew.changes:
            self._changes, self._news = self.crew.changes, shared(self.news())
            self._edition += 1
        # Leases may overtake each other, so each carries the news until one has come back.
        news = self._news if member.edition < self._edition else None
        member.leases.append(items)
        then = partial(self._returned, member, items, self._edition)
        self.crew.call(member, then, "run", items, self._edition, news)

    def _returned(self, member: Member, items: list[T], edition: int, outcome: Outcome) -> None:
        member.leases.remove(items)
        member.edition = max(member.edition, edition)
        if outcome.results:
            pace = max(outcome.seconds / len(outcome.results), 1e-6)
            # The first strip may have waited for a compile, so a faster pace is believed at once.
            member.pace = min(pace, (pace + member.pace) / 2) if member.pace else pace
            self.crew.usual = max(self.crew.usual, pace / 4)
        for result in outcome.results:
            self.accept(member, result)
        if outcome.error:
            failed, *unstarted = items[len(outcome.results) :]
            self._again.extend(unstarted)
            self._retry(failed, self._errors, ERRORS, outcome.error)

    def _lost(self, member: Member, cause: str) -> None:
        error = ClusterError(
            f"{LOSSES} actors were lost on the same work, the last because {cause}"
        )
        for items in member.leases:
            for item in items:
                self._retry(item, self._losses, LOSSES, error)

    def _retry(self, item: T, counts: Counter[T], limit: int, error: HalobandError) -> None:
        counts[item] += 1
        if counts[item] >= limit:
            self.give_up(item, error)
        else:
            self.retries += 1
            self._again.appendleft(item)
