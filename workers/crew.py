"""Helper threads that are quick to start and to hear back from.

Waking a sleeping thread takes as long as filtering a megapixel, so each side watches a flag for a
moment before it sleeps on a lock. The locks alone decide what happens.
"""

import os
import threading
from collections.abc import Callable, Sequence
from functools import partial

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


def together(
    tasks: Sequence[Callable[[], None]], failed: list[BaseException] | None = None
) -> None:
    """Runs the first task on this thread and each other on a helper, and waits for them all.

    What they raise is put in `failed`, which they may watch. The first is then raised here.
    """
    errors = [] if failed is None else failed
    helpers = [_helper() for _ in tasks[1:]]
    for helper, task in zip(helpers, tasks[1:], strict=True):
        helper.start(partial(_caught, task, errors))
    _caught(tasks[0], errors)
    for helper in helpers:
        try:
            helper.join()
        except KeyboardInterrupt as error:
            errors.append(error)
            helper.join()
    if errors:
        raise errors[0]


def _caught(task: Callable[[], None], errors: list[BaseException]) -> None:
    try:
        task()
    except BaseException as error:
        errors.append(error)


def _helper() -> Helper:
    """An idle helper, or a new one."""
    try:
        return _idle.pop()
    except IndexError:
        return Helper()
