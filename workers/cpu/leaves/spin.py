"""`spin(flag, looks, done, 0)`: sets the word at `done`, then briefly awaits that at `flag`."""

from llvmlite import ir

from haloband.workers.cpu.abi import Variant
from haloband.workers.cpu.leaves.emitter import Emitter, Leaf, tile
from haloband.workers.cpu.leaves.vector import I32, I64, Scalar, call_llvm
from haloband.workers.cpu.unit import Unit


def _spin(emit: Emitter, flag: Scalar, looks: Scalar, done: Scalar) -> None:
    builder = emit.builder
    word, signal = (builder.inttoptr(at.value, I64.as_pointer()) for at in (flag, done))
    builder.store_atomic(I64(1), signal, "release", 8)
    with emit.loop(0, looks):
        with emit.when(Scalar(builder, builder.load_atomic(word, "acquire", 8)) > 0):
            builder.ret_void()
        if emit.unit.name == "neon":
            call_llvm(builder, "llvm.aarch64.isb", ir.VoidType(), I32(15))
        else:
            call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())


def build(unit: Unit, variant: Variant) -> Leaf:
    wait = tile(unit, variant.dtype, _spin)

    def spin(flag: int, looks: int, done: int, _: int) -> None:
        wait(flag, looks, done)

    return spin
