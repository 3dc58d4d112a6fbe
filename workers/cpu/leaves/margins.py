"""Padding the columns of a ring's rows in place. Rows are padded by their table instead.

The view is the padded one. For each column from `call.phase_x` on, `call.table` gives the column
to copy, or `CONSTANT` for the value at `call.weights`.
"""

from haloband.workers.cpu.abi import CONSTANT, Variant
from haloband.workers.cpu.leaves.emitter import Leaf, call_at, integers_at, numbers_at
from haloband.workers.cpu.unit import Unit


def build(unit: Unit, variant: Variant) -> Leaf:
    samples_at = numbers_at(variant.dtype)

    def leaf(at: int, arena: int, top: int, bottom: int) -> None:
        call = call_at(at)
        view = call.views[0]
        rows, origins = integers_at(arena + view.rows), integers_at(call.table)
        constant = samples_at(call.weights)[0]
        for y in range(top, bottom):
            row = rows[y] + view.shift
            for x in range(call.left, call.right):
                origin = origins[x - call.phase_x]
                target, source = row + x * view.column_pitch, row + origin * view.column_pitch
                for channel in range(call.channels):
                    offset = channel * view.channel_pitch
                    value = constant if origin == CONSTANT else samples_at(source + offset)[0]
                    samples_at(target + offset)[0] = value

    return leaf
