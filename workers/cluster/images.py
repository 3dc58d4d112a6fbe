"""Whole images on actors, many to a lease: the actor's side of a batch, and the driver's."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from haloband.planner.errors import ClusterError, HalobandError
from haloband.workers.batch import Entry, Packed, Result, Treatment
from haloband.workers.cluster.crew import Crew, Member
from haloband.workers.cluster.dealer import Dealer
from haloband.workers.cluster.pool import Pool
from haloband.workers.cluster.sight import Sights, require_seen, shared_with_all
from haloband.workers.cluster.work import Host
from haloband.workers.formats.places import LocalPlace, locate
from haloband.workers.leases import Shares


@dataclass(frozen=True)
class ImageWork:
    packed: Packed
    sights: Sights
    """Checked again by each actor, since its node may have joined late."""

    def open(self, host: Host) -> "ImageDesk":
        require_seen(self.sights)
        return ImageDesk(self.packed, host)


@dataclass(frozen=True)
class ImageDesk:
    packed: Packed
    host: Host

    def start(self, item: Entry) -> Entry:
        return item

    def finish(self, started: Entry) -> Result:
        return self.packed.run(started, self._check)

    def _check(self) -> None:
        if self.host.closing:
            raise ClusterError("the batch was stopped")
        self.host.beat()

    def brief(self, news: Any) -> None: ...

    def sync(self) -> None:
        """A published result is already synced."""

    def close(self) -> None: ...


class ImageDealer(Dealer[Entry]):
    def __init__(self, crew: Crew, tell: Callable[[Result], None], *, grows: bool) -> None:
        super().__init__(crew, lambda: None, grows=grows)
        self._tell = tell

    def accept(self, member: Member, result: Result) -> None:
        self._tell(result)

    def give_up(self, item: Entry, error: HalobandError) -> None:
        """A file that crashes its decoder, say, fails alone."""
        self._tell(Result(item.number, "failed", error=str(error)))


def run_images(
    pool: Pool,
    packed: Packed,
    entries: Sequence[Entry],
    workers: int,
    tell: Callable[[Result], None],
    *,
    grows: bool,
) -> None:
    with ExitStack() as stack:
        sights: Sights = {}
        if not pool.session.embedded:
            sights = stack.enter_context(shared_with_all(*_paths(entries, packed.treatments)))
        crew = Crew(pool, ImageWork(packed, sights), workers)
        with crew.working():
            ImageDealer(crew, tell, grows=grows).deal(Shares([entries], 1))


def _paths(
    entries: Sequence[Entry], treatments: Sequence[Treatment]
) -> tuple[set[Path], set[Path]]:
    """The sources that workers read, and the folders that they write in."""

    def local(names: set[str]) -> set[Path]:
        return {place.path for place in map(locate, names) if isinstance(place, LocalPlace)}

    folders = {path.parent for path in local({entry.target for entry in entries})}
    scratch = local({each.options.scratch for each in treatments if each.options.scratch})
    return local({entry.source for entry in entries}), folders | scratch
