"""One pass of a radix search: `histogram(planes, tallies, prefixes, settled)`.

A sample's key is its bits, changed to sort as the numbers do. Each plane has four `prefixes` of
`settled` bits, or one of none. For the first of them that a key starts with, its next digit is
counted. Each prefix has a tally for every digit and one more, where a first pass counts NaN.
"""

import numpy as np

from haloband.planner.layers.statistics import BINS, DIGIT
from haloband.workers.cpu.abi import Variant
from haloband.workers.cpu.leaves.emitter import Leaf, integers_at
from haloband.workers.cpu.leaves.tally import tally
from haloband.workers.cpu.unit import Unit


def build(unit: Unit, variant: Variant) -> Leaf:
    kind = np.finfo(variant.dtype)
    width, size, infinity = kind.bits, (1 << kind.bits - 1) - 1, (1 << kind.nexp) - 1 << kind.nmant

    def count(bits: int, plane: int, tallies: int, prefixes: int, settled: int) -> None:
        key = bits ^ (bits >> 63 | ~size)
        digit = key >> width - settled - DIGIT & (1 << DIGIT) - 1
        if not settled:
            integers_at(tallies)[
                plane * BINS + (BINS - 1 if bits & size > infinity else digit)
            ] += 1
        elif bits & size <= infinity:
            prefix = key >> width - settled & (1 << settled) - 1
            for number in range(4 * plane, 4 * plane + 4):
                if prefix == integers_at(prefixes)[number]:
                    integers_at(tallies)[number * BINS + digit] += 1
                    break

    return tally(variant, count)
