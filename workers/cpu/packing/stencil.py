"""Stencils: taps sorted into runs, or a depthwise layer's weights in blocks of channels."""

import math
from collections.abc import Iterator

import numpy as np

from haloband.planner.graph import Node
from haloband.planner.image import Array
from haloband.planner.ops import Stencil
from haloband.planner.stages import Stage
from haloband.workers.cpu.packing.base import Packed, Packer, Request, in_blocks, once
from haloband.workers.cpu.unit import host_unit

MIXED_LENGTHS = (4, 3, 2, 1)
"""One leaf with runs of these lengths serves any kernel."""
IN_PLACE_ROWS = 17
"""A taller window of the input's own rows would crowd a few cache sets."""


class StencilPacker(Packer):
    def interleaved(self, node: Node, inherited: bool, stage: Stage) -> bool:
        assert isinstance(node.op, Stencil)
        return stage.interleaved if node.op.skips_zeros else inherited and node.channels >= 8

    def reads_in_place(self, op: Stencil, interleaved: bool) -> bool:
        return (op.skips_zeros or not interleaved) and op.extent(0) <= IN_PLACE_ROWS

    def pack(self, op: Stencil, request: Request) -> list[Packed]:
        node, lanes = request.node, host_unit().lanes(request.node.dtype)
        if request.interleaved and not op.skips_zeros:
            vectors = 2 if node.channels > lanes else 1
            shape = (4, vectors, int(node.channels % (vectors * lanes) > 0))
            weights = once(
                op, shape, lambda: in_blocks(op.weights[None], vectors * lanes, node.dtype)
            )
            variant = request.variant("depthwise", "channels", shape)
            return [Packed(variant, {"weights": weights, "count": weights[0, 0].nbytes}, 256)]
        samples = node.channels if request.interleaved else 1
        shape, table, taps = once(op, samples, lambda: _runs(op, samples, lanes))
        count = taps.shape[1] if len(taps) > 1 else 0
        fields: dict[str, int | Array] = {
            "table": table,
            "weights": taps.astype(node.dtype),
            "count": count,
        }
        return [Packed(request.variant("stencil", request.along_rows, shape), fields)]


def _runs(op: Stencil, samples: int, lanes: int) -> tuple[tuple[int, ...], Array, Array]:
    """The leaf's shape, its table of runs, and the taps in their order. A pixel has `samples`."""
    present = op.weights[0] != 0 if op.skips_zeros else np.ones(op.weights.shape[1:], bool)
    spacing, apart = 0, (1, 0)
    if len(present) == 1 and op.stride == op.dilation == (1, 1):
        common = math.gcd(samples, lanes)
        if samples // common <= 3 and present.size > lanes // common:
            spacing, apart = samples // common, (0, lanes // common)
    chains = list(_chains(present, apart))
    sizes = {len(chain) for chain in chains}
    lengths: tuple[int, ...] = MIXED_LENGTHS
    if op.stride[0] > 1 or op.dilation[0] > 1 or sizes <= {1}:
        lengths = (1,)
    elif len(sizes) == 1 and sizes <= ({3, 5, 7} if lanes * 4 != 32 else {3, 5}):
        lengths = (*sizes,)
    runs: dict[int, list[Array]] = {length: [] for length in lengths}
    for chain in chains:
        for run in np.array_split(np.array(chain), math.ceil(len(chain) / lengths[0])):
            runs[len(run)].append(run)
    table: list[int] = []
    for same in runs.values():
        table.append(len(same))
        for run in same:
            table += [run[0, 0] * op.dilation[0], run[0, 1] * op.dilation[1] * samples]
    order = np.array([tap for same in runs.values() for run in same for tap in run], int).reshape(
        -1, 2
    )
    taps = np.ascontiguousarray(op.weights[:, order[:, 0], order[:, 1]])
    return (spacing, *lengths), np.array(table, np.int64), taps


def _chains(present: Array, apart: tuple[int, int]) -> Iterator[list[tuple[int, int]]]:
    """The longest unbroken lines of taps that lie `apart`."""
    taps = dict.fromkeys(map(tuple, np.argwhere(present).tolist()))
    for row, column in taps:
        if (row - apart[0], column - apart[1]) not in taps:
            chain = []
            while (row, column) in taps:
                chain.append((row, column))
                row, column = row + apart[0], column + apart[1]
            yield chain
