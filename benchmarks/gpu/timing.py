"""Timing on a GPU. Calls are queued back to back, so Python counts where it is the limit."""

import math
import time
from collections.abc import Iterable, Mapping

import cupy
import torch
import triton

from benchmarks.harness import Work

SECONDS = 0.03
"""For one batch of calls."""


def describe() -> None:
    print(
        f"{torch.cuda.get_device_name()}; PyTorch {torch.__version__}, "
        f"cuDNN {torch.backends.cudnn.version()}, CuPy {cupy.__version__}, "
        f"Triton {triton.__version__}"
    )


def _batch(work: Work, count: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def best_times(works: Mapping[str, Work], turns: int = 3) -> dict[str, float]:
    """Seconds a call, in the best of several batches. Each is warmed up first."""
    best = {name: min(_batch(work, 1), _batch(work, 1)) for name, work in works.items()}
    counts = {name: math.ceil(SECONDS / seconds) for name, seconds in best.items()}
    times = [
        {name: _batch(work, counts[name]) for name, work in works.items()} for _ in range(turns)
    ]
    return {name: min(turn[name] for turn in times) for name in works}


def error(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    return float(torch.dist(ours.float(), theirs.float()) / theirs.float().norm())


def geometric_mean(ratios: Iterable[float]) -> float:
    logs = [math.log(ratio) for ratio in ratios]
    return math.exp(sum(logs) / len(logs))
