"""The executor for Ray."""

from concurrent import futures
from dataclasses import dataclass
from typing import TYPE_CHECKING

from haloband.planner.devices import CPU, Device
from haloband.planner.errors import RefusedError
from haloband.workers.cluster import deadlines, session
from haloband.workers.cores import usable_cores
from haloband.workers.devices import gpus, require_gpu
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

    def pool(self, device: Device = CPU) -> "Pool":
        connected = session.connect(self.address)
        from haloband.workers.cluster.pool import pool_of

        return pool_of(connected, gpu=device.gpu)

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

    def capacity(self, device: Device = CPU) -> int:
        if self._will_embed():
            return max(1, len(gpus())) if device.gpu else usable_cores()
        return max(1, self.pool(device).capacity())

    def require(self, device: Device) -> None:
        if not device.gpu:
            return
        if self._will_embed() or self.pool(device).session.embedded:
            require_gpu()
        elif not self.pool(device).capacity():
            raise RefusedError(
                "device cuda finds no GPU among the Ray cluster's resources: "
                "add a node that has one, or set device to cpu"
            )

    def _will_embed(self) -> bool:
        return self.address == "local" and not session.running()

    def execute(self, source: Source, ledger: Ledger) -> None:
        self.require(ledger.plan.recipe.device)
        pool = self.pool(ledger.plan.recipe.device)
        from haloband.workers.cluster.bands import run_bands

        run_bands(pool, source, ledger)
