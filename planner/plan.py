"""A plan: frozen data that says which worker computes what, in how much memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

from haloband.planner.bands import Cores, Strip, Strips
from haloband.planner.graph import Node, ordered, scales, unspread
from haloband.planner.memory import describe_bytes
from haloband.planner.ranges import ROWS, Span, merged
from haloband.planner.recipe import Recipe
from haloband.planner.stages import Stage

SHOWN_BANDS = 12


class BandRows(NamedTuple):
    """The rows of one band."""

    core: Span
    """Source rows that it owns."""
    outputs: Span
    """Result rows that it makes."""
    window: list[Span]
    """Source rows that its outputs read, statistics aside."""

    @property
    def halos(self) -> list[Span]:
        """The window's rows outside the core."""
        outside = (Span(0, self.core.start), Span(self.core.stop, 1 << 62))
        parts = (part.overlap(side) for part in self.window for side in outside)
        return [part for part in parts if part.size]


class Phase(NamedTuple):
    """A stage that the bands run strip by strip. The others are computed on demand."""

    stage: int
    strip: tuple[int, int, int]
    """Frames, rows and columns of a full strip."""
    chunk: int
    """Bands part at multiples of this many rows."""
    downward: bool = False
    """Whether each strip lies below the last, so that the source's chunks are decoded once."""


