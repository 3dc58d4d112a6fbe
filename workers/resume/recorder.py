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
DRAFT_INTERVAL = 2.0
"""For parts that would otherwise never have to reach the disk."""


class Recorder:
    """Syncs on its own thread, so that no worker waits for the disk."""

    def __init__(self, log: Log, groundwork: list[Path], *, is_draft: bool, is_brief: bool) -> None:
        """`groundwork` is what strips are written into. A brief job records only when stopped."""
        self._log, self._groundwork, self._is_draft = log, groundwork, is_draft
        self.added = self.recorded = self._synced = 0
        self._unsynced: deque[Any] = deque()
        self._durable: deque[Any] = deque()
        self._writer: Any = None
        self._is_long = False
        self._error: JobError | None = None
        self._syncing, self._appending = threading.Lock(), threading.Lock()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="haloband-record", daemon=True)
        if not is_brief:
            self._thread.start()

    def add(self, entry: Any) -> None:
        # Actors sync before they report.
        (self._unsynced if self._writer else self._durable).append(entry)
        self.added += 1
        if self._is_long and not self._writer:
            self._append()
        self._raise_any_error()

    @contextmanager
    def watching(self, writer: Any) -> Iterator[None]:
        """Entries added meanwhile wait until `writer` has synced."""
        self._writer, spent = writer, False
        try:
            yield
            # A whole draft is about to be replaced.
            spent = self._is_draft
        finally:
            with self._syncing:
                self._unsynced.clear() if spent else self._sync_writer()
                self._writer = None

    def stop(self, *, keep: bool) -> None:
        """With `keep`, every entry is recorded first."""
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join()
        if keep:
            self._commit()
        self._log.close()
        self._raise_any_error()

    def _keep(self) -> None:
        while not self._stop.wait(DRAFT_INTERVAL if self._is_draft else INTERVAL):
            self._is_long = True
            with self._syncing:
                self._sync_writer()
            self._commit()

    def _sync_writer(self) -> None:
        if (entries := _drain(self._unsynced)) and not self._error:
            with self._noting_errors():
                self._writer.sync()
                self._durable.extend(entries)

    def _append(self) -> None:
        with self._appending:
            if (entries := _drain(self._durable)) and not self._error:
                with self._noting_errors():
                    sync(self._groundwork)
                    self._groundwork = []
                    self._log.append(entries)
                    self.recorded += len(entries)

    def _commit(self) -> None:
        self._append()
        if self._synced < (recorded := self.recorded):
            with self._noting_errors():
                self._log.sync()
                self._synced = recorded

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        """The system reports a lost write to one sync only, so the job must hear of it."""
        try:
            with explained(JobError, "write", self._log.path):
                yield
        except JobError as error:
            self._error = self._error or error

    def _raise_any_error(self) -> None:
        if self._error:
            raise self._error


def _drain(entries: deque[Any]) -> list[Any]:
    return [entries.popleft() for _ in range(len(entries))]
