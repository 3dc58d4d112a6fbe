"""Winograd layers: transformed weights, the product's registers and the size of a batch."""

import numpy as np

from haloband.planner.graph import Node
from haloband.planner.image import Array
from haloband.planner.layers.winograd import POINTS, TILE, Winograd
from haloband.planner.ranges import ceil_to
from haloband.planner.stages import Stage
from haloband.workers.cpu.packing.base import Packed, Packer, Request, in_blocks, least_waste
from haloband.workers.cpu.unit import host_unit
from haloband.workers.once import once

CACHED_WEIGHTS = 1 << 20
"""Weights of more bytes come from afar for each batch, so their batches are larger."""


class WinogradPacker(Packer):
    def interleaved(self, node: Node, inherited: bool, stage: Stage) -> bool:
        return True

    def pack(self, op: Winograd, request: Request) -> Packed:
        unit, dtype = host_unit(), request.node.dtype
        lanes, (outputs, inputs, size, _) = unit.lanes(dtype), op.weights.shape
        outputs //= op.groups
        vectors = least_waste(outputs, range(1, unit.accumulators // 6 + 1), lanes)
        tiles, depth = min(unit.accumulators // vectors, 12), vectors * lanes
        grouped = op.weights.reshape(op.groups, outputs, inputs, size, size)
        weights, direct = once(
            op,
            dtype,
            lambda: (
                in_blocks(_transformed(grouped), depth, dtype),
                in_blocks(grouped.transpose(0, 1, 3, 4, 2), lanes, dtype),
            ),
        )
        count = 48 if weights.nbytes > CACHED_WEIGHTS * op.groups else 24
        wide = ceil_to(max(inputs, ceil_to(outputs, depth)), lanes) // lanes
        # An odd number of cache lines keeps planes off the same cache sets.
        pitch = (ceil_to(wide * count * unit.width, 64) // 64 | 1) * 64
        patch = ceil_to(outputs, lanes) // lanes * TILE**2 * unit.width
        products = patch + (op.side**2 * pitch if outputs > depth else 0)
        fields: dict[str, int | Array] = {
            "weights": weights,
            "table": direct,
            "groups": op.groups,
            "inputs": inputs,
            "count": count,
            "phase_y": op.phase[0],
            "phase_x": op.phase[1],
            "planes": patch,
            "products": products,
            "plane_pitch": pitch,
        }
        shape = (size, tiles, vectors, int(inputs % lanes + outputs % lanes > 0))
        return Packed(
            request.variant("winograd", "channels", shape),
            fields,
            products + op.side**2 * pitch,
        )


def _transformed(weights: Array) -> Array:
    """(groups, outputs, inputs, y, x) as (groups and planes, outputs, inputs)."""
    groups, outputs, inputs, size, _ = weights.shape
    points = np.array([0, *(sign * p for p in POINTS[size] for sign in (1, -1))])
    gaps = points[:, None] - points + np.eye(len(points))
    matrix = np.vstack(
        [np.vander(points, size, increasing=True) / gaps.prod(axis=1)[:, None], np.eye(size)[-1]]
    )
    taps = weights.reshape(groups, outputs * inputs, size * size).swapaxes(1, 2)
    planes = np.empty((groups, len(matrix) ** 2, outputs * inputs), weights.dtype)
    for start in range(0, outputs * inputs, 1 << 14):
        part = slice(start, start + (1 << 14))
        planes[..., part] = np.einsum(
            "pt,gtn->gpn", np.kron(matrix, matrix), taps[..., part].astype(float)
        )
    return planes.reshape(-1, outputs, inputs)
