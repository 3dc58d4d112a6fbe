"""The vector type, and the scalars that address it. Their operators emit LLVM instructions."""

from collections.abc import Sequence
from typing import Any, Self, TypeGuard

import numpy as np
from llvmlite import ir

from haloband.workers.operand import Operand

I1, I8, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
FLOATS = {2: ir.HalfType(), 4: ir.FloatType(), 8: ir.DoubleType()}
ON_FLOATS = {"+": "fadd", "-": "fsub", "*": "fmul", "/": "fdiv"}
ON_INTEGERS = {
    "+": "add",
    "-": "sub",
    "*": "mul",
    "//": "udiv",
    "%": "urem",
    "<<": "shl",
    ">>": "ashr",
    "&": "and_",
    "|": "or_",
    "^": "xor",
}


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


class Value(Operand):
    """A scalar or a vector."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value

    @property
    def element(self) -> ir.Type:
        return getattr(self.value.type, "element", self.value.type)

    @property
    def single(self) -> bool:
        return self.element in (I32, FLOATS[4])

    def new(self, value: ir.Value) -> Self:
        return type(self)(self.builder, value)

    def like(self, other: Any) -> Self:
        if isinstance(other, Value):
            return self.new(other.value)
        number = int(other) if isinstance(self.element, ir.IntType) else float(other)
        return self.new(ir.Constant(self.value.type, number))

    def binary(self, symbol: str, other: Any) -> Self:
        name = (ON_INTEGERS if isinstance(self.element, ir.IntType) else ON_FLOATS)[symbol]
        return self.new(getattr(self.builder, name)(self.value, self.like(other).value))

    def compare(self, relation: str, other: Any) -> Self:
        integer = isinstance(self.element, ir.IntType)
        compare = self.builder.icmp_signed if integer else self.builder.fcmp_ordered
        return self.new(compare(relation, self.value, self.like(other).value))

    def __neg__(self) -> Self:
        return self.new(self.builder.fneg(self.value))

    def where(self, condition: "Value", other: Any) -> Self:
        return self.new(self.builder.select(condition.value, self.value, self.like(other).value))

    def apply(self, name: str, *others: Any) -> Self:
        kind, operands = self.value.type, (self.like(other).value for other in others)
        name = f"llvm.{name}.{type_name(kind)}"
        return self.new(call_llvm(self.builder, name, kind, self.value, *operands))

    def is_nan(self) -> Self:
        return self.new(self.builder.fcmp_unordered("uno", self.value, self.value))

    def reinterpreted(self) -> Self:
        size = 4 if self.single else 8
        integer = isinstance(self.element, ir.IntType)
        return self.cast("bitcast", FLOATS[size] if integer else ir.IntType(8 * size))

    def to_float(self) -> Self:
        return self.cast("sitofp", FLOATS[4 if self.single else 8])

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


class Overlap(Vector):
    """A mask whose other lanes have been done already, and may be loaded and stored again."""


def hides(mask: Vector | None) -> TypeGuard[Vector]:
    """Whether the lanes outside `mask` must not be touched."""
    return mask is not None and not isinstance(mask, Overlap)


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
