"""Direct convolution: the layout, the register tile, and weights blocked by output channel."""

from haloband.planner.graph import Node
from haloband.planner.ops import Conv
from haloband.planner.ranges import ceil_to
from haloband.planner.stages import Stage
from haloband.workers.cpu.packing.base import Packed, Packer, Request, in_blocks, least_waste
from haloband.workers.cpu.unit import host_unit
from haloband.workers.once import once

DEEP_TERMS = 256
PATCH_BYTES = 192 << 10
"""The input of a run of planar tiles is read again for every block of outputs."""
WEIGHT_BLOCK_BYTES = 400 << 10
"""A block of weights is read again for every tile, so it has to stay in L2."""


def is_deep(op: Conv) -> bool:
    """Whether a planar tile of few registers would keep reading more than L1 holds."""
    unit = host_unit()
    wide = len(op.weights) // op.groups >= unit.lanes("f4")
    return wide and unit.accumulators < 24 and op.weights[0].size >= DEEP_TERMS


class ConvPacker(Packer):
    def interleaved(self, node: Node, inherited: bool, stage: Stage) -> bool:
        """Whichever layout fills more lanes; a change of layout has to pay for itself."""
        assert isinstance(node.op, Conv)
        lanes, outputs = host_unit().lanes(node.dtype), node.channels // node.op.groups
        across_channels = outputs / ceil_to(outputs, lanes)
        along_rows = node.size[1] / ceil_to(node.size[1], lanes) / min(node.op.stride[1], 3) ** 0.5
        bias = 1.1 if inherited or is_deep(node.op) else 0.9
        return bool(
            across_channels * (1.4 if stage.tiled and outputs >= lanes else bias) > along_rows
        )

    def pack(self, op: Conv, request: Request) -> Packed:
        unit, dtype = host_unit(), request.node.dtype
        lanes, outputs = unit.lanes(dtype), len(op.weights) // op.groups
        grouped = op.weights.reshape(op.groups, outputs, *op.weights.shape[1:])
        fields = {"groups": op.groups, "inputs": op.weights.shape[1]}
        terms = op.weights[0].size
        if not request.interleaved:
            tallest = unit.accumulators // 3
            block = least_waste(outputs, range(min(outputs, tallest // 2), tallest + 1))
            shape = (block, min(unit.accumulators // block, 8))
            weights = once(op, shape, lambda: in_blocks(grouped, block, dtype))
            variant = request.variant("conv_planar", "x", shape)
            tile = op.weights[0, ..., 0].size * shape[1] * unit.width * op.stride[1]
            count = max(1, PATCH_BYTES // tile)
            return Packed(variant, fields | {"weights": weights, "count": count}, 8 * terms)
        widest = unit.accumulators // 6
        if terms * widest * unit.width > WEIGHT_BLOCK_BYTES:
            widest = 2
        vectors = least_waste(outputs, range(1, widest + 1), lanes)
        depth = vectors * lanes
        weights = once(op, depth, lambda: in_blocks(grouped.transpose(0, 1, 3, 4, 2), depth, dtype))
        positions = min(unit.accumulators // vectors, 8 if vectors > 1 else 10)
        variant = request.variant(
            "conv_packed", "channels", (positions, vectors, int(outputs % depth > 0))
        )
        return Packed(variant, fields | {"weights": weights, "count": weights[0, 0].nbytes}, 256)
