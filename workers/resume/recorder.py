"""Keeping the record. A strip enters it only once its pixels are on the disk."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from haloband.planner.errors import JobError
from haloband.workers.formats.faults import explained
from haloband.workers.formats.places import sync
from haloband.workers.resume.log import Log

INTERVAL = 0.05
"""Seconds between syncs. A shorter job makes none."""


class Recorder:
    """Syncs on its own thread, so that no worker waits for the disk."""

    def __init__(self, log: Log, groundwork: list[Path]) -> None:
        """`groundwork` is what the first strips were written into."""
        self.log, self._groundwork = log, groundwork
        self.recorded = 0
        self._waiting: deque[Any] = deque()
        self._writer: Any = None
        self._synced = 0
        self._error: JobError | None = None
        self._syncing, self._appending = threading.Lock(), threading.Lock()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="haloband-record", daemon=True)
        self._thread.start()

    def add(self, entry: Any) -> None:
        self._raise_any_error()
        if self._writer:
            self._waiting.append(entry)
        else:
            # Actors sync before they report.
            self._append([entry])

    @contextmanager
    def watching(self, writer: Any) -> Iterator[None]:
        """Entries added meanwhile wait until `writer` has synced."""
        self._writer = writer
        try:
            yield
        finally:
            with self._syncing:
                self._record_waiting()
                self._writer = None

    def stop(self, *, keep: bool) -> None:
        self._stop.set()
        self._thread.join()
        try:
            if keep:
                self._sync()
        finally:
            self.log.close()
        self._raise_any_error()

    def _keep(self) -> None:
        while not self._stop.wait(INTERVAL) and not self._error:
            with self._syncing:
                self._record_waiting()
            self._sync()

    def _record_waiting(self) -> None:
        entries = [self._waiting.popleft() for _ in range(len(self._waiting))]
        if entries and not self._error:
            with self._noting_errors():
                self._writer.sync()
                self._append(entries)

    def _append(self, entries: list[Any]) -> None:
        with self._appending, explained(JobError, "write", self.log.path):
            sync(self._groundwork)
            self._groundwork = []
            self.log.append(entries)
            self.recorded += len(entries)

    def _sync(self) -> None:
        if self._synced < (recorded := self.recorded):
            with self._noting_errors():
                self.log.sync()
                self._synced = recorded

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        """The system reports a lost write to one sync only, so the job must hear of it."""
        try:
            with explained(JobError, "write", self.log.path):
                yield
        except JobError as error:
            self._error = self._error or error

    def _raise_any_error(self) -> None:
        if self._error:
            raise self._error
