"""How long anything on a cluster is waited for, in seconds."""

import math
import os

from haloband.planner.errors import RefusedError

LATE_START = 5.0
"""An actor that has not started by now may be waiting for a CPU, so jobs go on without it."""
START = 120.0
"""An actor that needs no CPU and has not started by now is stuck."""
GPU_START = 600.0
"""A job waits this long for its first GPU. No actor can stand in for one."""
IDLE = 10.0
"""On a shared cluster, an actor with no job gives its CPU back after this."""
STOP = 1.0
"""When a job stops early, an actor that is still in a strip after this is killed."""
STEP_TIMEOUTS = 8
"""A strip may take this many times `silence`, which covers compiling on a cold cache."""
STEP_PACES = 30
"""It may also take this many times as long as strips usually do."""


def silence() -> float:
    """An actor that answers nothing for this long is killed, and its strips run elsewhere."""
    text = os.environ.get("HALOBAND_ACTOR_TIMEOUT", "15")
    try:
        seconds = float(text)
    except ValueError:
        seconds = 0.0
    if not 0 < seconds < math.inf:
        raise RefusedError(f"HALOBAND_ACTOR_TIMEOUT is {text!r}: set it to a number of seconds")
    return seconds
