"""Choosing where a job runs."""

import os

from haloband.planner.image import IN_MEMORY, Storage
from haloband.planner.options import Options
from haloband.planner.plan import Plan
from haloband.planner.planning import make_plan
from haloband.planner.recipe import Recipe
from haloband.workers.executor import Executor
from haloband.workers.threads import Threads

DEFAULT_CLUSTER = "auto" if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ else None
"""Inside a Ray job, that job's cluster."""


IN_OBJECT_STORE = Storage(copies=3, rate=2e9)
"""An actor holds a strip of each of its two leases, and a copy on its way."""


def array_storage(executor: Executor) -> Storage:
    """What reading or filling the caller's array costs a worker."""
    return IN_MEMORY if isinstance(executor, Threads) else IN_OBJECT_STORE


def executor_for(cluster: str | None) -> Executor:
    """Starts nothing: an executor on Ray connects when it is first needed."""
    cluster = cluster or DEFAULT_CLUSTER
    if not cluster:
        return Threads()
    from haloband.workers.cluster.executor import Cluster

    return Cluster(cluster)


def plan_for(
    executor: Executor, recipe: Recipe, options: Options, source: Storage, target: Storage
) -> Plan:
    """For the executor's own cluster, which a job need not have named."""
    options = options.model_copy(update={"cluster": executor.address})
    return make_plan(
        recipe, options, source, target, options.workers or executor.capacity(recipe.device)
    )
