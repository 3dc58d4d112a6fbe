"""Triton source in the making: its lines, its arguments, and values whose operators add lines."""

import contextlib
import math
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, final

import numpy as np

from haloband.workers.gpu.script import Address
from haloband.workers.operand import Operand

T = TypeVar("T")
BOOL, INT32, INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)
WARP = 32
"""Threads."""
RESERVED = 4096
"""Bytes at the start of shared memory, which a leaf that addresses it leaves to Triton."""
_REGISTERS = {"bool": "b", "float32": "f", "float64": "d", 1: "c", 2: "h", 4: "r", 8: "l"}
"""How an instruction asks for each type, or else each size."""


class Source(NamedTuple):
    """All that a compiled kernel depends on. No image size is part of it."""

    text: str
    parameters: tuple[tuple[str, int], ...]
    """The type of each, and the bytes to which a pointer is aligned."""
    warps: int
    stages: int
    registers: int | None
    """The most that a thread may take."""
    shared: int
    """Bytes of shared memory, if the leaf addresses that itself."""


class Call(NamedTuple):
    source: Source
    programs: int
    arguments: Sequence[Any]


def type_of(dtype: np.dtype[Any]) -> str:
    return "tl.int1" if dtype == BOOL else f"tl.{dtype.name}"


@final
class Value(Operand):
    """A scalar or a tile. A pointer has the type of its samples."""

    def __init__(self, code: "Code", name: str, dtype: np.dtype[Any]) -> None:
        self.code, self.name, self.dtype = code, name, dtype

    def __str__(self) -> str:
        return self.name

    def new(self, expression: str, dtype: np.dtype[Any] | None = None) -> "Value":
        return self.code.let(expression, self.dtype if dtype is None else dtype)

    @property
    def single(self) -> bool:
        return self.dtype.itemsize == 4

    def like(self, other: Any) -> "Value":
        return other if isinstance(other, Value) else self.code.full(other, self.dtype)

    def binary(self, symbol: str, other: Any) -> "Value":
        if isinstance(other, int) and self.dtype in (INT32, INT64):
            if (symbol, other) in (("+", 0), ("-", 0), ("*", 1), ("//", 1)):
                return self
            return self.new(f"{self} {symbol} {other}")
        other = self.like(other)
        if symbol == "/" and self.single:
            return self.new(f"tl.div_rn({self}, {other})")
        return self.new(f"{self} {symbol} {other}", np.result_type(self.dtype, other.dtype))

    def compare(self, relation: str, other: Any) -> "Value":
        other = self.like(other)
        if relation == "!=" and self.dtype.kind == "f":
            return self.compare("<", other) | self.compare(">", other)
        return self.new(f"{self} {relation} {other}", BOOL)

    def where(self, condition: Any, other: Any) -> "Value":
        return self.new(f"tl.where({condition}, {self}, {self.like(other)})")

    def apply(self, name: str, *others: Any) -> "Value":
        if name == "copysign":
            sign = self.like(others[0]).reinterpreted() & -(1 << 8 * self.dtype.itemsize - 1)
            return (abs(self).reinterpreted() | sign).reinterpreted()
        if name == "rint":
            whole, size = 2.0 ** np.finfo(self.dtype).nmant, abs(self)
            return (size + whole - whole).where(size < whole, size).apply("copysign", self)
        name = {"fabs": "abs", "sqrt": "sqrt_rn" if self.single else "sqrt"}.get(name, name)
        operands = ", ".join(str(self.like(each)) for each in (self, *others))
        return self.new(f"tl.{name}({operands})")

    def is_nan(self) -> "Value":
        return self.new(f"{self} != {self}", BOOL)

    def reinterpreted(self) -> "Value":
        dtype = np.dtype(f"{'i' if self.dtype.kind == 'f' else 'f'}{self.dtype.itemsize}")
        return self.new(f"tl.cast({self}, {type_of(dtype)}, bitcast=True)", dtype)

    def to_float(self) -> "Value":
        return self.to(np.dtype(f"f{self.dtype.itemsize}"))

    def __neg__(self) -> "Value":
        return self * -1

    def __invert__(self) -> "Value":
        return self.new(f"{self} == 0")

    def to(self, dtype: np.dtype[Any]) -> "Value":
        if dtype == self.dtype:
            return self
        return self.code.let(f"tl.cast({self}, {type_of(dtype)})", dtype)

    def plus(self, offset: "Value | int") -> "Value":
        """This pointer, so many samples on."""
        return self.code.let(f"{self} + {offset}", self.dtype)

    def load(self, mask: "Value | None" = None) -> "Value":
        """Zero where `mask` is false."""
        if self.code.bare:
            bits = 8 * self.dtype.itemsize
            text = f"mov.b{max(bits, 16)} $0, 0; @$2 ld.global.b{bits} $0, [$1];"
            operands = self._address, mask or self.code.full(True, BOOL)
            return self.new(_ptx(text, operands, self.dtype, pure=True))
        rest = f", mask={mask}, other=0" if mask else ""
        return self.new(f"tl.load({self}{rest})")

    def store(self, value: "Value", mask: "Value") -> None:
        if self.code.bare:
            text = f"@$3 st.global.b{8 * self.dtype.itemsize} [$1], $2;"
            self.code.ptx(text, self._address, value, mask)
        else:
            self.code.do(f"tl.store({self}, {value}, mask={mask})")

    def prefetch(self) -> None:
        """The pointers need not be valid."""
        self.new(_ptx("prefetch.global.L1 [$1];", [self._address], INT32))

    @property
    def _address(self) -> "Value":
        return self.new(f"tl.cast({self}, tl.int64)", INT64)

    def most(self, axis: int | None = None) -> "Value":
        """The maximum of integers: of them all, or along an axis that is kept."""
        along = "" if axis is None else f", {axis}, keep_dims=True"
        return self.code.let(f"tl.max({self}{along})", self.dtype)

    def digit(self, base: "Value | int") -> tuple["Value", "Value"]:
        """The remainder, and then the quotient."""
        return self % base, self // base


