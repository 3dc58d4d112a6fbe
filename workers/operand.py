"""A value in a leaf that is being built. Its operators emit code, for a CPU or for a GPU.

Arithmetic is exactly as written: nothing is contracted or reordered behind a tile's back, which
is why a sample has the same bits in whichever tile it falls.
"""

from abc import ABC, abstractmethod
from typing import Any, Self


class Operand(ABC):
    """Floats, signed integers or truth values."""

    @property
    @abstractmethod
    def single(self) -> bool:
        """Whether it has 32 bits."""

    @abstractmethod
    def like(self, other: Any) -> Self:
        """`other`, or a constant of this type."""

    @abstractmethod
    def binary(self, symbol: str, other: Any) -> Self: ...

    @abstractmethod
    def compare(self, relation: str, other: Any) -> Self:
        """False where either side is NaN."""

    @abstractmethod
    def where(self, condition: Any, other: Any) -> Self:
        """This where `condition` holds, and `other` elsewhere."""

    @abstractmethod
    def apply(self, name: str, *others: Any) -> Self:
        """A function whose operands and result have this type, by its name in C."""

    @abstractmethod
    def is_nan(self) -> Self: ...

    @abstractmethod
    def reinterpreted(self) -> Self:
        """A float's bits as an integer, or the reverse."""

    @abstractmethod
    def to_float(self) -> Self:
        """An integer as a float of its width."""

    @abstractmethod
    def __neg__(self) -> Self: ...

    def __add__(self, other: Any) -> Self:
        return self.binary("+", other)

    def __sub__(self, other: Any) -> Self:
        return self.binary("-", other)

    def __rsub__(self, other: Any) -> Self:
        return self.like(other) - self

    def __mul__(self, other: Any) -> Self:
        return self.binary("*", other)

    def __truediv__(self, other: Any) -> Self:
        return self.binary("/", other)

    def __rtruediv__(self, other: Any) -> Self:
        return self.like(other) / self

    def __floordiv__(self, other: Any) -> Self:
        """For operands that are not negative, as is `%`."""
        return self.binary("//", other)

    def __mod__(self, other: Any) -> Self:
        return self.binary("%", other)

    def __lshift__(self, other: Any) -> Self:
        return self.binary("<<", other)

    def __rshift__(self, other: Any) -> Self:
        return self.binary(">>", other)

    def __and__(self, other: Any) -> Self:
        return self.binary("&", other)

    def __or__(self, other: Any) -> Self:
        return self.binary("|", other)

    def __invert__(self) -> Self:
        return self.binary("^", -1)

    def __lt__(self, other: Any) -> Self:
        return self.compare("<", other)

    def __le__(self, other: Any) -> Self:
        return self.compare("<=", other)

    def __gt__(self, other: Any) -> Self:
        return self.compare(">", other)

    def __ge__(self, other: Any) -> Self:
        return self.compare(">=", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def unless(self, condition: Any, other: Any) -> Self:
        return self.like(other).where(condition, self)

    def at_least(self, bound: Any) -> Self:
        """NaN stays NaN, here and in `at_most`."""
        return self.unless(self < bound, bound)

    def at_most(self, bound: Any) -> Self:
        return self.unless(self > bound, bound)

    def __abs__(self) -> Self:
        return self.apply("fabs")

    def fma(self, factor: Any, addend: Any) -> Self:
        return self.apply("fma", factor, addend)
