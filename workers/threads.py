"""The executor for this process: the calling thread, and helpers from a pool."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from haloband.planner.options import MAX_WORKERS
from haloband.planner.plan import Phase
from haloband.workers.band import Band
from haloband.workers.cores import usable_cores
from haloband.workers.cpu.engine import arena
from haloband.workers.executor import Ledger
from haloband.workers.formats.protocol import Source
from haloband.workers.leases import Leases

_pool: ThreadPoolExecutor


def _new_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(MAX_WORKERS, "haloband")


_new_pool()
os.register_at_fork(after_in_child=_new_pool)


class Threads:
    def capacity(self) -> int:
        return usable_cores()

    def execute(self, source: Source, ledger: Ledger) -> None:
        with closing(source.reader()) as reader, closing(ledger.target.writer()) as writer:
            band = Band(ledger.plan, reader, writer)
            for phase in ledger.plan.phases:
                _run_phase(band, phase, ledger)


def _run_phase(band: Band, phase: Phase, ledger: Ledger) -> None:
    leases, turn, failed = Leases(band.plan, phase), threading.Lock(), []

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
        except BaseException as error:
            failed.append(error)
        finally:
            arena.trim()

    helpers = [_pool.submit(work, worker) for worker in range(1, band.plan.workers)]
    work(0)
    for helper in helpers:
        try:
            helper.result()
        except KeyboardInterrupt as error:
            failed.append(error)
            helper.result()
    if failed:
        raise failed[0]
