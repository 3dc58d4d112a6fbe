"""A GPU: its streams and its memory. Under Triton's interpreter, the CPU stands in for one."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from haloband.planner.errors import RefusedError
from haloband.planner.image import Array
from haloband.workers.gpu import runtime
from haloband.workers.gpu.runtime import INTERPRETED, Event

OLDEST = (8, 0)
"""The first compute capability with float32 tensor cores and asynchronous copies."""
NUMPY_TYPES = {getattr(torch, np.dtype(code).name): np.dtype(code) for code in "?bBhHiIqQefdFD"}
TORCH_TYPES = {dtype: kind for kind, dtype in NUMPY_TYPES.items()}


def names() -> list[str]:
    if INTERPRETED:
        return ["Triton's interpreter"]
    numbers = range(torch.cuda.device_count() if torch.version.cuda else 0)
    return [torch.cuda.get_device_name(number) for number in numbers]


class Stream:
    """A queue of work for a card. The interpreter finishes work at once, and needs none."""

    def __init__(self, device: torch.device) -> None:
        self._own = None if INTERPRETED else torch.cuda.Stream(device)
        self.handle: int = self._own.cuda_stream if self._own else 0

    def current(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self._own) if self._own else contextlib.nullcontext()


class Card:
    def __init__(self, number: int) -> None:
        self.number, self.name = number, names()[number]
        self.device = torch.device("cpu") if INTERPRETED else torch.device("cuda", number)
        self.capability, self.processors, self.shared_bytes = OLDEST, 2, 1 << 20
        if not INTERPRETED:
            facts = torch.cuda.get_device_properties(number)
            self.capability = facts.major, facts.minor
            if self.capability < OLDEST:
                raise RefusedError(
                    f"the {self.name} is older than compute capability 8.0: "
                    "choose another GPU with CUDA_VISIBLE_DEVICES, or set device to cpu"
                )
            self.processors = facts.multi_processor_count
            self.shared_bytes = facts.shared_memory_per_block_optin
        self._constants, self._computing = Stream(self.device), Stream(self.device)
        self.context, self._turn = runtime.context(number), threading.RLock()

    def current(self) -> AbstractContextManager[Any]:
        if not INTERPRETED and torch.cuda.current_device() != self.number:
            other: AbstractContextManager[Any] = torch.cuda.device(self.number)
            return other
        runtime.enter(self.context)
        return contextlib.nullcontext()

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        return torch.empty(shape, dtype=TORCH_TYPES[dtype], device=self.device)

    def constant(self, array: Array) -> torch.Tensor:
        """A copy that any stream may read, and that may be dropped while one still does."""
        with self._constants.current():
            self.drain()
            return torch.tensor(np.ascontiguousarray(array), device=self.device)

    def stream(self) -> int:
        """The handle of this thread's current stream."""
        # Triton asks in this way too. The public one takes as long as a launch.
        return 0 if INTERPRETED else int(torch._C._cuda_getCurrentRawStream(self.number))

    def drain(self) -> None:
        """Waits for every stream."""
        if not INTERPRETED:
            torch.cuda.synchronize(self.device)

    def wait(self) -> None:
        """For this thread's current stream."""
        with self.current():
            runtime.wait(self.stream())

    @contextlib.contextmanager
    def turn(self, own: Stream, event: Event) -> Iterator[None]:
        """Work queued inside goes to one stream, whose memory every thread then takes in turn."""
        with self._turn, self._computing.current():
            event.order(own.handle, self._computing.handle)
            yield
            event.order(self._computing.handle, own.handle)


_card = functools.cache(Card)
_lock = threading.Lock()


def card_of(device: torch.device | None = None) -> Card:
    """That of a tensor's `device`, or else this thread's current one."""
    with _lock:
        return _card(0 if INTERPRETED else device.index if device else torch.cuda.current_device())
