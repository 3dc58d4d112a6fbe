"""Pointwise functions, for every device. NaN passes through all but those that are about it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from haloband.workers.operand import Operand

V = TypeVar("V", bound=Operand)

# ln 2 in two parts, the first short enough that its multiples are exact.
LN2_HIGH = 0.693145751953125
LN2_LOW = 1.42860682030941723212e-6


def _polynomial(x: V, coefficients: Sequence[float]) -> V:
    """Coefficients run from the constant term up."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def _exp_parts(x: V) -> tuple[V, V]:
    """`scale` and `excess` with exp(x) = scale * (1 + excess). `scale` ends at 0 and infinity."""
    fraction, bias, degree = (23, 127, 7) if x.single else (52, 1023, 13)
    x = x.at_least(-bias * math.log(2)).at_most((bias + 1) * math.log(2))
    # Adding this leaves the rounded exponent, with its bias, in the lowest bits.
    magic = 1.5 * 2**fraction + bias
    shifted = x.fma(1 / math.log(2), magic)
    power = shifted - magic
    rest = power.fma(-LN2_LOW, power.fma(-LN2_HIGH, x))
    scale = (shifted.reinterpreted() << fraction).reinterpreted()
    return scale, rest * _polynomial(rest, [1 / math.factorial(n + 1) for n in range(degree)])


def exp(x: V) -> V:
    scale, excess = _exp_parts(x)
    return scale * (excess + 1)


def sigmoid(x: V) -> V:
    return 1 / (exp(-x) + 1)


def _expm1(x: V) -> V:
    """For `x` <= 0."""
    scale, excess = _exp_parts(x)
    return scale.fma(excess, scale - 1)


def _log_ratio(s: V) -> V:
    """log((1 + s) / (1 - s)), for `s` up to a third."""
    terms = 8 if s.single else 17
    return s * _polynomial(s * s, [2 / (2 * n + 1) for n in range(terms)])


def log(x: V) -> V:
    fraction = 23 if x.single else 52
    tiny = x < 2.0 ** (-126 if x.single else -1022)
    raw = (x * 2.0**fraction).where(tiny, x).reinterpreted()
    # The power of two that leaves a mantissa between three quarters and one and a half.
    power = (raw - x.like(0.75).reinterpreted()) >> fraction
    mantissa = (raw - (power << fraction)).reinterpreted()
    whole = power.to_float() - x.like(fraction).where(tiny, 0)
    value = whole.fma(math.log(2), _log_ratio((mantissa - 1) / (mantissa + 1)))
    edge = x.like(-math.inf).where(x.compare("==", 0), x.unless(x < 0, math.nan))
    return value.where((x > 0) & (x < math.inf), edge)


def softplus(x: V) -> V:
    small = exp(-abs(x))
    return x.at_least(0) + _log_ratio(small / (small + 2))


def maximum(a: V, b: V) -> V:
    return a.at_least(b).unless(b.is_nan(), b)


def tanh(x: V) -> V:
    less_one = _expm1(x.apply("fabs") * -2)
    return (less_one / (less_one + 2)).apply("copysign", x)


def _erfc(size: V) -> V:
    """For `size` >= 0, to 1.5e-7: formula 7.1.26 of Abramowitz and Stegun."""
    t = 1 / size.fma(0.3275911, 1)
    series = [0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]
    return t * _polynomial(t, series) * exp(-(size * size))


def gelu(x: V) -> V:
    tail = _erfc(abs(x) * math.sqrt(0.5)) * 0.5
    return x * tail.where(x < 0, 1 - tail)


def hypot(a: V, b: V) -> V:
    """Scaled by a power of two where the squares would overflow or vanish."""
    bound = 2.0 ** (60 if a.single else 500)
    shrink = 2.0 ** (-90 if a.single else -600)
    size = abs(a) + abs(b)
    scale = a.like(shrink).where(size > bound, a.like(1 / shrink).where(size < 1 / bound, 1))
    back = a.like(1 / shrink).where(size > bound, a.like(shrink).where(size < 1 / bound, 1))
    a, b = a * scale, b * scale
    return a.fma(a, b * b).apply("sqrt") * back


