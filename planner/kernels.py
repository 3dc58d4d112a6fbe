"""Filter kernels, and what can be learned from their weights."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from haloband.planner.errors import RefusedError
from haloband.planner.image import Array

MAX_EXTENT = 1 << 15
"""The most samples that a kernel may span along one axis."""
MAX_WEIGHTS = 1 << 26
"""The most weights in a kernel that is not separable."""
MOST_EQUAL = 256
"""Terms of one sum, alike to three digits."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """A 2-D kernel in float64: one matrix, or a column and a row whose product it is."""

    factors: tuple[Array, ...]

    @cached_property
    def shape(self) -> tuple[int, int]:
        return self.factors[0].shape[0], self.factors[-1].shape[1]

    @cached_property
    def total(self) -> float:
        return math.prod(float(factor.sum()) for factor in self.factors)

    @cached_property
    def averages(self) -> bool:
        """Whether it has no negative weight and some positive one."""
        one_sign = all(factor.min() >= 0 or factor.max() <= 0 for factor in self.factors)
        return one_sign and self.total > 0

    @cached_property
    def is_flat(self) -> bool:
        """Whether all its weights are one number, and not zero."""
        return all(factor[0, 0] and (factor == factor[0, 0]).all() for factor in self.factors)

    def summed(self, axis: int) -> "Kernel":
        """One row or column that has the same effect where samples are equal along `axis`."""
        return Kernel(tuple(factor.sum(axis, keepdims=True) for factor in self.factors))

    def dense(self) -> Array:
        return self.factors[0] if len(self.factors) == 1 else self.factors[0] * self.factors[1]

    def weight(self, row: int, column: int) -> float:
        return math.prod(float(f[row % f.shape[0], column % f.shape[1]]) for f in self.factors)


def separable(column: Array, row: Array) -> Kernel:
    return Kernel((np.asarray(column, float)[:, None], np.asarray(row, float)[None, :]))


def check_extent(extent: float, weights: float = 0) -> None:
    if extent > MAX_EXTENT or weights > MAX_WEIGHTS:
        raise RefusedError(
            f"the kernel would be {extent:.0f} samples wide; the limit is {MAX_EXTENT}, or "
            f"{MAX_WEIGHTS} weights if it is not separable: use a smaller one"
        )


def drifts(weights: Array) -> bool:
    """Whether a float32 sum of some output's terms could miss the accuracy promised.

    Rounding errors mostly cancel. Those of equal terms, as on a flat image, all point one way.
    """
    if weights[0].size <= MOST_EQUAL:
        return False
    leading = np.sort(weights.astype(np.float32).reshape(len(weights), -1).view(np.int32) >> 14)
    first, last = leading[:, :-MOST_EQUAL], leading[:, MOST_EQUAL:]
    return bool(((first == last) & (first << 15 != 0)).any())


def gaussian_weights(sigma: float, order: int, truncate: float) -> Array:
    """Correlation weights of a sampled Gaussian, or of its derivative of `order`."""
    if sigma <= 1e-15:
        return np.ones(1)
    check_extent(2 * truncate * sigma + 1)
    radius = int(truncate * sigma + 0.5)
    x = np.arange(-radius, radius + 1) / sigma
    bell = np.exp(-0.5 * x * x)
    bell /= bell.sum()
    # Derivatives of a Gaussian are Hermite polynomials times it; the flip cancels their sign.
    lower, hermite = np.zeros_like(x), np.ones_like(x)
    for degree in range(order):
        lower, hermite = hermite, x * hermite - degree * lower
    weights: Array = bell * hermite / sigma**order
    return weights


def disk(radius: float) -> Kernel:
    check_extent(2 * radius + 1, (2 * radius + 1) ** 2)
    squares = np.arange(-int(radius), int(radius) + 1) ** 2
    inside = squares[:, None] + squares <= radius * radius
    return Kernel((inside / inside.sum(),))


def low_rank(matrix: Array, most: int, tolerance: float, *, signed: bool) -> list[Kernel]:
    """Up to `most` separable kernels that add up to `matrix`, or none.

    One kernel must match every weight to `tolerance`, zeros included. Several are allowed if
    `signed` and there are no zeros, since their terms cancel rather than vanish; they must match
    on the whole, and cancel little.
    """
    size = np.abs(matrix)
    rest, gross, terms = matrix, 0.0, []
    for _ in range(most if signed and size.min() > 0 else min(most, 1)):
        row, column = np.unravel_index(np.abs(rest).argmax(), rest.shape)
        if not rest[row, column]:
            break
        term = separable(rest[:, column] / rest[row, column], rest[row])
        terms.append(term)
        rest = rest - term.dense()
        gross += math.prod(float(np.abs(factor).sum()) for factor in term.factors)
        error = np.abs(rest)
        if (error <= tolerance * size).all():
            return terms if gross <= 4 * size.sum() else []
        if len(terms) > 1 and error.sum() <= tolerance * size.sum() and gross <= 4 * size.sum():
            # A bright sample under a faint weight must not be swamped by the terms' rounding.
            return terms if size.min() >= 1e-3 * size.max() else []
    return []
