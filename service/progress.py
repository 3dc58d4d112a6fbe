"""How far a job and each of its bands have come."""

import time
from collections.abc import Callable

from haloband.planner.bands import Strip
from haloband.planner.plan import Plan

INTERVAL = 0.05
"""Seconds between reports."""
MOST_BANDS = 256
"""More are too thin to draw."""


class Tracker:
    def __init__(self, plan: Plan, say: Callable[..., None]) -> None:
        self._say = say
        count, height = plan.bands if plan.bands <= MOST_BANDS else 0, plan.recipe.result.height
        rows = {band: plan.outputs(plan.phases[-1], band) for band in range(count)}
        self._edges = {b: (r.start / height, r.stop / height) for b, r in rows.items() if r.size}
        self._strips = {b: sum(len(plan.strips(p, b)) for p in plan.phases) for b in self._edges}
        self._done = [0] * plan.bands
        self._report(0.0)

    def on_strip(self, strip: Strip, progress: float) -> None:
        # Overviews come as further strips, when every band is already full.
        if strip.band in self._edges:
            self._done[strip.band] += 1
        if time.monotonic() >= self._due:
            self._report(progress)

    def _report(self, progress: float) -> None:
        self._due = time.monotonic() + INTERVAL
        bands = [
            {"rows": edges, "progress": min(self._done[band] / self._strips[band], 1.0)}
            for band, edges in self._edges.items()
        ]
        self._say("progress", progress=min(progress, 1.0), bands=bands)