def _ptx(text: str, operands: Sequence[Value], dtype: np.dtype[Any], *, pure: bool = False) -> str:
    kinds = (dtype, *(each.dtype for each in operands))
    forms = ",".join(_REGISTERS.get(kind.name) or _REGISTERS[kind.itemsize] for kind in kinds)
    listed = ", ".join(map(str, operands))
    return f"ptx({text!r}, '={forms}', [{listed}], {type_of(dtype)}, {pure}, 1)"


class Variable:
    """A value that loops and branches may change."""

    def __init__(self, first: Value) -> None:
        # Triton would miss that a loop passes a value between variables that start as one.
        self._held = first.code.fresh(f"tl.where(True, {first}, {first})", first.dtype)

    @property
    def value(self) -> Value:
        return self._held.code.fresh(self._held.name, self._held.dtype)

    @value.setter
    def value(self, value: Value) -> None:
        self._held.code.do(f"{self._held} = {value}")


class Code:
    """One kernel. An expression that is already in scope is not written again."""

    def __init__(self) -> None:
        self.bare = False
        """Whether loads and stores are hidden from Triton, as instructions of one sample each.

        It then seeks no layout for them, which takes minutes in a kernel of thousands of lines.
        """
        self._functions: list[str] = []
        self._head: list[str] = []
        self._body: list[str] = []
        self._scopes: list[dict[Hashable, Any]] = [{}]
        self._parameters: list[tuple[str, int]] = []
        self._arguments: list[Any] = []
        self._count = 0

    def do(self, statement: str) -> None:
        self._body.append("    " * len(self._scopes) + statement)

    def fresh(self, expression: str, dtype: np.dtype[Any]) -> Value:
        value = self._named(dtype)
        self.do(f"{value} = {expression}")
        return value

    def let(self, expression: str, dtype: np.dtype[Any]) -> Value:
        return self.remembered(expression, lambda: self.fresh(expression, dtype))

    def remembered(self, key: Hashable, make: Callable[[], T], *, anywhere: bool = False) -> T:
        """`make()`, once in this block; with `anywhere`, once in the kernel."""
        scope = next((s for s in self._scopes if key in s), self._scopes[0 if anywhere else -1])
        if key not in scope:
            scope[key] = make()
        found: T = scope[key]
        return found

    def ptx(self, text: str, *operands: Value, dtype: np.dtype[Any] = INT32) -> Value:
        """An instruction that keeps its place. `$0` is its result, and operands follow."""
        return self.fresh(_ptx(text, operands, dtype), dtype)

    def halves(self, pairs: Value) -> tuple[Value, Value]:
        """Parts a tile whose last axis is two long."""
        first, second = self._named(pairs.dtype), self._named(pairs.dtype)
        self.do(f"{first}, {second} = tl.split({pairs})")
        return first, second

    def full(self, number: float, dtype: np.dtype[Any], shape: Sequence[int] = ()) -> Value:
        if dtype.kind != "f":
            text = str(int(number))
        else:
            text = repr(float(number)) if math.isfinite(number) else f"float('{number}')"
        return self.let(f"tl.full({list(shape)}, {text}, {type_of(dtype)})", dtype)

    def lanes(self, count: int, axis: int = 0, axes: int = 1) -> Value:
        """Numbers from zero, along one axis of a tile."""
        index = ", ".join(":" if each == axis else "None" for each in range(axes))
        return self.let(f"tl.arange(0, {count})[{index}]", INT32)

    def program(self) -> Value:
        return self.let("tl.program_id(0)", INT32)

    def number(self, key: Hashable, value: float, dtype: np.dtype[Any] = INT32) -> Value:
        """An argument, which is the same one for the same `key`."""
        if dtype.kind == "f":
            kind, form = f"fp{8 * dtype.itemsize}", f"tl.full([], {{}}, {type_of(dtype)})"
            with np.errstate(over="ignore"):
                return self._argument(key, float(dtype.type(value)), (kind, 1), form, dtype)
        form = f"tl.cast({{}}, {type_of(dtype)})"
        return self._argument(key, int(value), (f"i{8 * dtype.itemsize}", 1), form, dtype)

    def pointer(self, address: Address | int, dtype: np.dtype[Any], aligned: int = 16) -> Value:
        kind = f"*{dtype.kind.replace('f', 'fp')}{8 * dtype.itemsize}"
        form = f"tl.cast({{}}, tl.pointer_type({type_of(dtype)}))"
        return self._argument((address, dtype, aligned), address, (kind, aligned), form, dtype)

    @contextlib.contextmanager
    def loop(self, count: Value | int, step: int = 1, **hints: int) -> Iterator[Value]:
        index = self._named(INT32)
        more = "".join(f", {name}={value}" for name, value in hints.items())
        with self.block(f"for {index} in tl.range(0, {count}, {step}{more})"):
            yield self.let(f"tl.cast({index}, tl.int32)", INT32)

    @contextlib.contextmanager
    def block(self, opening: str) -> Iterator[None]:
        self.do(f"{opening}:")
        self._scopes.append({})
        yield
        self._scopes.pop()

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """Code that changes no outer variable, as a function of its own.

        Triton looks at every name in scope for each loop and branch, which is slow in a long leaf.
        """
        outer, self._body = self._body, []
        self._scopes.append({})
        yield
        self._scopes.pop()
        text, self._body = "\n".join(self._body), outer
        made = re.findall(r"\b(v\d+) (?:=|in) ", text)
        given = (name for name in dict.fromkeys(re.findall(r"\bv\d+\b", text)) if name not in made)
        call = f"part{len(self._functions)}({', '.join(given)})"
        self._functions.append(f"@jit\ndef {call}:\n{text}")
        self.do(call)

    def call(
        self,
        name: str,
        programs: int,
        warps: int,
        stages: int = 1,
        registers: int | None = None,
        shared: int = 0,
    ) -> Call:
        names = ", ".join(f"a{number}" for number in range(len(self._parameters)))
        text = "\n".join(
            [*self._functions, f"@jit\ndef {name}({names}):", *self._head, *self._body, ""]
        )
        source = Source(text, tuple(self._parameters), warps, stages, registers, shared)
        return Call(source, programs, self._arguments)

    def _named(self, dtype: np.dtype[Any]) -> Value:
        self._count += 1
        return Value(self, f"v{self._count}", dtype)

    def _argument(
        self, key: Hashable, given: Any, parameter: tuple[str, int], form: str, dtype: np.dtype[Any]
    ) -> Value:
        """The interpreter passes plain numbers, so `form` gives each its type."""

        def add() -> Value:
            value = self._named(dtype)
            self._head.append(f"    {value} = {form.format(f'a{len(self._parameters)}')}")
            self._parameters.append(parameter)
            self._arguments.append(given)
            return value

        return self.remembered(("argument", key), add, anywhere=True)
