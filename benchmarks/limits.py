"""What this machine can do at most: multiply-adds, and copying memory."""

from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

from benchmarks.harness import best_times
from haloband.workers.cores import usable_cores
from haloband.workers.cpu.leaves.emitter import Emitter, Variable, tile
from haloband.workers.cpu.leaves.vector import Scalar
from haloband.workers.cpu.unit import host_unit

CORES = usable_cores()
POOL = ThreadPoolExecutor(CORES)
CHAINS, ROUNDS = 12, 4_000_000


def _multiply_adds(emit: Emitter, at: Scalar) -> None:
    factor = emit.load(at)
    sums = [Variable(emit.constant(chain)) for chain in range(CHAINS)]
    with emit.loop(0, ROUNDS):
        for total in sums:
            total.value = factor.fma(factor, total.value)
    for total in sums:
        emit.store(at, emit.load(at) + total.value)


def peak_flops() -> float:
    """Float32 operations a second on every core, with nothing but multiply-adds to do."""
    burn = tile(host_unit(), "<f4", _multiply_adds)
    run = numba.njit(nogil=True)(lambda at: burn(at))
    buffers = [np.zeros(64, np.float32) for _ in range(CORES)]
    run(buffers[0].ctypes.data)
    seconds = best_times({"": lambda: list(POOL.map(run, [b.ctypes.data for b in buffers]))}, 1)
    return 2 * CORES * CHAINS * ROUNDS * host_unit().lanes("f4") / seconds[""]


def copy(source: np.ndarray, target: np.ndarray) -> None:
    """Each core copies its share."""
    list(POOL.map(np.copyto, np.array_split(target, CORES), np.array_split(source, CORES)))


def copy_rate() -> float:
    """Bytes a second, read plus written."""
    source, target = np.ones((2, 8192, 8192), np.float32)
    return 2 * source.nbytes / best_times({"": lambda: copy(source, target)}, 0.5)[""]


def describe() -> tuple[float, float]:
    flops, rate = peak_flops(), copy_rate()
    print(
        f"{CORES} cores, {host_unit().name}: {flops / 1e9:.0f} GFLOP/s, copy {rate / 1e9:.1f} GB/s"
    )
    return flops, rate
