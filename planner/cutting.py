"""Where a graph is cut into stages, and which of their results are kept for later ones."""

import itertools
from collections.abc import Collection, Sequence

from haloband.planner.graph import Node, Spread, Statistic, ordered, readers
from haloband.planner.layers.statistics import is_whole_image
from haloband.planner.layers.winograd import Winograd
from haloband.planner.ops import Conv, Pad, Pointwise
from haloband.planner.recipe import Recipe
from haloband.planner.stages import Stage

KEEPING = 60.0
"""What keeping a sample and reading it back costs, in multiply-adds."""


def cut_stages(recipe: Recipe, kept: Collection[Node]) -> tuple[Stage, ...]:
    """The recipe's stages, each after those it reads."""
    nodes = ordered(recipe.output)
    made = {*kept, *(node.inputs[0] for node in nodes if _needs_whole_input(node))}
    given = {recipe.input, *(node for node in nodes if isinstance(node.op, Statistic | Spread))}
    made -= given
    interleaved = recipe.source.interleaved or recipe.source.dtype.kind == "c"
    layer = Conv if recipe.device.gpu else Winograd
    tiled = any(isinstance(node.op, layer) for node in nodes)

    def stage(output: Node, ends: set[Node], statistic: Node | None = None) -> Stage:
        members = tuple(ordered(output, ends))
        return Stage(members, tuple(n for n in members if n in ends), interleaved, tiled, statistic)

    stages = []
    for node in nodes:
        if isinstance(node.op, Statistic):
            stages.append(stage(node.inputs[0], given | made, node))
        elif node in made:
            stages.append(stage(node, given | (made - {node})))
    return (*stages, stage(recipe.output, given | made))


def _needs_whole_input(node: Node) -> bool:
    """`wrap` reads the far end of its input, which rolling rows have not reached or have left."""
    return isinstance(node.op, Spread) or (isinstance(node.op, Pad) and node.op.border == "wrap")


def shared_results(recipe: Recipe, chosen: Collection[Node] = ()) -> set[Node]:
    """`chosen`, and the nodes that several phases need and that cost more to make than to keep."""
    nodes = ordered(recipe.output)
    if not chosen and not any(isinstance(node.op, Statistic) for node in nodes):
        return set()
    kept, needed_by = set(chosen), {recipe.output: {recipe.output}}
    for node in reversed(nodes):
        shared = len(needed_by[node]) > 1 and node.inputs and not isinstance(node.op, Pad | Spread)
        if shared and not is_whole_image(node):
            kept.add(node)
        roots = {node} if node in kept or isinstance(node.op, Statistic) else needed_by[node]
        for source in node.inputs:
            needed_by.setdefault(source, set()).update(roots)
    ends = {recipe.input, *(node for node in nodes if isinstance(node.op, Spread))}
    for node in (node for node in nodes if node in kept):
        parts = ordered(node, ends)
        reads = [part for part in parts if part in ends and not isinstance(part.op, Spread)]
        work = sum(_work(part) for part in parts if part not in ends)
        if node in chosen or len(reads) > 1 or work > KEEPING * _samples(node):
            ends.add(node)
    return kept & ends


def exchanges(stages: Sequence[Stage], parts: int) -> set[Node]:
    """What must be kept to cut the heaviest stage into `parts` of about equal work."""
    stage = max(stages, key=lambda stage: sum(map(_work, stage.computed)))
    nodes, read_by = stage.computed, readers(stage.nodes)
    place = {node: index for index, node in enumerate(nodes)}
    done = list(itertools.accumulate(map(_work, nodes)))
    # A cut before a pointwise step would part it from the leaf that it rides on.
    cuts = [
        index
        for index, node in enumerate(nodes[:-1])
        if not isinstance(node.op, Pad) and not isinstance(nodes[index + 1].op, Pointwise)
    ]
    kept = set()
    for part in range(1, parts if cuts else 0):
        cut = min(cuts, key=lambda index: abs(done[index] - done[-1] * part / parts))
        alive = (node for node in nodes[: cut + 1] if place[read_by[node][-1]] > cut)
        kept |= {node for node in alive if not isinstance(node.op, Pad)}
    return kept


def _samples(node: Node) -> int:
    return node.channels * node.size[0] * node.size[1]


def _work(node: Node) -> float:
    return node.op.work() * _samples(node)
