"""What tiles are written with, and how they enter Numba."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import intrinsic

from haloband.workers.cpu import abi
from haloband.workers.cpu.leaves.vector import (
    I32,
    I64,
    Scalar,
    Value,
    Vector,
    call_llvm,
    element_type,
    hides,
    type_name,
)
from haloband.workers.cpu.unit import Unit

V = TypeVar("V", bound=Value)
Index = Scalar | int
Leaf = Callable[[int, int, int, int], None]
INT64 = np.dtype(np.int64)


class Variable(Generic[V]):
    """A value that loops and branches change. LLVM keeps it in a register."""

    def __init__(self, first: V) -> None:
        self._first = first
        self._slot = cgutils.alloca_once_value(first.builder, first.value)

    @property
    def value(self) -> V:
        return self._first.new(self._first.builder.load(self._slot))

    @value.setter
    def value(self, new: V) -> None:
        new.builder.store(new.value, self._slot)


class Emitter:
    """Emits the body of one tile, for one vector unit and one type of arithmetic."""

    def __init__(self, builder: ir.IRBuilder, unit: Unit, dtype: str) -> None:
        self.builder, self.unit, self.dtype = builder, unit, np.dtype(dtype)
        self.lanes = unit.lanes(dtype)
        self.element = element_type(self.dtype)
        self._flag: tuple[ir.Value, Callable[[], Scalar]] | None = None

    def flag(self, address: Callable[[], Scalar], chosen: Vector) -> None:
        """Sets a word as the tile returns, if any lane was ever `chosen`. It costs no branch."""
        if not self._flag:
            # The slot is cleared where the tile starts.
            self._flag = cgutils.alloca_once(self.builder, chosen.value.type), address
        slot = self._flag[0]
        self.builder.store((chosen | chosen.new(self.builder.load(slot))).value, slot)

    def _return(self) -> None:
        if self._flag:
            slot, address = self._flag
            with self.when(Vector(self.builder, self.builder.load(slot)).bits() > 0):
                self.store(address(), self.index(1))
        self.builder.ret_void()

    def index(self, value: Index) -> Scalar:
        return value if isinstance(value, Scalar) else Scalar(self.builder, I64(value))

    def constant(self, value: float) -> Vector:
        return Vector(self.builder, ir.VectorType(self.element, self.lanes)(float(value)))

    def ramp(self, element: ir.Type = I32) -> Vector:
        """0, 1, 2 and so on across the lanes."""
        return Vector(self.builder, ir.VectorType(element, self.lanes)(list(range(self.lanes))))

    def first_lanes(self, count: Scalar) -> Vector:
        return self.ramp() < count.cast("trunc", I32).splat(self.lanes)

    @contextmanager
    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Scalar]:
        bounds = (self.index(value).value for value in (start, stop, step))
        with cgutils.for_range_slice(self.builder, *bounds) as (index, _):
            yield Scalar(self.builder, index)

    @contextmanager
    def when(self, condition: Scalar, likely: bool | None = None) -> Iterator[None]:
        with self.builder.if_then(condition.value, likely):
            yield

    def call(self, body: Callable[..., None], *arguments: Scalar, inline: bool = False) -> None:
        """Calls `body(emit, *arguments)`, which is emitted once however often it is called.

        `inline` suits a body that takes few cycles. It is optimised again in each caller.
        """
        module, name = self.builder.module, f"tile_{id(body)}"
        if name not in module.globals:
            function = ir.Function(
                module, ir.FunctionType(ir.VoidType(), [I64] * len(arguments)), name
            )
            function.linkage = "internal"
            if not inline:
                function.attributes.add("noinline")
            emit = Emitter(ir.IRBuilder(function.append_basic_block()), self.unit, self.dtype.str)
            body(emit, *(Scalar(emit.builder, value) for value in function.args))
            emit._return()
        self.builder.call(module.globals[name], [argument.value for argument in arguments])

    def invoke(self, function: Scalar, *arguments: Scalar) -> None:
        """Calls other machine code that takes integers, as a leaf does."""
        pointer = self._pointer(function, ir.FunctionType(ir.VoidType(), [I64] * len(arguments)))
        self.builder.call(pointer, [argument.value for argument in arguments])

    def attempt(self, fault: Scalar, function: Scalar, *arguments: Index) -> None:
        """Calls a function that gives zero or a code, which is then stored at `fault`."""
        pointer = self._pointer(function, ir.FunctionType(I32, [I64] * len(arguments)))
        given = self.builder.call(pointer, [self.index(each).value for each in arguments])
        code = Scalar(self.builder, given).cast("zext", I64)
        with self.when(code > 0, likely=False):
            self.store(fault, code)

    def pin(self, value: Vector) -> Vector:
        """Keeps pinned values in the order that they were emitted in.

        Left to itself, LLVM moves a tile's loads ahead of its arithmetic and runs out of registers.
        """
        kind = value.value.type
        signature, tied = ir.FunctionType(kind, [kind]), f"={self.unit.register},0"
        return value.new(self.builder.asm(signature, "", tied, [value.value], side_effect=True))

    def accumulate(self, total: Variable[Vector], a: Vector, b: Vector) -> None:
        total.value = self.pin(a.fma(b, total.value))

    def _pointer(self, address: Scalar, kind: ir.Type) -> ir.Value:
        return self.builder.inttoptr(address.value, kind.as_pointer())

    def read(self, address: Scalar, dtype: np.dtype[Any] = INT64, *, fixed: bool = True) -> Scalar:
        """One number. If `fixed`, it does not change while the leaf runs."""
        load = self.builder.load(self._pointer(address, element_type(dtype)), align=1)
        if fixed:
            load.set_metadata("invariant.load", self.builder.module.add_metadata([]))
        return Scalar(self.builder, load)

    def broadcast(self, address: Scalar) -> Vector:
        return self.read(address, self.dtype, fixed=False).splat(self.lanes)

    def load(
        self,
        address: Scalar,
        mask: Vector | None = None,
        *,
        element: ir.Type | None = None,
        lanes: int | None = None,
    ) -> Vector:
        """Neighbouring samples. Lanes outside `mask` are not touched, and read as zero."""
        kind = ir.VectorType(element or self.element, lanes or self.lanes)
        pointer = self._pointer(address, kind)
        if not hides(mask):
            return Vector(self.builder, self.builder.load(pointer, align=1))
        name = f"llvm.masked.load.{type_name(kind)}.p0"
        loaded = call_llvm(self.builder, name, kind, pointer, I32(1), mask.value, kind(None))
        return Vector(self.builder, loaded)

    def store(self, address: Scalar, value: Value, mask: Vector | None = None) -> None:
        pointer = self._pointer(address, value.value.type)
        if not hides(mask):
            self.builder.store(value.value, pointer, align=1)
        else:
            name = f"llvm.masked.store.{type_name(value.value.type)}.p0"
            call_llvm(self.builder, name, ir.VoidType(), value.value, pointer, I32(1), mask.value)

    def stream(self, address: Scalar, value: Vector) -> None:
        """Stores a vector at an aligned address without reading its cache line first."""
        pointer = self._pointer(address, value.value.type)
        store = self.builder.store(value.value, pointer, align=self.unit.width)
        store.set_metadata("nontemporal", self.builder.module.add_metadata([I32(1)]))

    def drain(self) -> None:
        """Streamed stores are visible to other threads only after this."""
        self.builder.fence("seq_cst")

    def prefetch(self, address: Scalar) -> None:
        """Asks for a cache line to be brought to L2. Any address is safe."""
        pointer = self._pointer(address, I64)
        call_llvm(self.builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))

    def _spread(
        self, address: Scalar, pitch: Index, element: ir.Type, steps: Vector | None
    ) -> ir.Value:
        offsets = (steps or self.ramp()).cast("sext", I64) * self.index(pitch).splat(self.lanes)
        kind = ir.VectorType(element.as_pointer(), self.lanes)
        return self.builder.inttoptr((offsets + address.splat(self.lanes)).value, kind)

    def gather(
        self,
        address: Scalar,
        pitch: Index,
        mask: Vector | None,
        element: ir.Type,
        steps: Vector | None = None,
    ) -> Vector:
        """Samples `pitch` bytes apart, or at so many `steps` of that."""
        kind = ir.VectorType(element, self.lanes)
        name = f"llvm.masked.gather.{type_name(kind)}.v{self.lanes}p0"
        pointers = self._spread(address, pitch, element, steps)
        chosen = mask if hides(mask) else self.ramp() >= 0
        return Vector(
            self.builder,
            call_llvm(self.builder, name, kind, pointers, I32(1), chosen.value, kind(None)),
        )

    def scatter(self, address: Scalar, pitch: Index, value: Vector, mask: Vector | None) -> None:
        name = f"llvm.masked.scatter.{type_name(value.value.type)}.v{self.lanes}p0"
        pointers, chosen = (
            self._spread(address, pitch, value.element, None),
            mask or self.ramp() >= 0,
        )
        call_llvm(self.builder, name, ir.VoidType(), value.value, pointers, I32(1), chosen.value)


class Record:
    """The integer fields of a record in `abi`, as a tile sees them."""

    def __init__(self, emit: Emitter, address: Scalar, layout: np.dtype[Any], fixed: bool = True):
        self.emit, self.address, self._layout, self._fixed = emit, address, layout, fixed

    def field(self, name: str) -> Scalar:
        """The address of a field."""
        assert self._layout.fields
        return self.address + self._layout.fields[name][1]

    def __getattr__(self, name: str) -> Scalar:
        return self.emit.read(self.field(name), fixed=self._fixed)


def tile(unit: Unit, dtype: str, body: Callable[..., None], *, inline: bool = True) -> Any:
    """`body(emit, *integers)` as a Numba intrinsic of those integers."""
    count = len(inspect.signature(body).parameters) - 1

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        values = (Scalar(builder, v) for v in cgutils.unpack_tuple(builder, arguments[0], count))
        Emitter(builder, unit, dtype).call(body, *values, inline=inline)
        return context.get_dummy_value()

    def declare(_: Any, *arguments: Any) -> Any:
        return types.none(types.StarArgUniTuple(types.int64, count)), generate

    return intrinsic(declare)


def call_leaf(emit: Emitter, leaf: Scalar, a: Scalar, b: Scalar, c: Scalar, d: Scalar) -> None:
    """The body of a tile that calls another leaf by its address."""
    emit.invoke(leaf, a, b, c, d)


def _viewer(kind: Any) -> Any:
    """An intrinsic that takes an address for a record, or for a pointer that can be indexed."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return builder.inttoptr(arguments[0], context.get_value_type(kind))

    return intrinsic(lambda _, address: (kind(types.int64), generate))


def record_at(layout: np.dtype[Any]) -> Any:
    return _viewer(from_dtype(layout))


def numbers_at(dtype: Any) -> Any:
    return _viewer(types.CPointer(from_dtype(np.dtype(dtype))))


call_at, header_at, integers_at = record_at(abi.CALL), record_at(abi.HEADER), numbers_at(np.int64)
