"""Who runs which strip. Ownership is a lease, which moves to whichever worker is idle."""

from collections import deque

from haloband.planner.bands import Strip
from haloband.planner.plan import Phase, Plan


class Leases:
    """The strips of one phase that nobody has started. Callers take turns."""

    def __init__(self, plan: Plan, phase: Phase) -> None:
        self._strips = [plan.strips(phase, band) for band in range(plan.bands)]
        self._left = [range(len(strips)) for strips in self._strips]
        # Each worker owns a run of neighbouring bands.
        self._owned: list[deque[int]] = [deque() for _ in range(plan.workers)]
        for band in range(plan.bands):
            self._owned[band * plan.workers // plan.bands].append(band)

    def take(self, worker: int) -> Strip | None:
        """The worker's next strip or, once it has none, the last of whoever has most left."""
        owned = self._owned[worker]
        while owned and not self._left[owned[0]]:
            owned.popleft()
        band = owned[0] if owned else max(range(len(self._left)), key=lambda b: len(self._left[b]))
        left = self._left[band]
        if not left:
            return None
        index, self._left[band] = (left[0], left[1:]) if owned else (left[-1], left[:-1])
        return self._strips[band][index]
