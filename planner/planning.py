"""Making a plan: how many bands and workers, and strips of what shape."""

import itertools
import math
from collections.abc import Callable, Iterator
from fractions import Fraction

from haloband.planner import cost, memory
from haloband.planner.bands import Cores
from haloband.planner.errors import RefusedError
from haloband.planner.graph import densities, ordered
from haloband.planner.image import Storage
from haloband.planner.options import Options
from haloband.planner.plan import Phase, Plan
from haloband.planner.ranges import COLUMNS, ROWS, ceil_to
from haloband.planner.recipe import Recipe
from haloband.planner.stages import Stage, cut_stages

Shape = tuple[int, int, int]

STRIP_BYTES = 24 << 20
"""By default, what a strip's pixels may take, unless deep halos make thin strips wasteful."""
GENEROUS_BYTES = 192 << 20
"""By default, what they may take to keep overlap small."""
STRIP_SECONDS = 0.02
"""Strips take about this long: enough to hide their overhead, little enough to balance."""


def make_plan(
    recipe: Recipe, options: Options, source: Storage, target: Storage, workers: int
) -> Plan:
    """Plans `recipe` for up to `workers` workers."""
    stages = cut_stages(recipe)
    last, image = stages[-1], recipe.source
    top, bottom = options.region[ROWS] if options.region else (None, None)
    top, bottom = top or 0, bottom or image.height
    if options.bands and options.bands > bottom - top:
        raise RefusedError(
            f"{options.bands} bands are more than the image's {bottom - top} rows: ask for fewer"
        )
    height, width = last.output.size
    read = image.nbytes * (bottom - top) / image.height
    moving = read / source.rate + recipe.result.nbytes / target.rate
    alone = moving + image.frames * sum(cost.stage_seconds(s, *s.output.size) for s in stages)
    if not options.workers and not options.bands:
        workers = max(1, min(workers, int(alone / (2 * cost.HANDOVER))))
    chunk = _unit(target.chunk[ROWS], last.tile[ROWS])
    by_frames = image.frames >= 4 * workers and not options.cluster
    bands = options.bands or (1 if by_frames else min(workers, math.ceil(height / chunk)))
    scale = densities(ordered(recipe.output), ROWS)[recipe.input]
    unit, outside = max(chunk * scale, Fraction(1)), (top, image.height - bottom)
    cores = Cores(bottom - top, min(bands, bottom - top), unit, outside)

    def need(shape: Shape) -> int:
        return memory.strip_bytes(recipe, stages, source, target, shape)

    share = ceil_to(math.ceil(height / cores.count), chunk)
    rows = _even(share, max(32 * last.halo(ROWS), STRIP_SECONDS * height * image.frames / alone))
    frames = min(image.batch[-1], int(STRIP_SECONDS * image.frames * cores.count / alone))
    frames = max(1, min(frames, math.ceil(image.frames * cores.count / workers)))
    frames = min(ceil_to(frames, source.depth), image.batch[-1])
    largest = (frames, min(ceil_to(rows, chunk), share), width)
    narrow = not any(stage.wraps_columns for stage in stages)
    shapes = list(_shapes(last, largest, target, narrow, source.depth))
    # Chunks at the sides of a strip are decoded again for the strip beside it.
    tiled = source.chunk[ROWS] > 1 and source.chunk[COLUMNS] < image.width
    shape = _fit(shapes, need, options.memory, last, source.depth, 16 * source.chunk[1] * tiled)

    strips = math.ceil(image.frames / shape[0]) * math.ceil(width / shape[2])
    strips *= max(cores.count, math.ceil(height / shape[1]))
    workers = min(workers, strips)
    waste = cost.stage_seconds(last, min(shape[1], height), shape[2]) / min(shape[1], height)
    waste /= cost.stage_seconds(last, height, width) / height * shape[2] / width
    seconds = (moving + (alone - moving) * waste) / workers
    # With one writer a chunk, only the target's chunks bind; tiles merely prefer whole rows.
    aligned = chunk if cores.count * chunk <= height + chunk - 1 else target.chunk[ROWS]
    phase = Phase(len(stages) - 1, shape, aligned, tiled)
    return Plan(recipe, stages, (phase,), cores, workers, need(shape), seconds)


def _unit(chunk: int, tile: int) -> int:
    """The multiple of a target's `chunk` to cut at, sparing `tile` where that is cheap."""
    both = math.lcm(chunk, tile)
    return both if both <= 2 * max(chunk, tile) else chunk


def _even(total: int, about: float) -> int:
    """The size of equal pieces of `total` that are no smaller than `about`."""
    return math.ceil(total / max(1, int(total / max(about, 1))))


def _shapes(
    stage: Stage, shape: Shape, target: Storage, narrow: bool, depth: int
) -> Iterator[Shape]:
    """Ever smaller strips, each cut along the axis where overlap wastes least."""
    frames, rows, columns = shape
    while frames > depth:
        yield frames, rows, columns
        frames = ceil_to(frames // 2, depth)
    row_unit = _unit(target.chunk[ROWS], stage.tile[ROWS])
    column_unit = _unit(target.chunk[COLUMNS], stage.tile[COLUMNS])
    while True:
        yield frames, rows, columns
        lower = ceil_to(rows // 2, row_unit)
        thinner = ceil_to(max(columns // 2, 256), column_unit)
        can_lower, can_thin = 0 < lower < rows, narrow and thinner < columns
        # Whole rows read and write best, so columns are cut only when rows run short.
        keeps_rows = lower < max(8 * stage.halo(ROWS), 16) and thinner >= 4 * lower
        if can_thin and (keeps_rows or not can_lower):
            columns = thinner
        elif can_lower:
            rows = lower
        elif frames > 1:
            frames //= 2
        else:
            return


def _fit(
    shapes: list[Shape],
    need: Callable[[Shape], int],
    budget: int | None,
    stage: Stage,
    frames: int,
    columns: int,
) -> Shape:
    """The first of `shapes` that suits the default allowance and fits in `budget`.

    Strips of under `frames` or `columns` waste the source's chunks.
    """
    least = need(shapes[-1])
    if budget is not None and least > budget:
        raise RefusedError(
            f"the job needs {memory.describe_bytes(least)} a worker and memory allows "
            f"{memory.describe_bytes(budget)}: raise memory"
        )
    for shape, smaller in itertools.pairwise(shapes):
        size = need(shape)
        thrifty = smaller[1] >= 8 * stage.halo(ROWS) and smaller[2] >= 8 * stage.halo(COLUMNS)
        thrifty &= smaller[0] >= min(frames, shape[0]) and smaller[2] >= min(columns, shape[2])
        allowance = least + (STRIP_BYTES if thrifty else GENEROUS_BYTES)
        if size <= min(allowance, budget or allowance):
            return shape
    return shapes[-1]
