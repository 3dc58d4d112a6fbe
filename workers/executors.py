"""Choosing where a job runs."""

from haloband.planner.errors import RefusedError
from haloband.workers.executor import Executor
from haloband.workers.threads import Threads


def executor_for(cluster: str | None) -> Executor:
    if cluster:
        raise RefusedError("this build cannot run on a cluster: leave out cluster")
    return Threads()
