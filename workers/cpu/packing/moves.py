"""Leaves that pick and blend samples by tables: resampling, shuffles and channel reductions."""

import numpy as np

from haloband.planner.graph import Node
from haloband.planner.image import Array
from haloband.planner.layers.channels import Reduce, Shuffle
from haloband.planner.layers.resampling import Resample
from haloband.planner.stages import FEW_CHANNELS, Stage
from haloband.workers.cpu.packing.base import Packed, Packer, Request
from haloband.workers.once import once


class ResamplePacker(Packer):
    def interleaved(self, node: Node, inherited: bool, stage: Stage) -> bool:
        return inherited and node.channels >= FEW_CHANNELS

    def pack(self, op: Resample, request: Request) -> Packed:
        node = request.node
        outputs, inputs = node.size[op.axis], node.inputs[0].size[op.axis]

        def tables() -> tuple[Array, Array]:
            index, weights = op.table(outputs, inputs)
            return index.T.astype(np.int32, order="C"), weights.T.astype(node.dtype, order="C")

        index, weights = once(op, (outputs, inputs, node.dtype), tables)
        by_pixel = request.interleaved and (op.axis or not request.dense)
        variant = request.variant(
            "resample", "channels" if by_pixel else request.along_rows, (op.axis, op.taps)
        )
        return Packed(variant, {"table": index, "weights": weights, "count": outputs})


class ShufflePacker(Packer):
    def interleaved(self, node: Node, inherited: bool, stage: Stage) -> bool:
        assert isinstance(node.op, Shuffle)
        consecutive = bool((np.diff(node.op.table, axis=0) == 1).all())
        return inherited and consecutive and node.channels >= FEW_CHANNELS

    def pack(self, op: Shuffle, request: Request) -> Packed:
        _, rows, columns = op.table.shape
        variant = request.variant("shuffle", "channels" if request.interleaved else "x", (columns,))
        return Packed(
            variant, {"table": np.ascontiguousarray(op.table, np.int64), "kernel_y": rows}
        )


class ReducePacker(Packer):
    def interleaved(self, node: Node, inherited: bool, stage: Stage) -> bool:
        return False

    def pack(self, op: Reduce, request: Request) -> Packed:
        return Packed(
            request.variant("reduce", "x")._replace(reduces=op.function), {"inputs": op.inputs}
        )
