"""Who runs which strip. Ownership is a lease, which moves to whichever worker is idle."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate, chain
from typing import Generic, TypeVar

from haloband.planner.bands import Strip
from haloband.planner.plan import Phase, Plan

T = TypeVar("T")


def owner(band: int, bands: int, workers: int) -> int:
    """Each worker owns a run of neighbouring bands."""
    return band * workers // bands


class Shares(Generic[T]):
    """Work that nobody has started, dealt out in runs. Callers take turns."""

    def __init__(self, runs: Sequence[Sequence[T]], workers: int) -> None:
        self._runs = runs
        self._starts = starts = [0, *accumulate(map(len, runs))]
        self.left = starts[-1]
        # A worker's first run is the first whose `owner` is that worker or a later one.
        edges = [starts[-(-worker * len(runs) // workers)] for worker in range(workers + 1)]
        self._shares = dict(enumerate(map(range, edges, edges[1:])))

    def owned(self, worker: int) -> int:
        """How many items the worker can take before it must take another's."""
        return len(self._shares.get(worker, ()))

    def take(self, worker: int) -> T | None:
        """The worker's next item. One with none takes over the far half of the largest share.

        Workers therefore always move down the image, which is how files read best.
        """
        if not self.left:
            return None
        share = self._shares.get(worker)
        if not share:
            richest = max(self._shares, key=self.owned)
            whole = self._shares[richest]
            self._shares[richest], share = whole[: len(whole) // 2], whole[len(whole) // 2 :]
        self._shares[worker] = share[1:]
        self.left -= 1
        run = bisect_right(self._starts, share[0]) - 1
        return self._runs[run][share[0] - self._starts[run]]


class Leases(Shares[Strip]):
    """The strips of one phase."""

    def __init__(
        self, plan: Plan, phase: Phase, wanted: Callable[[Strip], bool] | None = None
    ) -> None:
        runs: list[Sequence[Strip]] = [plan.strips(phase, band) for band in range(plan.bands)]
        if plan.stages[phase.stage].statistic and plan.recipe.source.frames > phase.strip[0]:
            # Band by band, every frame's unfinished statistic would be held at once.
            runs = [sorted(chain(*runs), key=lambda strip: strip.box.frames)]
        super().__init__([[*filter(wanted, run)] for run in runs] if wanted else runs, plan.workers)
