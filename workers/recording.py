"""What a band would ask of its leaves, for a job on arrays that has one stage."""

from collections.abc import Sequence
from typing import NamedTuple

from haloband.planner.bands import Strip
from haloband.planner.image import Array
from haloband.planner.plan import Plan
from haloband.planner.ranges import Span
from haloband.planner.stages import Stage
from haloband.workers.band import Band
from haloband.workers.cpu.engine import Processor
from haloband.workers.engine import Window
from haloband.workers.formats.arrays import ArrayImage


class Work(NamedTuple):
    """The arguments of `Leaves.run`."""

    stage: Stage
    windows: Sequence[Window]
    rows: Span
    columns: Span
    out: Array
    marker: float | None
    counts: bool


class Recorder(Processor):
    """Leaves that compute nothing."""

    def __init__(self, plan: Plan, pixels: Array, out: Array) -> None:
        self._plan, self._asked = plan, list[Work]()
        self._ends = ArrayImage(plan.recipe.source, pixels), ArrayImage(plan.recipe.result, out)

    def work(self, strip: Strip) -> Work:
        Band(self._plan, *self._ends, counts=False, leaves=self).run(strip)
        return self._asked.pop()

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
        self._asked.append(Work(stage, windows, rows, columns, out, marker, counts))
        return 0
