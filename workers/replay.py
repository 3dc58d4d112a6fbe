"""Short jobs on arrays, whose Python would take as long as their leaves.

Their strips are worked out once. Another call on arrays of the same strides only moves the
addresses in those launches.
"""

from collections.abc import Sequence
from functools import partial

from haloband.planner.image import Array
from haloband.planner.plan import Plan
from haloband.planner.ranges import Span
from haloband.planner.stages import Stage
from haloband.workers import crew
from haloband.workers.band import Band
from haloband.workers.cpu.engine import Launch, Processor, arena, engine_of
from haloband.workers.engine import Window
from haloband.workers.formats.arrays import ArrayImage
from haloband.workers.leases import Leases

SHORT = 0.004
"""Predicted seconds. A longer job gains more from leases that move between its workers."""


def replays(plan: Plan) -> bool:
    """Whether the job is short, and its leaves alone read the source and write the result."""
    recipe = plan.recipe
    if recipe.device.gpu or recipe.source.dtype.kind == "c" or recipe.result.nodata is not None:
        return False
    return len(plan.stages) == 1 and plan.seconds < SHORT


class Replay:
    def __init__(self, plan: Plan, pixels: Array, out: Array) -> None:
        recipe, recorder = plan.recipe, _Recorder()
        source, target = ArrayImage(recipe.source, pixels), ArrayImage(recipe.result, out)
        band = Band(plan, source, target, counts=False, leaves=recorder)
        leases, self._shares = Leases(plan, plan.phases[0]), []
        for worker in range(plan.workers):
            while leases.owned(worker) and (strip := leases.take(worker)):
                band.run(strip)
            self._shares.append(recorder.launches)
            recorder.launches = []
        self._origins = pixels.ctypes.data, out.ctypes.data

    def run(self, pixels: Array, out: Array) -> None:
        moved = pixels.ctypes.data - self._origins[0], out.ctypes.data - self._origins[1]
        crew.together([partial(_run, share, *moved) for share in self._shares])


def _run(launches: Sequence[Launch], inputs: int, result: int) -> None:
    for launch in launches:
        launch.run(inputs, result)
    arena.trim()


class _Recorder(Processor):
    def __init__(self) -> None:
        self.launches: list[Launch] = []

    def run(
        self,
        stage: Stage,
        windows: Sequence[Window],
        rows: Span,
        columns: Span,
        out: Array,
        marker: float | None = None,
        counts: bool = False,
    ) -> int:
        self.launches.append(engine_of(stage).bind(windows, rows, columns, out, marker, counts))
        return 0
