"""Helper threads that are quick to start and to hear back from.

Waking a sleeping thread takes as long as filtering a megapixel, so each side watches a flag for a
moment before it sleeps on a lock. The locks alone decide what happens.
"""

import os
import threading
from collections.abc import Callable

import numpy as np

from haloband.workers.cpu.abi import Variant
from haloband.workers.cpu.cache import leaf_function

SPIN = Variant("spin")
LOOKS = 10_000
"""About a fifth of a millisecond."""
GO, DONE, UNUSED = 0, 8, 16


class Helper:
    def __init__(self) -> None:
        self._go, self._done = threading.Lock(), threading.Lock()
        self._go.acquire()
        self._flags = np.zeros(24, np.int64)
        self._address, self._spin = self._flags.ctypes.data, leaf_function(SPIN)
        self._task: Callable[[], None] | None = None
        threading.Thread(target=self._serve, name="haloband", daemon=True).start()

    def start(self, task: Callable[[], None]) -> None:
        """`task` must not raise."""
        self._done.acquire()
        self._task, self._flags[DONE], self._flags[GO] = task, 0, 1
        self._go.release()

    def join(self) -> None:
        """Waits for the task, and frees the helper. If interrupted, it may be called again."""
        self._spin(self._address + 8 * DONE, LOOKS, self._address + 8 * UNUSED, 0)
        with self._done:
            pass
        _idle.append(self)

    def _serve(self) -> None:
        while True:
            self._go.acquire()
            self._flags[GO] = 0
            assert self._task
            self._task()
            self._task = None
            self._done.release()
            self._spin(self._address + 8 * GO, LOOKS, self._address + 8 * DONE, 0)


_idle: list[Helper] = []
os.register_at_fork(after_in_child=_idle.clear)


def helper() -> Helper:
    """An idle helper, or a new one."""
    try:
        return _idle.pop()
    except IndexError:
        return Helper()
