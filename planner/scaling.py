"""Predicted time on Ray actors. It takes storage to keep up, as an object store does."""

import math

from haloband.planner.memory import node_bytes
from haloband.planner.plan import Phase, Plan
from haloband.planner.ranges import ROWS

CALL = 0.0006
"""Seconds of the driver's time, and of an actor's, for one call."""
STRIP = 0.0001
"""Seconds of the driver's time to lease one strip and to record it."""
NETWORK_RATE = 1e8
"""Bytes a second between two actors: a share of their nodes' links."""
LEASE_SECONDS = 0.2
"""A lease takes about this long: little to lose, yet far longer than a call and a sync."""
DRIVER_SECONDS = 0.002
"""Among many actors a lease takes this long for each, so that the driver keeps up."""


def lease_seconds(actors: int) -> float:
    return max(LEASE_SECONDS, DRIVER_SECONDS * actors)


def cluster_seconds(plan: Plan, alone: float) -> float:
    """The time of a plan whose strips would take one core `alone` seconds in all."""
    actors, phases = plan.workers, len(plan.phases)
    strips = sum(_strip_count(plan, phase) for phase in plan.phases)
    # Some actor has the last strip of each phase, while others have none left.
    each = alone / strips * phases * math.ceil(strips / phases / actors)
    # Leases halve towards the end of a phase.
    shrinking = phases * 2 * math.log2(1 + min(each, lease_seconds(actors)) * strips / alone)
    leases = min(each / lease_seconds(actors) + shrinking, strips / actors)
    working = each + leases * CALL + _halo_bytes(plan) / NETWORK_RATE
    driving = actors * leases * CALL + strips * STRIP
    # The driver opens and closes the job on each actor, and starts each phase, in turn.
    return max(working, driving) + (2 + phases) * actors * CALL


def _strip_count(plan: Plan, phase: Phase) -> int:
    return plan.bands * max(len(plan.strips(phase, band)) for band in (0, plan.bands - 1))


def _halo_bytes(plan: Plan) -> float:
    """What an actor fetches. This counts none of it as hidden behind computing."""
    stages = [plan.stages[phase.stage] for phase in plan.phases]
    rows = ((node, stage.extent(node, ROWS, 1) - 1) for stage in stages for node in stage.inputs)
    fetched = sum(depth * node_bytes(node) / node.size[ROWS] for node, depth in rows)
    return fetched * plan.recipe.source.frames * (plan.workers > 1)
