"""Leaves without weights: changes of layout and running sums."""

from haloband.planner.graph import Node
from haloband.planner.ops import RunningSum
from haloband.planner.stages import Stage
from haloband.workers.cpu.packing.base import Packed, Packer, Request
from haloband.workers.cpu.tasks import Relayout
from haloband.workers.cpu.unit import host_unit

PATCH_SAMPLES = 192
"""Samples of each row in a transposed patch, which should stay in L1."""
MOST_FLAT_CHANNELS = 8


class RelayoutPacker(Packer):
    def pack(self, op: Relayout, request: Request) -> list[Packed]:
        node, unit = request.node, host_unit()
        few = node.channels if node.channels <= 4 and request.dense else 0
        along = ("channels", "x") if request.interleaved else ("x", "channels")
        variant = request.variant("relayout", along, (int(request.interleaved), few))
        return [Packed(variant, scratch=unit.width * unit.lanes(node.dtype))]


class RunningSumPacker(Packer):
    def interleaved(self, node: Node, inherited: bool, stage: Stage) -> bool:
        assert isinstance(node.op, RunningSum)
        return inherited and (node.op.axis == 0 or node.channels <= MOST_FLAT_CHANNELS)

    def runs_flat(self, op: RunningSum) -> bool:
        return True

    def pack(self, op: RunningSum, request: Request) -> list[Packed]:
        samples = request.node.channels if request.interleaved else 1
        runs = PATCH_SAMPLES // (samples * op.length)
        # Each patch transposes one run again, so with few runs it does better to spill into L2.
        columns = op.length * (runs if runs >= 5 else max(2, min(8, 3000 // (samples * op.length))))
        vectors = (2 * (columns + op.length) * samples + 64) if op.axis else 4 * op.length
        variant = request.variant("running_sum", request.along_rows, (op.axis,))
        return [
            Packed(variant, {"count": op.length, "inputs": columns}, vectors * host_unit().width)
        ]
