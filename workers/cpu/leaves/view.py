"""The view type, as tiles see it. Conversion of type and byte order rides on loads and stores."""

import math
from typing import Any

import numpy as np
from llvmlite import ir

from haloband.workers.cpu import abi
from haloband.workers.cpu.abi import Access, Variant
from haloband.workers.cpu.leaves.emitter import Emitter, Index, Record, Variable
from haloband.workers.cpu.leaves.vector import (
    FLOATS,
    I32,
    Scalar,
    Vector,
    call_llvm,
    element_type,
    hides,
    type_name,
)
from haloband.workers.functions import FUNCTIONS, integer_range, marked, maximum


class Call(Record):
    """One call of a leaf: its record, its views and its thread's arena."""

    def __init__(self, emit: Emitter, variant: Variant, address: Scalar, arena: Scalar) -> None:
        super().__init__(emit, address, abi.CALL)
        self.variant, self.arena = variant, arena
        self.flat = variant.along == "flat"
        self.header = Record(emit, arena, abi.HEADER, fixed=False)
        self.views = [
            View(self, self.field("views") + index * abi.VIEW.itemsize, access)
            for index, access in enumerate(variant.views)
        ]

    def total(self) -> Variable[Vector]:
        """Of a window, before its first sample."""
        return Variable(self.emit.constant(-math.inf if self.variant.reduces == "max" else 0))

    def take(self, total: Variable[Vector], samples: Vector, weight: Vector) -> None:
        if self.variant.reduces == "max":
            total.value = self.emit.pin(maximum(total.value, samples))
        else:
            self.emit.accumulate(total, samples, weight)

    def count_clipped(self, chosen: Vector, mask: Vector | None) -> None:
        bits = (chosen if mask is None else chosen & mask).bits()
        with self.emit.when(bits.compare("!=", 0), likely=False):
            self.emit.store(self.header.field("clipped"), self.header.clipped + bits.apply("ctpop"))


class View(Record):
    def __init__(self, call: Call, address: Scalar, access: Access) -> None:
        super().__init__(call.emit, address, abi.VIEW)
        self.call, self.access, self.along = call, access, access.along
        self.dtype = np.dtype(access.dtype)
        self.element = element_type(self.dtype)

    def row(self, y: Index) -> Scalar:
        return self.emit.read(self.call.arena + self.rows + y * 8) + self.shift

    def offset(self, x: Index, channel: Index) -> Scalar:
        """Bytes from the start of a row. In a flat row, `x` counts samples of every channel."""
        if self.along == "flat":
            return self.emit.index(x * self.dtype.itemsize)
        return self.column_pitch * x + self.channel_pitch * channel

    @property
    def lane_pitch(self) -> Index:
        if self.access.stride is not None:
            return self.access.stride * self.dtype.itemsize
        return self.column_pitch if self.along == "x" else self.channel_pitch

    def load(
        self, address: Scalar, mask: Vector | None = None, pitch: Index | None = None
    ) -> Vector:
        """Samples as numbers to compute with. `pitch` replaces a lane pitch that is not fixed."""
        emit, stride, lanes = self.emit, self.access.stride, self.emit.lanes
        if stride == 0:
            raw = emit.read(address, self.dtype, fixed=False).splat(lanes)
        elif stride == 1:
            raw = emit.load(address, mask, element=self.element)
        elif stride and not hides(mask):
            # Two runs that end at the last lane's sample, so that nothing past it is touched.
            half = lanes * stride // 2
            second = address + (half - stride + 1) * self.dtype.itemsize
            low, high = (
                emit.load(at, element=self.element, lanes=half) for at in (address, second)
            )
            picks = [lane * stride for lane in range(lanes)]
            raw = low.shuffle(high, [at if at < half else at + stride - 1 for at in picks])
        else:
            pitch = self.lane_pitch if stride or pitch is None else pitch
            raw = emit.gather(address, pitch, mask, self.element)
        value: Vector = FUNCTIONS[self.access.on_load](self._decoded(self._swapped(raw)))
        return value

    def store(self, address: Scalar, value: Vector, mask: Vector | None = None) -> None:
        raw = self._swapped(self._encoded(value, mask))
        if self.access.streams and mask is None:
            self.emit.stream(address, raw)
        elif self.access.stride == 1:
            self.emit.store(address, raw, mask)
        else:
            self.emit.scatter(address, self.lane_pitch, raw, mask)

    def _marker(self) -> Vector:
        native = self.dtype.newbyteorder("=")
        return self.emit.read(self.field("marker"), native).splat(self.emit.lanes)

    def _swapped(self, raw: Vector) -> Vector:
        if self.dtype.isnative:
            return raw
        bits = raw.cast("bitcast", ir.IntType(8 * self.dtype.itemsize))
        return bits.apply("bswap").cast("bitcast", raw.element)

    def _decoded(self, raw: Vector) -> Vector:
        dtype, element = self.dtype, self.emit.element
        if dtype.kind == "f":
            value = _resized(raw, dtype.itemsize, self.emit.dtype.itemsize)
        elif dtype.kind == "b":
            value = self.emit.constant(1).where(raw.compare("!=", 0), 0)
        elif dtype.itemsize < 4:
            value = raw.cast("sext" if dtype.kind == "i" else "zext", I32).cast("sitofp", element)
        else:
            value = raw.cast("sitofp" if dtype.kind == "i" else "uitofp", element)
        if self.access.marked:
            return value.unless(raw.compare("==", self._marker()), math.nan)
        return value

    def _encoded(self, value: Vector, mask: Vector | None) -> Vector:
        """Integers round to nearest and saturate. NaN becomes the marker, or else zero."""
        dtype = self.dtype
        if dtype.kind == "f":
            return _resized(value, self.emit.dtype.itemsize, dtype.itemsize)
        low, high = integer_range(dtype)
        if dtype.itemsize < 4:
            bounded = value.unless(value.is_nan(), 0) if low else value
            # Adding this rounds to a whole number, and leaves it in the lowest bits.
            magic = 1.5 * 2 ** np.finfo(self.emit.dtype).nmant
            whole = bounded.where(bounded > low, low).at_most(high) + magic
            raw: Vector = whole.cast("bitcast", ir.IntType(8 * self.emit.dtype.itemsize)).cast(
                "trunc", self.element
            )
        else:
            raw = _saturated(value.apply("rint"), dtype, self.element)
        raw, clipped = marked(value, raw, dtype, self._marker() if self.access.marked else None)
        if self.access.counts:
            self.call.count_clipped(clipped, mask)
        return raw


def _resized(value: Vector, size: int, wanted: int) -> Vector:
    if wanted >= size:
        return value.cast("fpext", FLOATS[wanted])
    # No vector unit goes from float64 to float16 in one step.
    return value.cast("fptrunc", FLOATS[4]).cast("fptrunc", FLOATS[wanted])


def _saturated(value: Vector, dtype: np.dtype[Any], element: ir.Type) -> Vector:
    kind = ir.VectorType(element, value.lanes)
    instruction = "fptosi" if dtype.kind == "i" else "fptoui"
    name = f"llvm.{instruction}.sat.{type_name(kind)}.{type_name(value.value.type)}"
    return value.new(call_llvm(value.builder, name, kind, value.value))
