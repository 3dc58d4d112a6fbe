"""Exact sums, and maxima."""

import numpy as np

from haloband.planner.image import Array
from haloband.workers.cpu.abi import SUM_BITS, SUM_DIGITS, SUM_UNIT
from haloband.workers.statistics.base import Found, Gatherer, tallied


class Sums(Gatherer):
    """A part is as `leaves.exact_sum` makes it."""

    def part(self, samples: Array) -> Array:
        return tallied("exact_sum", samples, (SUM_DIGITS + 3,), 0, 0)

    def combined(self, a: Array, b: Array) -> Array:
        whole: Array = a + b
        # Carrying keeps digits small however many parts there are. It leaves them signed.
        carries = whole[..., : SUM_DIGITS - 1] + (1 << SUM_BITS - 1) >> SUM_BITS
        whole[..., : SUM_DIGITS - 1] -= carries << SUM_BITS
        whole[..., 1:SUM_DIGITS] += carries
        return whole

    def concluded(self, whole: Array) -> list[Found]:
        used = np.flatnonzero(whole[..., :SUM_DIGITS].any(axis=(0, 1))).tolist() or [0]
        places = np.array([1 << SUM_BITS * (digit - used[0]) for digit in used], object)
        power = SUM_BITS * used[0] + SUM_UNIT
        totals = whole[..., used].astype(object) @ (places << max(power, 0))
        sums = np.frompyfunc(_quotient, 2, 1)(totals, 1 << max(-power, 0)).astype(float)
        above, below, undefined = np.moveaxis(whole[..., SUM_DIGITS:] > 0, -1, 0)
        sums[above], sums[below], sums[undefined | (above & below)] = np.inf, -np.inf, np.nan
        return list(map(Found, sums))


def _quotient(a: int, b: int) -> float:
    """Rounded once."""
    try:
        return a / b
    except OverflowError:
        return np.inf if a > 0 else -np.inf


class Peaks(Gatherer):
    def part(self, samples: Array) -> Array:
        # Zeros of either sign are equal, and must not depend on which came first.
        peaks: Array = samples.max(axis=(2, 3)).astype(float) + 0.0
        return peaks

    def combined(self, a: Array, b: Array) -> Array:
        peaks: Array = np.maximum(a, b)
        return peaks

    def concluded(self, whole: Array) -> list[Found]:
        return list(map(Found, whole))
