"""One pass's part in the record: its written strips, and its whole-image statistics."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from haloband.planner.bands import Strip
from haloband.planner.graph import Statistic
from haloband.planner.image import Box
from haloband.planner.plan import Plan
from haloband.planner.ranges import Span
from haloband.workers.resume.kept import Kept
from haloband.workers.resume.recorder import Recorder
from haloband.workers.resume.remaining import remaining
from haloband.workers.statistics import Found, Search, Statistics

Entry = dict[str, Any]


@dataclass(frozen=True)
class Journal:
    recorder: Recorder
    level: int
    plan: Plan
    earlier: list[Entry]
    """What earlier attempts recorded of this pass."""
    paths: tuple[Path, ...]
    """What a worker on another node must be able to see."""
    fence: Path | None
    """Such a worker holds this for as long as it may write."""

    def note(self, box: Box, receipt: Any, clipped: int) -> None:
        self.recorder.add({"level": self.level, "box": box, "receipt": receipt, "clipped": clipped})

    def note_statistic(self, stage: int, frame: int, found: Found) -> None:
        entry = {"level": self.level, "statistic": self._numbers[stage], "frame": frame}
        pixel = found.pixel.astype("<f8").tobytes().hex()
        self.recorder.add(entry | {"pixel": pixel, "search": found.search})

    @cached_property
    def kept(self) -> Kept:
        return Kept({box: entry["clipped"] for box, entry in written(self.earlier)})

    @cached_property
    def statistics(self) -> Statistics:
        stages = {number: stage for stage, number in self._numbers.items()}
        return {
            (stages[entry["statistic"]], entry["frame"]): Found(
                np.frombuffer(bytes.fromhex(entry["pixel"]), "<f8"),
                entry["search"] and [Search(*search) for search in entry["search"]],
            )
            for entry in self.earlier
            if entry.get("statistic") in stages
        }

    @cached_property
    def left(self) -> set[Strip]:
        return remaining(self.plan, self.kept, self.statistics)

    @cached_property
    def _numbers(self) -> dict[int, int]:
        """Another plan may number its stages otherwise, but has its statistics in this order."""
        ops = {n: s.statistic.op for n, s in enumerate(self.plan.stages) if s.statistic}
        ends = accumulate(op.passes for op in ops.values() if isinstance(op, Statistic))
        return {stage: end - 1 for stage, end in zip(ops, ends, strict=True)}


def written(entries: Iterable[Entry]) -> Iterable[tuple[Box, Entry]]:
    return ((Box(*(Span(*span) for span in e["box"])), e) for e in entries if "box" in e)
