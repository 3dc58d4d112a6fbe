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
        self._say, self._due = say, time.monotonic()
        self._stage = plan.phases[-1].stage
        result = plan.recipe.result
        self._height, self._row = result.height, result.frames * result.width
        count = plan.bands if plan.bands <= MOST_BANDS else 0
        self._rows = [plan.outputs(plan.phases[-1], band) for band in range(count)]
        self._pixels = [0] * plan.bands
        self._report(0.0)

    def on_strip(self, strip: Strip, progress: float) -> None:
        frames, rows, columns = strip.box
        # Overviews come as further strips, when every band is already full.
        if strip.stage == self._stage and strip.band < len(self._pixels):
            self._pixels[strip.band] += frames.size * rows.size * columns.size
        if time.monotonic() >= self._due:
            self._report(progress)

    def _report(self, progress: float) -> None:
        self._due = time.monotonic() + INTERVAL
        bands = [
            {
                "rows": (rows.start / self._height, rows.stop / self._height),
                "progress": min(pixels / (rows.size * self._row), 1.0),
            }
            for rows, pixels in zip(self._rows, self._pixels, strict=False)
            if rows.size
        ]
        self._say("progress", progress=min(progress, 1.0), bands=bands)
