"""Remembering the last few things made."""

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    """The last few things made, by key. A key that cannot be hashed is not remembered."""

    def __init__(self, count: int) -> None:
        self._count, self._lock = count, threading.Lock()
        self._made: dict[Hashable, T] = {}

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        try:
            return self._made[key]
        except TypeError:
            return make()
        except KeyError:
            pass
        made = make()
        with self._lock:
            if len(self._made) >= self._count:
                del self._made[next(iter(self._made))]
            self._made[key] = made
        return made
