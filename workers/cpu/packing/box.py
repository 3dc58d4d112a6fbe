"""Box sums: the rungs that add up a row, and where their terms lie."""

import itertools
import operator

import numpy as np

from haloband.planner.boxes import BoxSum, ladder
from haloband.workers.cpu.packing.base import Packed, Packer, Request, streaming


class BoxPacker(Packer):
    def runs_flat(self, op: BoxSum) -> bool:
        return True

    def converts(self, op: BoxSum, interleaved: bool) -> bool:
        return True

    def pack(self, op: BoxSum, request: Request) -> Packed:
        node, width = request.node, op.extent(1)
        pixel = (node.channels if request.interleaved else 1) * node.dtype.itemsize
        radices = ladder(width)[1]
        sizes = [*itertools.accumulate(radices, operator.mul, initial=1)]
        terms, start = [], 0
        for rung, size in reversed(list(enumerate(sizes))):
            while start + size <= width:
                terms.append((rung, start * pixel))
                start += size
        rungs = [(radix, size * pixel) for radix, size in zip(radices, sizes, strict=False)]
        shape = (0 if op.in_runs else op.extent(0), len(terms))
        variant = request.variant("box", request.along_rows, shape)
        table, weight = np.array(terms + rungs, np.int64), op.weights[0, 0, :1].astype(node.dtype)
        variant = streaming(variant) if request.large else variant
        return Packed(
            variant,
            {"table": table, "weights": weight, "count": len(rungs)},
            scratch_rows=op.scratch_rows(),
        )
