"""Fourier tiles: the kernel's spectrum, and the exact path that stands behind the leaf."""

import ctypes

from haloband.planner.graph import Node
from haloband.planner.image import Array
from haloband.planner.ops import Fourier
from haloband.planner.stages import Stage
from haloband.workers.cpu.exact import ExactPath
from haloband.workers.cpu.packing.base import Packed, Packer, Request
from haloband.workers.cpu.tiles import Tiles
from haloband.workers.once import once


class FourierPacker(Packer):
    def interleaved(self, node: Node, inherited: bool, stage: Stage) -> bool:
        return False

    def converts(self, op: Fourier, interleaved: bool) -> bool:
        return True

    def pack(self, op: Fourier, request: Request) -> Packed:
        dtype = request.node.dtype

        def prepare() -> tuple[Tiles, Array, ExactPath]:
            tiles = Tiles(op, dtype)
            exact = ExactPath(op, tiles)
            tiles.layout["exact"] = ctypes.cast(exact.callback, ctypes.c_void_p).value
            return tiles, tiles.spectrum(op.weights[0]), exact

        tiles, spectrum, _ = once(op, dtype, prepare)
        fields: dict[str, int | Array] = {"table": tiles.layout, "weights": spectrum}
        return Packed(request.variant("fourier", "x"), fields, tiles.count * dtype.itemsize)
