"""Predicted peak memory of one worker, in bytes above its idle size."""

from collections.abc import Collection, Sequence

from haloband.planner.gpu.memory import RING_BYTES, crossing_bytes, packing_bytes
from haloband.planner.graph import Node, Spread, unspread
from haloband.planner.image import Image, Storage
from haloband.planner.ops import Pad
from haloband.planner.ranges import COLUMNS, ROWS, ceil_to
from haloband.planner.recipe import Recipe
from haloband.planner.stages import Stage

BOOKKEEPING = 2 << 20
"""Row tables, schedules, a thread's stack and the allocator's slack."""
ROW_SLACK = 96
"""Columns that alignment may add to a ring's rows."""


def leaf_bytes(stage: Stage, columns: int) -> int:
    """Rings, scratch and packed weights. A change of layout may double a ring."""
    width = min(columns, stage.block)
    extents = {node: stage.extent(node, COLUMNS, width) for node in stage.nodes}
    for node in reversed(stage.computed):
        if isinstance(node.op, Pad):
            # Padding lies in the margins of its input's ring.
            extents[node.inputs[0]] = max(extents[node.inputs[0]], extents[node])
    rings = sum(size * (extents[node] + ROW_SLACK) for node, size in stage.rings.items())
    scratch = sum(node.op.scratch(node.dtype.itemsize) for node in stage.computed)
    rows = (
        node.op.scratch_rows() * stage.pixel_bytes(node) * (extents[node.inputs[0]] + ROW_SLACK)
        for node in stage.computed
    )
    return 2 * rings + scratch + max(rows, default=0)


def box_bytes(storage: Storage, pixel: int, frames: int, rows: int, columns: int) -> int:
    """Reading or writing a box whose pixels are `pixel` bytes each."""
    area = ceil_to(rows, storage.chunk[0]) * ceil_to(columns, storage.chunk[1])
    return int(storage.copies * pixel * frames * area)


def window_bytes(source: Storage, image: Image, frames: int, rows: int, columns: int) -> int:
    """Reading a window: down to the end of a chunk, and across one that is as wide as the image."""
    height = min(rows + source.chunk[ROWS] - 1, image.height)
    width = image.width if source.chunk[COLUMNS] >= image.width else columns
    area = source.copies * height * width + source.gathers * rows * columns
    return int(area * frames * image.channels * image.dtype.itemsize)


def strip_bytes(
    recipe: Recipe,
    stage: Stage,
    on_demand: Sequence[Stage],
    source: Storage,
    target: Storage,
    shape: tuple[int, int, int],
) -> int:
    """Making one strip of a stage, of `shape` frames, rows and columns."""
    if source.on_card and target.on_card:
        return BOOKKEEPING + RING_BYTES + packing_bytes(stage)
    frames, rows, columns = shape
    producers = {each.output: each for each in on_demand}

    def making(stage: Stage, rows: int, columns: int) -> int:
        if stage.device.gpu:
            # Samples that do not lie in runs are copied on their way.
            total = RING_BYTES + max(crossing_bytes(recipe, stage, (frames, rows, columns)))
            total += packing_bytes(stage)
        else:
            total = leaf_bytes(stage, columns)
        for node in stage.inputs:
            height, width = stage.extent(node, ROWS, rows), stage.extent(node, COLUMNS, columns)
            pixels = frames * height * width * node.channels * node.dtype.itemsize
            if node is recipe.input:
                total += window_bytes(source, recipe.source, frames, height, width)
                # Complex planes are interleaved on the way in, and parted on the way out.
                total += 2 * pixels * (recipe.source.dtype.kind == "c")
            elif node in producers:
                total += pixels + making(producers[node], height, width)
            elif not isinstance(node.op, Spread):
                total += 2 * pixels
        return total

    output = stage.output
    if output is recipe.output:
        written = box_bytes(target, recipe.result.channels * recipe.result.dtype.itemsize, *shape)
    else:
        written = box_bytes(target, output.channels * output.dtype.itemsize, *shape)
    if stage.statistic:
        written += output.channels * frames * stage.statistic.op.scratch(8)
    resident = source.resident + target.resident
    return BOOKKEEPING + resident + written + making(stage, rows, columns)


def node_bytes(node: Node) -> int:
    """One frame of it."""
    return node.channels * node.size[0] * node.size[1] * node.dtype.itemsize


def kept_bytes(stages: Sequence[Stage], kept: Collection[Node], frames: int) -> int:
    """The most that all workers together hold of the `kept` results at one time."""
    last_use: dict[Node, int] = {}
    for number, stage in reversed(list(enumerate(stages))):
        # A stage that is computed on demand runs when its own readers do.
        runs = (
            number
            if stage.statistic or stage.output in kept
            else last_use.get(stage.output, number)
        )
        for read in map(unspread, stage.inputs):
            last_use[read] = max(last_use.get(read, 0), runs)
    made = {stage.output: n for n, stage in enumerate(stages) if not stage.statistic}
    alive = (
        sum(node_bytes(node) for node in kept if made[node] <= number <= last_use[node])
        for number in range(len(stages))
    )
    return frames * max(alive)


def describe_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g}{unit}"
        count /= 1024
    return f"{count:.4g}TiB"
