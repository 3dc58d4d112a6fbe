"""The executor for this process: the calling thread, and helpers from a pool."""

import threading
from contextlib import closing, nullcontext
from functools import partial

from haloband.planner.devices import CPU, Device
from haloband.planner.plan import Phase
from haloband.workers import crew
from haloband.workers.band import Band
from haloband.workers.cores import usable_cores
from haloband.workers.cpu.engine import arena
from haloband.workers.devices import require_gpu
from haloband.workers.executor import Ledger
from haloband.workers.formats.protocol import Source


class Threads:
    address = None

    def capacity(self, device: Device = CPU) -> int:
        return usable_cores()

    def require(self, device: Device) -> None:
        if device.gpu:
            require_gpu()

    def execute(self, source: Source, ledger: Ledger) -> None:
        with closing(source.reader()) as reader, closing(ledger.target.writer()) as writer:
            band = Band(
                ledger.plan, reader, writer, counts=ledger.counts, statistics=ledger.statistics
            )
            watched = ledger.journal.recorder.watching(writer) if ledger.journal else nullcontext()
            with closing(band), watched:
                for phase in ledger.plan.phases:
                    _run_phase(band, phase, ledger)


def _run_phase(band: Band, phase: Phase, ledger: Ledger) -> None:
    leases, turn = ledger.leases(phase), threading.Lock()
    failed: list[BaseException] = []

    def work(worker: int) -> None:
        done = None
        try:
            while not failed:
                with turn:
                    if done:
                        ledger.accept(done)
                    strip = leases.take(worker)
                if strip is None:
                    return
                ledger.check()
                done = band.run(strip)
        finally:
            arena.trim()

    crew.together([partial(work, worker) for worker in range(band.plan.workers)], failed)
