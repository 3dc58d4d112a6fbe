"""Stencils: taps sorted into runs, or a depthwise layer's weights in blocks of channels."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from haloband.planner.graph import Node
from haloband.planner.image import Array
from haloband.planner.layers.pooling import Maximum
from haloband.planner.ops import Stencil
from haloband.planner.stages import FEW_CHANNELS, Stage
from haloband.workers.cpu.abi import ROWS
from haloband.workers.cpu.packing.base import (
    Packed,
    Packer,
    Request,
    in_blocks,
    streaming,
)
from haloband.workers.cpu.unit import host_unit
from haloband.workers.once import once

Taps = list[tuple[int, int]]
IN_PLACE_ROWS, IN_PLACE_TAPS = 9, 25
"""An image's rows often share cache sets, which a larger window reads too often to bear."""


class StencilPacker(Packer):
    def interleaved(self, node: Node, inherited: bool, stage: Stage) -> bool:
        assert isinstance(node.op, Stencil)
        return (
            stage.interleaved
            if node.op.skips_zeros
            else inherited and node.channels >= FEW_CHANNELS
        )

    def runs_flat(self, op: Stencil) -> bool:
        return op.skips_zeros

    def converts(self, op: Stencil, interleaved: bool) -> bool:
        return op.skips_zeros or not interleaved

    def in_place(self, op: Stencil) -> bool:
        small = op.extent(0) <= IN_PLACE_ROWS and op.weights[0].size <= IN_PLACE_TAPS
        return small or op.stride[0] >= op.extent(0)

    def pack(self, op: Stencil, request: Request) -> Packed:
        node, lanes = request.node, host_unit().lanes(request.node.dtype)
        reduces = "max" if isinstance(op, Maximum) else "sum"
        if request.interleaved and not op.skips_zeros:
            each = np.broadcast_to(op.weights, (node.channels, *op.weights.shape[1:]))
            vectors = 2 if node.channels > lanes else 1
            shape = (4, vectors, int(node.channels % (vectors * lanes) > 0))
            weights = once(
                op,
                (node.channels, node.dtype),
                lambda: in_blocks(each[None], vectors * lanes, node.dtype),
            )
            variant = request.variant("depthwise", "channels", shape)._replace(reduces=reduces)
            return Packed(variant, {"weights": weights, "count": weights[0, 0].nbytes}, 256)
        pixel = node.channels if request.interleaved else 1
        runs = once(op, pixel, lambda: _runs(op, pixel, lanes))
        taps = runs.taps.astype(node.dtype)
        count = taps.shape[1] if len(taps) > 1 else 0
        if runs.across:
            variant = request.variant("stencil_across", request.along_rows, (pixel, *runs.lengths))
            variant = streaming(variant) if request.large else variant
        else:
            rows = ROWS if node.size[0] > 1 else 1
            variant = request.variant("stencil_down", request.along_rows, (rows, *runs.lengths))
            variant = variant._replace(reduces=reduces)
        return Packed(variant, {"table": runs.table, "weights": taps, "count": count})


class Runs(NamedTuple):
    across: bool
    lengths: tuple[int, ...]
    table: Array
    taps: Array
    """By channel, in the order of the table."""


def _runs(op: Stencil, pixel: int, lanes: int) -> Runs:
    """Taps in runs along rows or down columns, whichever shares more loads."""
    present = op.weights[0] != 0 if op.skips_zeros else np.ones(op.weights.shape[1:], bool)
    # Sums are shifted by at most a vector, and each place in a run takes a row of registers.
    roomy = host_unit().accumulators >= 24
    widest = (
        min(lanes // pixel + 1, 5 if roomy and len(present) > 1 else 3)
        if op.stride[1] == op.dilation[1] == 1
        else 1
    )
    tallest = (7 if roomy else 5) if op.stride[0] == op.dilation[0] == 1 else 1
    ways = [_cut(_chains(present, (0, 1)), widest, 3), _cut(_chains(present, (1, 0)), tallest, 4)]
    across, down = (float(sum(map(len, way.values()))) for way in ways)
    across = across if op.skips_zeros else math.inf
    # A run of one tap gains nothing from shifting, and a tile of four rows has less overhead.
    way = ways[0] if across <= down and across < present.sum() else ways[1]
    table: list[int] = []
    for same in way.values():
        table.append(len(same))
        for (row, column), *_ in same:
            table += [row * op.dilation[0], column * op.dilation[1] * pixel]
    order = [tap for same in way.values() for run in same for tap in run]
    rows, columns = np.array(order, int).reshape(-1, 2).T
    taps = np.ascontiguousarray(op.weights[:, rows, columns])
    return Runs(way is ways[0], tuple(way), np.array(table, np.int64), taps)


def _cut(chains: Iterable[Taps], longest: int, usual: int) -> dict[int, list[Taps]]:
    """Runs by length. Few sets of lengths occur, so that few leaves are compiled."""
    chains = list(chains)
    sizes = {len(chain) for chain in chains}
    if len(sizes) == 1 and sizes <= {n for n in (1, 3, 5, 7) if n <= longest}:
        return {sizes.pop(): chains}
    longest = min(longest, usual)
    runs = []
    for chain in chains:
        count = math.ceil(len(chain) / longest)
        runs += [
            chain[len(chain) * k // count : len(chain) * (k + 1) // count] for k in range(count)
        ]
    shortest = longest - 1 if min(map(len, runs), default=1) >= longest - 1 > 0 else 1
    return {n: [run for run in runs if len(run) == n] for n in range(longest, shortest - 1, -1)}


def _chains(present: Array, apart: tuple[int, int]) -> Iterator[Taps]:
    """The longest unbroken lines of taps that lie `apart`."""
    taps = dict.fromkeys(map(tuple, np.argwhere(present).tolist()))
    for row, column in taps:
        if (row - apart[0], column - apart[1]) not in taps:
            chain = []
            while (row, column) in taps:
                chain.append((row, column))
                row, column = row + apart[0], column + apart[1]
            yield chain
