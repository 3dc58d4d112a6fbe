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
        constant, channels = samples_at(call.weights)[0], call.channels
        across, deeper = view.column_pitch, view.channel_pitch
        for x in range(call.left, call.right):
            origin, start = origins[x - call.phase_x], view.shift + x * across
            back = (x - origin) * across
            if channels == 1 and origin != CONSTANT:
                for y in range(top, bottom):
                    samples_at(rows[y] + start)[0] = samples_at(rows[y] + start - back)[0]
                continue
            for y in range(top, bottom):
                first = rows[y] + start
                for channel in range(channels):
                    target = first + channel * deeper
                    value = constant if origin == CONSTANT else samples_at(target - back)[0]
                    samples_at(target)[0] = value

    return leaf
