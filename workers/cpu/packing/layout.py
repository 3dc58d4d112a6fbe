"""Changes of layout."""

from haloband.workers.cpu.packing.base import Packed, Packer, Request
from haloband.workers.cpu.tasks import Relayout, Upright
from haloband.workers.cpu.unit import host_unit


class RelayoutPacker(Packer):
    def pack(self, op: Relayout, request: Request) -> Packed:
        node, unit = request.node, host_unit()
        few = node.channels if node.channels <= 4 and request.dense else 0
        along = ("channels", "x") if request.interleaved else ("x", "channels")
        variant = request.variant("relayout", along, (int(request.interleaved), few))
        return Packed(variant, scratch=unit.width * unit.lanes(node.dtype))


class UprightPacker(Packer):
    def pack(self, op: Upright, request: Request) -> Packed:
        return Packed(request.variant("upright", "x"))
