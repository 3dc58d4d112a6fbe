"""What the job runner and an executor, on threads or on Ray, expect of each other."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from haloband.planner.bands import Strip
from haloband.planner.devices import CPU, Device
from haloband.planner.errors import CancelledError
from haloband.planner.graph import Node
from haloband.planner.image import Array, Box
from haloband.planner.plan import Phase, Plan
from haloband.planner.ranges import Span
from haloband.workers.formats.protocol import Source, Target
from haloband.workers.leases import Leases
from haloband.workers.statistics import Statistics, gatherer

if TYPE_CHECKING:
    from haloband.workers.resume.journal import Journal


class Done(NamedTuple):
    """What became of one strip."""

    strip: Strip
    receipt: Any
    """From the writer, for the target."""
    clipped: int = 0
    halo_bytes: int = 0
    halo_bytes_rebuilt: int = 0


@dataclass
class Ledger:
    """The driver's account of a running job."""

    plan: Plan
    target: Target
    on_strip: Callable[[Strip, float], None] | None = None
    """Told of each finished strip, and of the job's progress from 0 to 1."""
    cancel: threading.Event | None = None
    counts: bool = True
    """Whether anyone will read `clipped`, which takes time to count."""
    journal: "Journal | None" = None
    """Where finished strips are recorded, if the job can be resumed."""
    grows: bool = False
    """Whether workers beyond the plan's may join, as a cluster grows."""
    workers: int = 0
    """The most actors that ran at once."""
    clipped: int = 0
    halo_bytes: int = 0
    halo_bytes_rebuilt: int = 0
    retries: int = 0
    rows_resumed: int = 0
    peak_memory: int = 0
    """Of the largest actor. The runner measures threads itself."""
    statistics: Statistics = field(default_factory=dict)
    """Those that are complete. Bands need them before the next phase."""
    _gathering: dict[tuple[int, Span], tuple[Array, int]] = field(default_factory=dict)
    _pixels: dict[int, int] = field(default_factory=dict)

    def check(self) -> None:
        """Called between strips."""
        if self.cancel is not None and self.cancel.is_set():
            raise CancelledError("the job was cancelled")

    def leases(self, phase: Phase) -> Leases:
        """The strips of `phase` to run. Those that an earlier attempt spares are only counted."""
        journal, result = self.journal, self.plan.recipe.result
        if not (journal and journal.earlier):
            return Leases(self.plan, phase)
        self.statistics.update(journal.statistics)
        is_last = phase == self.plan.phases[-1]

        def wanted(strip: Strip) -> bool:
            if strip not in journal.left:
                clipped = journal.kept.clipped(strip.box) if is_last else 0
                self._count(Done(strip, None, clipped or 0))
                sizes.append(math.prod(span.size for span in strip.box))
            return strip in journal.left

        sizes: list[int] = []
        leases = Leases(self.plan, phase, wanted)
        if is_last:
            self.rows_resumed = sum(sizes) // (result.frames * result.width)
        return leases

    def accept(self, done: Done) -> None:
        """Counts a finished strip: once for each, and one call at a time."""
        stage, _, box = done.strip
        if stage == self.plan.phases[-1].stage:
            self.target.accept(box, done.receipt)
            if self.journal:
                self.journal.note(box, done.receipt, done.clipped)
        elif node := self.plan.stages[stage].statistic:
            self._gather(node, stage, box, done.receipt)
        self._count(done)

    def _gather(self, node: Node, stage: int, box: Box, part: Array) -> None:
        gathers = gatherer(node, box.frames, self.plan.origins, self.statistics)
        key, pixels = (stage, box.frames), box.rows.size * box.columns.size
        if key in self._gathering:
            whole, before = self._gathering.pop(key)
            part, pixels = gathers.combined(whole, part), before + pixels
        if pixels < math.prod(node.inputs[0].size):
            self._gathering[key] = part, pixels
            return
        for frame, found in enumerate(gathers.concluded(part), box.frames.start):
            self.statistics[stage, frame] = found
            if self.journal:
                self.journal.note_statistic(stage, frame, found)

    def _count(self, done: Done) -> None:
        stage, _, box = done.strip
        self.clipped += done.clipped
        self.halo_bytes += done.halo_bytes
        self.halo_bytes_rebuilt += done.halo_bytes_rebuilt
        if self.on_strip:
            pixels = box.frames.size * box.rows.size * box.columns.size
            self._pixels[stage] = self._pixels.get(stage, 0) + pixels
            self.on_strip(done.strip, self._progress())

    def _progress(self) -> float:
        frames, stages = self.plan.recipe.source.frames, self.plan.stages
        shares = (
            pixels / (frames * stages[stage].output.size[0] * stages[stage].output.size[1])
            for stage, pixels in self._pixels.items()
        )
        return sum(shares) / len(self.plan.phases)


class Executor(Protocol):
    @property
    def address(self) -> str | None:
        """Of its cluster."""

    def capacity(self, device: Device = CPU) -> int:
        """How many workers can run at once."""

    def require(self, device: Device) -> None:
        """Refuses a device that its workers lack."""

    def execute(self, source: Source, ledger: Ledger) -> None:
        """Runs every strip of `ledger.plan` into `ledger.target`, which is prepared.

        When this returns or raises, no worker is still writing.
        """
