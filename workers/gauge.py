"""Measuring how far this process's memory rises."""

import threading
from typing import Self

import psutil

INTERVAL = 0.005
"""Seconds between looks."""


class Gauge:
    """`rise` is the most resident bytes seen inside the `with` block, above those at its start."""

    def __init__(self, *, watches: bool = True) -> None:
        """Unless it `watches`, it sees memory only when told to `look`."""
        self.rise, self._watches = 0, watches
        self._process, self._stop = psutil.Process(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="haloband-gauge", daemon=True)

    def __enter__(self) -> Self:
        self._idle = self._process.memory_info().rss
        if self._watches:
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        if self._watches:
            self._thread.join()

    def look(self) -> None:
        self.rise = max(self.rise, self._process.memory_info().rss - self._idle)

    def _watch(self) -> None:
        stopped = False
        while not stopped:
            stopped = self._stop.wait(INTERVAL)
            self.look()