@dataclass(frozen=True, eq=False)
class Plan:
    """Holds no pixels, and can be pickled."""

    recipe: Recipe
    stages: tuple[Stage, ...]
    phases: tuple[Phase, ...]
    """In order: every band finishes one before any starts the next. The last makes the result."""
    cores: Cores
    workers: int
    peak_memory: int
    """Predicted bytes for one worker, above its idle size."""
    seconds: float
    """Predicted time."""
    kept_memory: int = 0
    """Of `peak_memory`: what a worker may hold of earlier phases' results. The rest is spilled."""
    scratch: str | None = None
    """The folder for spills; None for the system's."""
    device_memory: int = 0
    """Predicted bytes on each GPU."""
    threads: int = 1
    """Strips that an actor works on at once."""
    on_card: bool = False
    """Whether earlier phases' results stay on the GPU."""
    conveyed: bool = False
    """Whether its strips are small and each has its own arena, as a GPU's conveyor needs."""

    @property
    def bands(self) -> int:
        return self.cores.count

    @property
    def shape(self) -> tuple[int, ...]:
        return self.recipe.result.shape

    @property
    def dtype(self) -> str:
        return self.recipe.result.dtype.name

    @cached_property
    def _scales(self) -> dict[Node, Fraction]:
        return scales(ordered(self.recipe.output), ROWS)

    @cached_property
    def origins(self) -> dict[Node, int]:
        """The stage that makes each stage's input; -1 for the source."""
        made = {s.statistic or s.output: index for index, s in enumerate(self.stages[:-1])}
        return made | {self.recipe.input: -1}

    @cached_property
    def needed(self) -> dict[int, set[int]]:
        """By a phase's stage: those whose results may still be read, once it has begun."""
        return {phase.stage: self._needed_from(phase.stage) for phase in self.phases}

    def _needed_from(self, stage: int) -> set[int]:
        phases = {phase.stage for phase in self.phases}
        needed = {number for number in phases if number >= stage}
        for number in reversed(range(len(self.stages))):
            if number in needed and (number >= stage or number not in phases):
                inputs = map(unspread, self.stages[number].inputs)
                needed.update(self.origins[node] for node in inputs)
        return needed

    @cached_property
    def _strips(self) -> dict[tuple[Phase, int], Strips]:
        return {}

    def outputs(self, phase: Phase, band: int) -> Span:
        """The rows of a phase's result that `band` owns."""
        node = self.stages[phase.stage].output
        scale = self._scales.get(node, Fraction(1))
        return self.cores.outputs(band, scale, node.size[ROWS], phase.chunk)

    def strips(self, phase: Phase, band: int) -> Strips:
        if (phase, band) not in self._strips:
            width = self.stages[phase.stage].output.size[1]
            shape = (self.recipe.source.batch, self.outputs(phase, band), width, phase.strip)
            self._strips[phase, band] = Strips(phase.stage, band, *shape, phase.downward)
        return self._strips[phase, band]

    def all_strips(self, phase: Phase) -> Iterator[Strip]:
        return chain.from_iterable(self.strips(phase, band) for band in range(self.bands))

    def band(self, band: int) -> BandRows:
        outputs = self.outputs(self.phases[-1], band)
        needed: dict[Node, list[Span]] = {self.recipe.input: []}
        for stage in reversed(self.stages):
            if stage.statistic:
                continue
            wanted = [outputs] if stage is self.stages[-1] else needed.get(stage.output, [])
            for span in merged(wanted):
                for node, parts in zip(stage.inputs, stage.window(span, ROWS), strict=True):
                    needed.setdefault(node, []).extend(parts)
        return BandRows(self.cores[band], outputs, merged(needed[self.recipe.input]))

    def to_dict(self) -> dict[str, Any]:
        """The plan as plain data, for JSON."""
        source, result = self.recipe.source, self.recipe.result
        phases = {phase.stage: phase for phase in self.phases}
        return {
            "source": {
                "shape": list(source.shape),
                "axes": source.axes,
                "dtype": source.dtype.name,
            },
            "shape": list(result.shape),
            "axes": result.axes,
            "dtype": self.dtype,
            "bands": self.bands,
            "workers": self.workers,
            "peak_memory": self.peak_memory,
            "device_memory": self.device_memory,
            "seconds": self.seconds,
            "stages": [
                {
                    "operations": stage.operations,
                    "result": self._fate(index),
                    "strip": list(phases[index].strip) if index in phases else None,
                    "column_block": min(stage.block, stage.output.size[1]),
                }
                for index, stage in enumerate(self.stages)
            ],
            "band_rows": [
                {
                    "core": list(rows.core),
                    "outputs": list(rows.outputs),
                    "window": [list(span) for span in rows.window],
                    "halos": [list(span) for span in rows.halos],
                }
                for rows in map(self.band, range(self.bands))
            ],
        }

    def _fate(self, index: int) -> str:
        if index == len(self.stages) - 1:
            return "written"
        if self.stages[index].statistic:
            return "gathered"
        return "exchanged" if any(phase.stage == index for phase in self.phases) else "recomputed"

    def __str__(self) -> str:
        source, result = self.recipe.source, self.recipe.result
        lines = [
            f"source   {_sizes(source.shape)} {source.axes} {source.dtype.name}",
            f"result   {_sizes(result.shape)} {result.axes} {self.dtype}",
            f"workers  {self.workers}, each predicted to need {describe_bytes(self.peak_memory)}",
            f"time     {self.seconds:.2g} s predicted",
        ]
        if self.device_memory:
            lines.insert(3, f"GPU      predicted to need {describe_bytes(self.device_memory)}")
        strips = {phase.stage: f" in strips of {_sizes(phase.strip)}" for phase in self.phases}
        for index, stage in enumerate(self.stages):
            lines.append(f"stage {index}  {stage}: {self._fate(index)}{strips.get(index, '')}")
        for band in range(min(self.bands, SHOWN_BANDS)):
            rows = self.band(band)
            lines.append(
                f"band {band:<3} core {_spans([rows.core])}, halos {_spans(rows.halos)}, "
                f"outputs {_spans([rows.outputs])}"
            )
        if self.bands > SHOWN_BANDS:
            lines.append(f"... and {self.bands - SHOWN_BANDS} more bands")
        return "\n".join(lines)


def _sizes(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def _spans(spans: list[Span]) -> str:
    return " ".join(f"[{span.start}, {span.stop})" for span in spans if span.size) or "none"
