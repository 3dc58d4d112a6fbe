"""Small transforms, unrolled, for the leaves of either device."""

import cmath
import math
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from haloband.workers.operand import Operand

V = TypeVar("V", bound=Operand)


def weighted_sum(terms: Sequence[V], weights: Sequence[float]) -> V:
    """With constant weights. Those of 0, 1 and -1 cost no product."""
    pairs = sorted(zip(weights, terms, strict=True), key=lambda pair: pair[0] != 1)
    (weight, total), *rest = (pair for pair in pairs if abs(pair[0]) > 1e-9)
    total = total if weight == 1 else total * weight
    for weight, term in rest:
        if abs(abs(weight) - 1) < 1e-9:
            total = total + term if weight > 0 else total - term
        else:
            total = term.fma(weight, total)
    return total


class Complex(NamedTuple, Generic[V]):
    real: V
    imag: V

    def plus(self, other: "Complex[V]", real: float = 1, imag: float = 0) -> "Complex[V]":
        """This plus `other` times a constant, in as few operations as the constant allows."""
        (a, b), (c, d) = self, other
        return Complex(
            weighted_sum([a, c, d], [1, real, -imag]), weighted_sum([b, d, c], [1, real, imag])
        )

    def times(self, other: "Complex[V]") -> "Complex[V]":
        (a, b), (c, d) = self, other
        return Complex(a.fma(c, -(b * d)), a.fma(d, b * c))

    def swapped(self) -> "Complex[V]":
        """Swapping parts before and after a transform makes it the inverse."""
        return Complex(self.imag, self.real)


def dft(points: Sequence[Complex[V]]) -> list[Complex[V]]:
    """A small transform, unrolled. Its length is a power of two, or three times one."""
    count = len(points)
    if count == 1:
        return list(points)
    if count == 3:
        both, gap = points[1].plus(points[2]), points[1].plus(points[2], -1)
        middle, sine = points[0].plus(both, -0.5), math.sqrt(0.75)
        return [points[0].plus(both), middle.plus(gap, 0, -sine), middle.plus(gap, 0, sine)]
    upper, lower = [], []
    for k, (even, odd) in enumerate(zip(dft(points[::2]), dft(points[1::2]), strict=True)):
        turn = cmath.exp(-2j * math.pi * k / count)
        real, imag = turn.real, turn.imag
        if min(abs(real), abs(imag)) > 1e-9:
            odd, imag = odd.plus(odd, 0, imag / real), 0
        upper.append(even.plus(odd, real, imag))
        lower.append(even.plus(odd, -real, -imag))
    return upper + lower
