"""Compiling a leaf's source, and launching it. Triton keeps compiled kernels on disk.

Triton's own launcher is left out: it needs a C compiler, and Python for each launch.
"""

import functools
import hashlib
import linecache
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from haloband.planner.graph import FLOAT32, FLOAT64
from haloband.planner.image import Array
from haloband.workers.cpu.abi import Variant
from haloband.workers.gpu import runtime
from haloband.workers.gpu.card import Card
from haloband.workers.gpu.leaves.code import INT32, INT64, RESERVED, WARP, Call, Source
from haloband.workers.gpu.runtime import INTERPRETED
from haloband.workers.gpu.script import STREAM, Address, Run, Script, step

if INTERPRETED:
    from haloband.workers.gpu import interpreter

LAUNCH = Variant("launch")
SCRATCH = (0, 0, 0, 0)
"""Triton adds arguments for memory that no leaf uses. CUDA reads as many as a kernel has."""
_NUMBERS: dict[str, np.dtype[Any]] = {"fp32": FLOAT32, "fp64": FLOAT64, "i32": INT32}


def function(source: Source) -> Any:
    """The source as a Triton function. It holds names and numbers, and none of a user's text."""
    name = f"<haloband leaf {hashlib.sha256(source.text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(source.text), None, source.text.splitlines(keepends=True), name
    scope: dict[str, Any] = {"tl": tl, "jit": triton.jit, "__name__": __name__}
    scope["ptx"] = interpreter.ptx if INTERPRETED else tl.inline_asm_elementwise
    exec(compile(source.text, name, "exec"), scope)
    return scope.popitem()[1]


def compile_for(source: Source, capability: int) -> Any:
    """Products and sums stay as written, so that inlined and stored nodes round alike."""
    signature = {f"a{number}": kind for number, (kind, _) in enumerate(source.parameters)}
    hints = {
        (number,): [["tt.divisibility", aligned]]
        for number, (_, aligned) in enumerate(source.parameters)
        if aligned > 1
    }
    options = {
        "num_warps": source.warps,
        "num_stages": source.stages,
        "maxnreg": source.registers,
        "enable_fp_fusion": False,
        "sanitize_overflow": False,
    }
    target = GPUTarget("cuda", capability, WARP)
    return triton.compile(ASTSource(function(source), signature, {}, hints), target, options)


class Kernel(NamedTuple):
    handle: int
    threads: int
    """Of a program."""
    shared: int
    """Bytes."""


@functools.cache
def kernel(card: Card, source: Source) -> Kernel | None:
    """None if it needs more shared memory than the card has."""
    if source.shared > card.shared_bytes:
        return None
    if INTERPRETED:
        types = [_NUMBERS.get(kind, INT64) for kind, _ in source.parameters]
        return Kernel(interpreter.load(function(source), types), 0, 0)
    major, minor = card.capability
    compiled = compile_for(source, 10 * major + minor)
    facts = compiled.metadata
    assert not source.shared or facts.shared <= RESERVED
    if (size := source.shared or facts.shared) > card.shared_bytes:
        return None
    with card.current():
        handle = runtime.load(compiled.asm["cubin"], facts.name, size)
    return Kernel(handle, facts.num_warps * WARP, size)


class Launches:
    """Calls that are ready but for their addresses."""

    def __init__(self, card: Card, calls: Iterable[Call]) -> None:
        self.steps = [_step(card, call) for call in calls]
        self._script = Script(Run(self.steps))

    def __call__(self, slots: Sequence[int], stream: int) -> None:
        runtime.check(self._script.play(slots, stream), "a launch")


def _step(card: Card, call: Call) -> Array:
    loaded = kernel(card, call.source)
    assert loaded
    arguments = (
        int.from_bytes(np.array(given, _NUMBERS[kind]).tobytes(), "little", signed=True)
        if isinstance(given, float)
        else given
        for given, (kind, _) in zip(call.arguments, call.source.parameters, strict=True)
    )
    sizes = (call.programs, loaded.threads, loaded.shared)
    head = (runtime.address_of("cuLaunchKernel"), loaded.handle, *sizes, Address(STREAM))
    return step(LAUNCH, (*head, *arguments, *SCRATCH))
