"""Threads that live in machine code, for calls of a millisecond or two.

Each thread of Python's needs the interpreter's lock to begin and to end. Among sixteen, passing
it round takes two milliseconds.
"""

import ctypes
import threading
from collections.abc import Callable, Sequence

import numpy as np

from haloband.workers.cpu import abi
from haloband.workers.cpu.cache import leaf_function

RALLY = abi.Variant("rally")
_system = ctypes.CDLL(None)


class Porter:
    """It lasts as long as the process, and serves one thread at a time."""

    def __init__(self, begin: Callable[[], object]) -> None:
        """Its thread first calls `begin`."""
        self._record, self._rally = np.zeros((), abi.PORTER), leaf_function(RALLY)
        self.address: int = self._record.ctypes.data
        for name in ("wait", "post"):
            self._record[name] = ctypes.cast(_system[f"sem_{name}"], ctypes.c_void_p).value
        for name in ("go", "done"):
            _system.sem_init(ctypes.c_void_p(self._record[name].ctypes.data), 0, 0)
        threading.Thread(target=self._serve, args=[begin], name="haloband", daemon=True).start()

    def _serve(self, begin: Callable[[], object]) -> None:
        try:
            begin()
        finally:
            self._rally(self.address, 0, 0, 0)


def together(porters: Sequence[Porter], calls: Sequence[Sequence[int]]) -> None:
    """Each call is a leaf's address and arguments. This thread makes one, and porters the rest."""
    addresses = (0, *(porter.address for porter in porters))
    table = np.array([(at, *call) for at, call in zip(addresses, calls, strict=True)], np.int64)
    leaf_function(RALLY)(table.ctypes.data, len(table), 0, 0)
