"""`round_sum(tallies, planes, sums, 0)`: what `exact_sum` tallied, rounded once to float64.

The tallies are used up.
"""

import numpy as np

from haloband.workers.cpu.abi import SUM_BITS, SUM_DIGITS, SUM_UNIT, Variant
from haloband.workers.cpu.leaves.emitter import Leaf, integers_at, numbers_at
from haloband.workers.cpu.unit import Unit

floats_at = numbers_at(np.float64)
MASK = (1 << SUM_BITS) - 1
KEPT = 62
"""Leading bits. The last also stands for all below it, so that ties are told apart."""


def build(unit: Unit, variant: Variant) -> Leaf:
    def round_sum(tallies: int, planes: int, sums: int, _: int) -> None:
        for plane in range(planes):
            digits, sign = integers_at(tallies + 8 * (SUM_DIGITS + 3) * plane), 1
            # A carry of -1 from the top shows a negative sum, which is then carried negated.
            for turn in range(2):
                carry = 0
                for place in range(SUM_DIGITS):
                    carry += sign * digits[place]
                    digits[place], carry = carry & MASK, carry >> SUM_BITS
                if turn or not carry:
                    break
                sign = -1
            leading, length, power = 0, 0, SUM_UNIT
            for place in range(SUM_DIGITS - 1, -1, -1):
                digit, taken = digits[place], min(SUM_BITS, KEPT - length)
                left = SUM_BITS - taken
                leading = leading << taken | digit >> left | int(digit & (1 << left) - 1 > 0)
                while leading >> length:
                    length += 1
                power += left
            total = float(sign * leading)
            for _ in range(abs(power) // SUM_BITS if leading else 0):
                total *= 2.0**SUM_BITS if power > 0 else 2.0**-SUM_BITS
            rest = float(1 << abs(power) % SUM_BITS)
            total = total * rest if power > 0 else total / rest
            above, below = digits[SUM_DIGITS] > 0, digits[SUM_DIGITS + 1] > 0
            if digits[SUM_DIGITS + 2] or (above and below):
                total = np.nan
            elif above or below:
                total = np.inf if above else -np.inf
            floats_at(sums)[plane] = total

    return round_sum
