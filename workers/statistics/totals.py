"""Exact sums, and maxima."""

import numpy as np

from haloband.planner.image import Array
from haloband.workers.cpu.abi import SUM_BITS, SUM_DIGITS, Variant
from haloband.workers.cpu.cache import leaf_function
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
        tallies, sums = whole.copy(), np.empty(whole.shape[:2])
        leaf_function(Variant("round_sum"))(tallies.ctypes.data, sums.size, sums.ctypes.data, 0)
        return list(map(Found, sums))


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
