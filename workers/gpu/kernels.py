"""Compiling a leaf's source, and launching it. Triton keeps compiled kernels on disk."""

import functools
import hashlib
import linecache
from collections.abc import Sequence
from subprocess import CalledProcessError
from typing import Any

import triton
import triton.language as tl
from triton.compiler import ASTSource

from haloband.planner.errors import JobError
from haloband.workers.gpu.card import Card
from haloband.workers.gpu.leaves.code import Address, Call, Source
from haloband.workers.gpu.runtime import INTERPRETED

if INTERPRETED:
    from haloband.workers.gpu.interpreter import interpret


def function(source: Source) -> Any:
    """The source as a Triton function. It holds names and numbers, and none of a user's text."""
    name = f"<haloband leaf {hashlib.sha256(source.text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(source.text), None, source.text.splitlines(keepends=True), name
    scope: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(source.text, name, "exec"), scope)
    return triton.jit(scope.popitem()[1])


def compile_for(source: Source, target: Any) -> Any:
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
    return triton.compile(ASTSource(function(source), signature, {}, hints), target, options)


@functools.lru_cache(4096)
def kernel(card: Card, source: Source) -> Any:
    """None if it needs more shared memory than the card has."""
    if INTERPRETED:
        return function(source)
    with card.current():
        compiled = compile_for(source, triton.runtime.driver.active.get_current_target())
        if compiled.metadata.shared > card.shared_bytes:
            return None
        try:
            # Loads it, and builds its launcher.
            compiled[1, 1, 1]
        except (RuntimeError, CalledProcessError) as error:
            raise JobError(
                f"Triton cannot load a leaf ({str(error).splitlines()[0]}): "
                "it needs a C compiler and Python's headers"
            ) from error
    return compiled


class Launcher:
    """A call that is ready but for its addresses."""

    def __init__(self, card: Card, call: Call) -> None:
        self._kernel, self._call = kernel(card, call.source), call
        self._moving = [(n, *at) for n, at in enumerate(call.arguments) if isinstance(at, Address)]

    def __call__(self, slots: Sequence[int], stream: int, times: int = 1) -> None:
        """Launches `times` as many programs as the call has."""
        arguments = list(self._call.arguments)
        for number, slot, offset in self._moving:
            arguments[number] = slots[slot] + offset
        launch = self._kernel[self._call.programs * times, 1, 1]
        if INTERPRETED:
            interpret(launch, arguments)
        else:
            launch(*arguments, stream=stream)
