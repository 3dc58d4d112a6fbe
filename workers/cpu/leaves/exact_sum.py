"""The exact sum of each plane, as a long number in fixed point.

A plane's tallies are its `SUM_DIGITS` signed digits, least first and not carried, and then counts
of infinity, minus infinity and NaN. They hold 2³¹ samples.
"""

import numpy as np

from haloband.workers.cpu.abi import SUM_BITS, SUM_DIGITS, SUM_UNIT, Variant
from haloband.workers.cpu.leaves.emitter import Leaf, integers_at
from haloband.workers.cpu.leaves.tally import tally
from haloband.workers.cpu.unit import Unit


def build(unit: Unit, variant: Variant) -> Leaf:
    kind = np.finfo(variant.dtype)
    fraction, highest, mask = kind.nmant, (1 << kind.nexp) - 1, (1 << SUM_BITS) - 1
    lowest = kind.minexp - fraction - SUM_UNIT

    def add(bits: int, plane: int, tallies: int, _: int, __: int) -> None:
        digits = integers_at(tallies + 8 * (SUM_DIGITS + 3) * plane)
        exponent, mantissa = bits >> fraction & highest, bits & (1 << fraction) - 1
        if exponent == highest:
            digits[SUM_DIGITS + (2 if mantissa else int(bits < 0))] += 1
        else:
            normal, sign = int(exponent > 0), bits >> 63 | 1
            place, mantissa = lowest + exponent - normal, mantissa | normal << fraction
            digit, shift = place // SUM_BITS, place % SUM_BITS
            rest = mantissa >> SUM_BITS - shift
            digits[digit] += sign * (mantissa << shift & mask)
            digits[digit + 1] += sign * (rest & mask)
            digits[digit + 2] += sign * (rest >> SUM_BITS)

    return tally(variant, add)
