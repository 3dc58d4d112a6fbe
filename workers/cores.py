"""How many cores this process may use."""

import functools
import math
import os
from pathlib import Path


@functools.cache
def usable_cores() -> int:
    """Those it may be scheduled on, up to its container's quota."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):
        return cores
    return min(cores, math.ceil(quota / period))
