"""Choosing where a job runs."""

import os

from haloband.workers.executor import Executor
from haloband.workers.threads import Threads

DEFAULT_CLUSTER = "auto" if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ else None
"""Inside a Ray job, that job's cluster."""


def executor_for(cluster: str | None) -> Executor:
    """Starts nothing: an executor on Ray connects when it is first needed."""
    cluster = cluster or DEFAULT_CLUSTER
    if not cluster:
        return Threads()
    from haloband.workers.cluster.executor import Cluster

    return Cluster(cluster)
