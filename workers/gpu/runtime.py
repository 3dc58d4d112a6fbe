"""The few calls of CUDA's runtime that every strip makes.

PyTorch has them too, but gives up the interpreter's lock for each. Among a dozen threads, taking
it back costs ten times the call, and leaves the bus idle. Here only waiting gives it up.
"""

import ctypes
import functools
from typing import Any

import torch
import triton

from haloband.planner.errors import JobError
from haloband.workers.cpu.abi import BY_ADDRESS
from haloband.workers.relay import Calls

INTERPRETED: bool = triton.knobs.runtime.interpret
"""Whether Triton's interpreter runs the leaves. The host's memory then stands in for a card's."""
SLEEPS, UNTIMED = 1, 2
"""Flags of an event."""
PINNED = 1
"""A kind of memory."""
_STAND_INS = (ctypes.memmove, *[ctypes.CFUNCTYPE(None)(lambda: None)] * 2)


def copy(target: int, source: int, size: int, stream: int) -> None:
    """Queues a copy between pinned memory and the card."""
    _call("cudaMemcpyAsync", target, source, size, BY_ADDRESS, stream)


def pin(address: int, size: int) -> None:
    _call("cudaHostRegister", address, size, 0, waits=True)


def check() -> None:
    """Raises if any of this thread's calls has failed."""
    _call("cudaPeekAtLastError")


@functools.cache
def relay_calls() -> Calls:
    names = ("cudaMemcpyAsync", "cudaEventRecord", "cudaEventSynchronize")
    functions = _STAND_INS if INTERPRETED else [getattr(_library(True), name) for name in names]
    return Calls(*(ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions))


def is_pinned(address: int, size: int) -> bool:
    """Whether both ends of these bytes are."""

    def kind(at: int) -> int:
        # The kind is the record's first field. The rest is room for any version's others.
        record = (ctypes.c_int * 64)()
        _call("cudaPointerGetAttributes", ctypes.addressof(record), at)
        return int(record[0])

    return kind(address) == PINNED == kind(address + size - 1)


class Event:
    """A point in a stream, on the current card. It lasts as long as the process."""

    def __init__(self, *, sleeps: bool) -> None:
        """Unless it `sleeps`, a thread that waits keeps its core, and goes on sooner."""
        handle = ctypes.c_void_p()
        _call("cudaEventCreateWithFlags", ctypes.addressof(handle), UNTIMED | SLEEPS * sleeps)
        self.handle = handle.value or 0

    def order(self, first: int, then: int) -> None:
        """Later work in one stream waits for all that the `first` holds now."""
        _call("cudaEventRecord", self.handle, first)
        _call("cudaStreamWaitEvent", then, self.handle, 0)

    def wait(self, stream: int) -> None:
        """Until all that `stream` holds has run."""
        _call("cudaEventRecord", self.handle, stream)
        _call("cudaEventSynchronize", self.handle, waits=True)


@functools.cache
def _library(waits: bool) -> Any:
    """The one that PyTorch has loaded."""
    name = f"libcudart.so.{str(torch.version.cuda).partition('.')[0]}"
    library = (ctypes.CDLL if waits else ctypes.PyDLL)(name)
    library.cudaGetErrorString.restype = ctypes.c_char_p
    return library


def _call(name: str, *arguments: int, waits: bool = False) -> None:
    if INTERPRETED:
        return
    library = _library(waits)
    if error := getattr(library, name)(*map(ctypes.c_size_t, arguments)):
        # PyTorch would otherwise take it for a fault of its next launch.
        library.cudaGetLastError()
        raise JobError(f"the GPU failed in {name}: {library.cudaGetErrorString(error).decode()}")
