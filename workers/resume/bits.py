"""Which results have changed their bits. Parts from either side of a change would leave seams."""

from haloband.planner.boxes import BoxSum
from haloband.planner.gpu.chip import ChipFourier
from haloband.planner.graph import FLOAT64, Node, ordered
from haloband.planner.kernels import drifts
from haloband.planner.layers.winograd import Winograd
from haloband.planner.ops import Conv, Stencil
from haloband.planner.recipe import Recipe
from haloband.workers.cpu.packing.conv import is_deep
from haloband.workers.resume.key import digest


def parts_key(key: str, recipe: Recipe) -> str:
    """The key of a job's resume record, given the job's own."""
    nodes = ordered(recipe.output)
    planar = not recipe.device.gpu and not any(isinstance(node.op, Winograd) for node in nodes)
    if any(_changed_in_0_2(node, planar) for node in nodes):
        key = digest([key, "0.2.0"])
    return digest([key, "0.3.0"]) if any(map(_changed_in_0_3, nodes)) else key


def _changed_in_0_3(node: Node) -> bool:
    op = node.op
    # A GPU's sums of sums are scaled first, which rounds subnormal samples otherwise.
    of_sums = isinstance(op, Stencil) and op.skips_zeros and op.dilation != (1, 1)
    return of_sums or isinstance(op, ChipFourier)


def _changed_in_0_2(node: Node, planar: bool) -> bool:
    op = node.op
    if planar and isinstance(op, Conv) and is_deep(op):
        return True
    if isinstance(op, Conv) or (isinstance(op, Stencil) and not op.skips_zeros):
        # Such sums are now made in float64, so other layers' weights need not be sorted.
        return node.dtype == FLOAT64 and drifts(op.weights)
    return isinstance(op, BoxSum) or (not node.inputs and 1 in node.size)
