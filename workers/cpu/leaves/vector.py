"""The vector type, and the scalars that address it. Their operators emit LLVM instructions.

Arithmetic is exactly as written: nothing is contracted or reordered behind a tile's back, which
is why a sample has the same bits in whichever tile it falls.
"""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from llvmlite import ir

I1, I8, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
FLOATS = {2: ir.HalfType(), 4: ir.FloatType(), 8: ir.DoubleType()}


def element_type(dtype: np.dtype[Any]) -> ir.Type:
    return FLOATS[dtype.itemsize] if dtype.kind == "f" else ir.IntType(8 * dtype.itemsize)


def type_name(kind: ir.Type) -> str:
    """As it appears in the names of LLVM's intrinsics."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{type_name(kind.element)}"
    return str(kind.intrinsic_name)


def call_llvm(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    function = builder.module.globals.get(name) or ir.Function(
        builder.module, ir.FunctionType(result, [argument.type for argument in arguments]), name
    )
    return builder.call(function, arguments)


class Value:
    """A scalar or a vector, of floats, signed integers or truth values."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value

    @property
    def element(self) -> ir.Type:
        return getattr(self.value.type, "element", self.value.type)

    def new(self, value: ir.Value) -> Self:
        return type(self)(self.builder, value)

    def like(self, other: Any) -> Self:
        """`other`, or a constant of this type."""
        if isinstance(other, Value):
            return self.new(other.value)
        number = int(other) if isinstance(self.element, ir.IntType) else float(other)
        return self.new(ir.Constant(self.value.type, number))

    def _binary(self, integer: str, real: str, other: Any) -> Self:
        name = integer if isinstance(self.element, ir.IntType) else real
        return self.new(getattr(self.builder, name)(self.value, self.like(other).value))

    def compare(self, relation: str, other: Any) -> Self:
        """False where either side is NaN."""
        integer = isinstance(self.element, ir.IntType)
        compare = self.builder.icmp_signed if integer else self.builder.fcmp_ordered
        return self.new(compare(relation, self.value, self.like(other).value))

    def __add__(self, other: Any) -> Self:
        return self._binary("add", "fadd", other)

    def __sub__(self, other: Any) -> Self:
        return self._binary("sub", "fsub", other)

    def __rsub__(self, other: Any) -> Self:
        return self.like(other) - self

    def __mul__(self, other: Any) -> Self:
        return self._binary("mul", "fmul", other)

    def __truediv__(self, other: Any) -> Self:
        return self._binary("", "fdiv", other)

    def __rtruediv__(self, other: Any) -> Self:
        return self.like(other) / self

    def __floordiv__(self, other: Any) -> Self:
        """For operands that are not negative, as is `%`."""
        return self._binary("udiv", "", other)

    def __mod__(self, other: Any) -> Self:
        return self._binary("urem", "", other)

    def __lshift__(self, other: Any) -> Self:
        return self._binary("shl", "", other)

    def __rshift__(self, other: Any) -> Self:
        return self._binary("ashr", "", other)

    def __and__(self, other: Any) -> Self:
        return self._binary("and_", "", other)

    def __or__(self, other: Any) -> Self:
        return self._binary("or_", "", other)

    def __invert__(self) -> Self:
        return self._binary("xor", "", -1)

    def __neg__(self) -> Self:
        return self.new(self.builder.fneg(self.value))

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

    def where(self, condition: "Value", other: Any) -> Self:
        """This where `condition` holds, and `other` elsewhere."""
        return self.new(self.builder.select(condition.value, self.value, self.like(other).value))

    def unless(self, condition: "Value", other: Any) -> Self:
        return self.like(other).where(condition, self)

    def at_least(self, bound: Any) -> Self:
        """NaN stays NaN, here and in `at_most`."""
        return self.unless(self < bound, bound)

    def at_most(self, bound: Any) -> Self:
        return self.unless(self > bound, bound)

    def apply(self, name: str, *others: Any) -> Self:
        """One of LLVM's intrinsics whose operands and result have this type."""
        kind, operands = self.value.type, (self.like(other).value for other in others)
        name = f"llvm.{name}.{type_name(kind)}"
        return self.new(call_llvm(self.builder, name, kind, self.value, *operands))

    def __abs__(self) -> Self:
        return self.apply("fabs")

    def fma(self, factor: Any, addend: Any) -> Self:
        return self.apply("fma", factor, addend)

    def is_nan(self) -> Self:
        return self.new(self.builder.fcmp_unordered("uno", self.value, self.value))

    def cast(self, instruction: str, element: ir.Type) -> Self:
        kind = self.value.type
        target = ir.VectorType(element, kind.count) if isinstance(kind, ir.VectorType) else element
        if target == kind:
            return self
        return self.new(getattr(self.builder, instruction)(self.value, target))


class Scalar(Value):
    """One number. Indices and addresses are 64-bit integers."""

    def splat(self, lanes: int) -> "Vector":
        empty = ir.Constant(ir.VectorType(self.element, lanes), ir.Undefined)
        first = Vector(self.builder, self.builder.insert_element(empty, self.value, I32(0)))
        return first.shuffle(first, [0] * lanes)


class Vector(Value):
    """As many samples as one register holds, or a run of them that LLVM splits."""

    @property
    def lanes(self) -> int:
        return int(self.value.type.count)

    def shuffle(self, other: "Vector", order: Sequence[int]) -> "Vector":
        """Lanes picked from this vector followed by `other`."""
        mask = ir.Constant(ir.VectorType(I32, len(order)), list(order))
        return self.new(self.builder.shuffle_vector(self.value, other.value, mask))

    def bits(self) -> Scalar:
        """Truth values as the bits of an integer."""
        packed = self.builder.bitcast(self.value, ir.IntType(self.lanes))
        return Scalar(self.builder, packed).cast("zext", I64)

    def reduce(self, name: str) -> Scalar:
        """`add`, `min` or `max` over the lanes, by halves."""
        rest = self
        while (half := rest.lanes // 2) > 0:
            low, high = (rest.shuffle(rest, range(at, at + half)) for at in (0, half))
            rest = {"add": Vector.__add__, "min": Vector.at_most, "max": Vector.at_least}[name](
                low, high
            )
        return Scalar(self.builder, self.builder.extract_element(rest.value, I32(0)))


def weighted_sum(terms: Sequence[Vector], weights: Sequence[float]) -> Vector:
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


def transposed(rows: Sequence[Vector]) -> list[Vector]:
    """The columns of a square of vectors, by swapping ever larger blocks across the diagonal."""
    square, lanes = list(rows), len(rows)
    for size in (1 << shift for shift in range(lanes.bit_length() - 1)):
        low = [lane + (lanes - size if lane & size else 0) for lane in range(lanes)]
        for row in (row for row in range(lanes) if not row & size):
            upper, lower = square[row], square[row + size]
            square[row] = upper.shuffle(lower, low)
            square[row + size] = upper.shuffle(lower, [lane + size for lane in low])
    return square


def regrouped(vectors: Sequence[Vector], order: Sequence[int]) -> Vector:
    """Lanes picked from any number of vectors laid end to end."""
    lanes = vectors[0].lanes
    result = vectors[0].shuffle(vectors[0], [at % lanes for at in order])
    for index, vector in enumerate(vectors[1:], 1):
        picks = [lanes + at % lanes if at // lanes == index else k for k, at in enumerate(order)]
        result = result.shuffle(vector, picks)
    return result
