"""The executor for Ray."""

from concurrent import futures
from dataclasses import dataclass
from typing import TYPE_CHECKING

from haloband.workers.cluster import deadlines, session
from haloband.workers.cores import usable_cores
from haloband.workers.executor import Ledger
from haloband.workers.formats.protocol import Source

if TYPE_CHECKING:
    from haloband.workers.cluster.pool import Pool


@dataclass(frozen=True)
class Cluster:
    """Any number of threads may run jobs at once. They share the process's actors, strip by strip.

    Ray is started or joined when first needed, and again if it has gone.
    """

    address: str
    """`local`, `auto`, or a head's host and port."""

    def pool(self) -> "Pool":
        connected = session.connect(self.address)
        from haloband.workers.cluster.pool import pool_of

        return pool_of(connected)

    def start(self, workers: int | None = None) -> None:
        """Connects now, and keeps `workers` actors warm even when they are idle."""
        pool = self.pool()
        pool.kept = workers or pool.capacity()
        actors = pool.hire(pool.kept, set())
        seconds = deadlines.START if pool.session.embedded else deadlines.LATE_START
        futures.wait([actor.hello for actor in actors], seconds)
        for actor in actors:
            pool.release(actor)

    def alive(self) -> bool:
        """Whether Ray is connected and can run jobs. Starts nothing."""
        connected = session.current()
        return connected is not None and connected.alive()

    def stop(self) -> None:
        """Ends the actors, and Ray if it is embedded. No job may be running."""
        session.disconnect()

    def capacity(self) -> int:
        if self.address == "local" and not session.running():
            return usable_cores()
        return self.pool().capacity()

    def execute(self, source: Source, ledger: Ledger) -> None:
        pool = self.pool()
        from haloband.workers.cluster.bands import run_bands

        run_bands(pool, source, ledger)
