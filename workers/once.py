"""What is made once for an operation: packed weights, tables and spectra."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from haloband.planner.graph import Op

T = TypeVar("T")

_lock = threading.Lock()
_made: WeakKeyDictionary[Op, tuple[Any, dict[Hashable, Any]]] = WeakKeyDictionary()


def once(op: Op, key: Hashable, make: Callable[[], T]) -> T:
    """`make()`, done once for as long as `op` lives."""
    with _lock:
        lock, made = _made.get(op) or _made.setdefault(op, (threading.RLock(), {}))
    with lock:
        if key not in made:
            made[key] = make()
        result: T = made[key]
        return result