def rescale(total: V, sums: V, weight: V, centre: V | None = None) -> V:
    value = (sums * (total / weight)).where(weight.compare("!=", 0), math.nan)
    return value if centre is None else centre.where(centre.is_nan(), value)


def integer_range(dtype: np.dtype[Any]) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def marked(value: V, raw: V, dtype: np.dtype[Any], marker: V | None) -> tuple[V, V]:
    """The integers to store, and which of them are clipped. `raw` is `value` rounded and saturated.

    NaN becomes the marker. No valid sample may equal it: one that would takes its nearer neighbour.
    """
    low, high = integer_range(dtype)
    rounded, holes = value.apply("rint"), value.is_nan()
    clipped = ~((rounded >= low) & (rounded < high + 1))
    if marker is None:
        return raw, clipped
    taken = raw.compare("==", marker)
    down = (rounded >= high) | ((value < rounded) & (rounded > low))
    moved = (raw - 1).where(down, raw + 1).where(taken, raw)
    return marker.where(holes, moved), (clipped | taken) & ~holes


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "copy": lambda x: x,
    "constant": lambda _, value: value,
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "neg": lambda x: -x,
    "max": maximum,
    "min": lambda a, b: a.at_most(b).unless(b.is_nan(), b),
    "sqrt": lambda x: x.apply("sqrt"),
    "floor": lambda x: x.apply("floor"),
    "ceil": lambda x: x.apply("ceil"),
    "round": lambda x: x.apply("rint"),
    "inverse_or_zero": lambda x: (1 / x).unless(x.compare("==", 0), 0),
    "exp": exp,
    "log": log,
    "erf": lambda x: (1 - _erfc(abs(x))).apply("copysign", x),
    "fma": Operand.fma,
    "over": lambda x, weight: (x / weight).where(weight > 0, x * 0),
    "abs": abs,
    "hypot": hypot,
    "clip": lambda x, low, high: x.at_least(low).at_most(high),
    "above": lambda x, value: x.like(1).where(x > value, 0),
    "where": lambda truth, x, other: x.where(truth > 0, other),
    "relu": lambda x: x.at_least(0),
    "relu6": lambda x: x.at_least(0).at_most(6),
    "leaky_relu": lambda x, slope=0.01: (x * slope).where(x < 0, x),
    "sigmoid": sigmoid,
    "tanh": tanh,
    "silu": lambda x: x * sigmoid(x),
    "gelu": gelu,
    "hardswish": lambda x: x * x.fma(1 / 6, 0.5).at_least(0).at_most(1),
    "hard_sigmoid": lambda x, slope, shift: x.fma(slope, shift).at_least(0).at_most(1),
    "gelu_tanh": lambda x: x * sigmoid(x * (x * x).fma(0.044715, 1) * math.sqrt(8 / math.pi)),
    "elu": lambda x, scale: (_expm1(x.at_most(0)) * scale).where(x < 0, x),
    "softplus": softplus,
    "softsign": lambda x: x / (abs(x) + 1),
    "mish": lambda x: x * tanh(softplus(x)),
    "known": lambda x: x.unless(x.is_nan(), 0),
    "square": lambda x: x * x,
    "known_square": lambda x: (x * x).unless(x.is_nan(), 0),
    "known_or": lambda x, other: x.unless(x.is_nan(), other),
    "validity": lambda x: x.like(0).where(x.is_nan(), 1),
    "holes_of": lambda x, source: x.unless(source.is_nan(), source),
    "rescale": rescale,
    "watch": lambda x: x,
}
FINDS_HOLES: dict[str, Callable[..., Any]] = {
    "watch": lambda x: x.is_nan(),
    "rescale": lambda total, _, weight, centre=None: weight.compare("!=", total),
}
"""The lanes in which these functions meet a hole. The driver is told."""
