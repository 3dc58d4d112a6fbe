"""Jobs on arrays whose Python would take as long as their leaves.

Their strips are worked out once. Another call on arrays of the same strides only moves the
addresses in those launches.
"""

from collections.abc import Sequence
from functools import partial
from typing import Protocol

from haloband.planner.image import Array
from haloband.planner.plan import Plan
from haloband.workers import crew
from haloband.workers.cpu.engine import Launch, arena, engine_of
from haloband.workers.devices import require_gpu
from haloband.workers.leases import Leases
from haloband.workers.recent import Recent
from haloband.workers.recording import Recorder

SHORT = 0.004
"""Predicted seconds. A longer job gains more from leases that move between its workers."""


class Replay(Protocol):
    def run(self, pixels: Array, out: Array) -> None: ...


def replay_of(plan: Plan, pixels: Array, out: Array, known: Recent[Replay | None]) -> Replay | None:
    """None if the job is to be run by bands."""
    layout = (plan, pixels.strides, out.strides, out.dtype, out.flags.aligned)
    if plan.conveyed:
        require_gpu()
        from haloband.workers.gpu.conveyor import conveyor, setting_of

        setting = setting_of(pixels, out)
        return known.get((layout, setting), partial(conveyor, plan, pixels, out, setting))
    return known.get(layout, partial(_Shares, plan, pixels, out)) if _is_short(plan) else None


def _is_short(plan: Plan) -> bool:
    """Whether it is, and the CPU's leaves alone read the source and write the result."""
    recipe = plan.recipe
    if recipe.device.gpu or recipe.source.dtype.kind == "c" or recipe.result.nodata is not None:
        return False
    return len(plan.stages) == 1 and plan.seconds < SHORT


class _Shares:
    """Each thread's launches."""

    def __init__(self, plan: Plan, pixels: Array, out: Array) -> None:
        recorder, leases = Recorder(plan, pixels, out), Leases(plan, plan.phases[0])
        self._shares: list[list[Launch]] = [[] for _ in range(plan.workers)]
        for worker, share in enumerate(self._shares):
            while leases.owned(worker) and (strip := leases.take(worker)):
                work = recorder.work(strip)
                share.append(engine_of(work.stage).bind(*work[1:]))
        self._origins = pixels.ctypes.data, out.ctypes.data

    def run(self, pixels: Array, out: Array) -> None:
        moved = pixels.ctypes.data - self._origins[0], out.ctypes.data - self._origins[1]
        crew.together([partial(_run, share, *moved) for share in self._shares])


def _run(launches: Sequence[Launch], inputs: int, result: int) -> None:
    for launch in launches:
        launch.run(inputs, result)
    arena.trim()
