"""The few calls of CUDA's driver that haloband makes itself.

PyTorch has some of them, but gives up the interpreter's lock for each. Among a dozen threads,
taking it back costs ten times the call, and leaves the bus idle. Here only waiting gives it up.
"""

import ctypes
import functools
from typing import Any

import triton

from haloband.planner.errors import JobError
from haloband.planner.image import Array
from haloband.workers.gpu.relay import Calls

INTERPRETED: bool = triton.knobs.runtime.interpret
"""Whether Triton's interpreter runs the leaves. The host's memory then stands in for a card's."""
SLEEPS, UNTIMED = 1, 2
"""Flags of an event."""
KIND, START, SIZE = 2, 11, 12
"""Attributes of an address: of its memory, and of the block that it lies in."""
PINNED = 1
"""A kind of memory."""
MOST_SHARED = 8
"""An attribute of a kernel."""
USUAL_SHARED, PREFER_SHARED = 48 << 10, 1


def context(number: int) -> int:
    """The one that PyTorch uses for that GPU."""
    return _made("cuDevicePrimaryCtxRetain", _made("cuDeviceGet", number))


def enter(context: int) -> None:
    """A new thread has no context until it is given one."""
    _call("cuCtxSetCurrent", context)


def load(binary: bytes, name: str, shared: int) -> int:
    """The handle of a kernel, which lasts as long as the process."""
    kernel = _made("cuModuleGetFunction", _made("cuModuleLoadData", binary), name.encode())
    if shared > USUAL_SHARED:
        _call("cuFuncSetCacheConfig", kernel, PREFER_SHARED)
        _call("cuFuncSetAttribute", kernel, MOST_SHARED, shared)
    return kernel


def pin(address: int, size: int) -> None:
    _call("cuMemHostRegister_v2", address, size, 0, waits=True)


def is_pinned(array: Array) -> bool:
    """Whether it is contiguous, within one pinned block."""

    def attribute(number: int) -> int:
        found = ctypes.c_size_t()
        # CUDA refuses memory that it does not know, and leaves the zero.
        _library(False).cuPointerGetAttribute(ctypes.byref(found), number, ctypes.c_size_t(first))
        return found.value

    first = array.ctypes.data
    if INTERPRETED or not array.flags.forc or attribute(KIND) != PINNED:
        return False
    return 0 <= first - attribute(START) <= attribute(SIZE) - array.nbytes


def wait(stream: int) -> None:
    """Until all that `stream` holds has run. The thread keeps its core."""
    _call("cuStreamSynchronize", stream, waits=True)


@functools.cache
def address_of(name: str) -> int:
    """For machine code to call."""
    if INTERPRETED:
        from haloband.workers.gpu.interpreter import STAND_INS
    function = STAND_INS[name] if INTERPRETED else getattr(_library(True), name)
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def relay_calls() -> Calls:
    return Calls(*map(address_of, ("cuMemcpyAsync", "cuEventRecord", "cuEventSynchronize")))


def check(fault: int, doing: str) -> None:
    """Raises unless CUDA's code is zero."""
    if fault and INTERPRETED:
        from haloband.workers.gpu.interpreter import faults

        raise faults.pop()
    if fault:
        cause = ctypes.c_char_p(b"unknown fault")
        _library(False).cuGetErrorString(fault, ctypes.byref(cause))
        raise JobError(f"the GPU failed in {doing}: {(cause.value or b'').decode()} ({fault})")


class Event:
    """A point in a stream, on the current card. It lasts as long as the process."""

    def __init__(self, *, sleeps: bool) -> None:
        """Unless it `sleeps`, a thread that waits keeps its core, and goes on sooner."""
        self.handle = _made("cuEventCreate", UNTIMED | SLEEPS * sleeps)

    def order(self, first: int, then: int) -> None:
        """Later work in one stream waits for all that the `first` holds now."""
        _call("cuEventRecord", self.handle, first)
        _call("cuStreamWaitEvent", then, self.handle, 0)

    def wait(self, stream: int) -> None:
        """Until all that `stream` holds has run."""
        _call("cuEventRecord", self.handle, stream)
        _call("cuEventSynchronize", self.handle, waits=True)


@functools.cache
def _library(waits: bool) -> Any:
    return (ctypes.CDLL if waits else ctypes.PyDLL)("libcuda.so.1")


def _call(name: str, *arguments: int | bytes, waits: bool = False) -> None:
    if not INTERPRETED:
        words = (each if isinstance(each, bytes) else ctypes.c_size_t(each) for each in arguments)
        check(getattr(_library(waits), name)(*words), name)


def _made(name: str, *arguments: int | bytes) -> int:
    """What a function leaves at the address that it takes first."""
    made = ctypes.c_size_t()
    _call(name, ctypes.addressof(made), *arguments, waits=True)
    return made.value
