"""One attempt at a job: it claims the target, takes up earlier work, and decides what is kept."""

import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from types import TracebackType
from typing import Self

from haloband.planner.errors import (
    CancelledError,
    ClusterError,
    HalobandError,
    JobError,
    RefusedError,
)
from haloband.planner.plan import Plan
from haloband.workers.formats.faults import explained
from haloband.workers.formats.places import LocalPlace, Place
from haloband.workers.formats.target import FileTarget
from haloband.workers.resume.claims import BusyError, await_writers, claimed
from haloband.workers.resume.journal import Entry, Journal, written
from haloband.workers.resume.log import Log
from haloband.workers.resume.recorder import Recorder

VERSION = 1
"""Of the record. One of another version is ignored, and the job starts again."""
WORTH_KEEPING = 60
"""Seconds of work after which even a job that fails keeps its strips."""
MARK = "attempt"
"""A file in the staging folder with a random token, which ties a record to those very parts."""


class Attempt:
    """Inside the `with` block, this job alone may write the target."""

    def __init__(
        self, source: Place, targets: Sequence[FileTarget], key: str, *, is_brief: bool
    ) -> None:
        """`targets` are those of the result and of its overviews. A brief job is one strip."""
        self._is_brief = is_brief
        self._source, self._targets, self._key = source, targets, key
        self._staging = staging = targets[0].staging
        self._is_local = isinstance(staging.folder, LocalPlace)
        self._fence = staging.path(MARK) if self._is_local else None
        self._entries: list[Entry] = []
        self._token = b""
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        staging, self._began = self._staging, time.monotonic()
        with explained(RefusedError, "write", staging.target), ExitStack() as stack:
            if staging.scratch:
                staging.scratch.mkdir(parents=True, exist_ok=True)
            stack.enter_context(claimed(staging.claim, staging.target))
            if self._fence:
                await_writers(self._fence, staging.target)
            staging.recover()
            staging.check_replaceable(RefusedError)
            self._token = (staging.folder / MARK).contents()
            log = self._log()
            self._entries = log.read() if self._token else []
            receipts = (entry["receipt"] for _, entry in written(self._entries))
            if self._entries and not self._targets[0].can_resume(receipts):
                self._entries = []
            self._stack = stack.pop_all()
        try:
            groundwork = [] if self._entries else self._begin()
            self._replay()
            log = log if self._entries else self._log()
            self._recorder = Recorder(
                log, groundwork, is_draft=self._targets[0].is_draft, is_brief=self._is_brief
            )
        except BaseException:
            with self._stack, suppress(HalobandError):
                if not self._entries:
                    self._discard()
            raise
        return self

    def journal(self, level: int, plan: Plan) -> Journal:
        """Prepares one of the targets, once those before it are written."""
        if level:
            self._targets[level].prepare()
        earlier = [entry for entry in self._entries if entry["level"] == level]
        source = [self._source.path] if isinstance(self._source, LocalPlace) else []
        return Journal(self._recorder, level, plan, earlier, tuple(source), self._fence)

    @contextmanager
    def publishing(self) -> Iterator[None]:
        staging = self._staging
        self._recorder.stop(keep=bool(self._recorder.recorded))
        with explained(JobError, "write", staging.target):
            if (staging.folder / MARK).contents() != self._token:
                raise JobError(
                    f"{str(staging.folder)!r} was removed while the job ran: run it again"
                )
            self._outlast_writers()
        with nullcontext() if self._is_local else self._reserved():
            yield
        with suppress(OSError):
            staging.record.unlink()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        with self._stack:
            if error is None:
                return
            keep = self._worth_keeping(error)
            with suppress(HalobandError):
                self._recorder.stop(keep=keep)
            if not keep:
                with suppress(HalobandError):
                    self._discard()
            elif isinstance(error, HalobandError):
                folder = str(self._staging.folder)
                error.args = (f"{error} (the same job will resume from {folder!r})",)

    def _worth_keeping(self, error: BaseException) -> bool:
        if isinstance(error, CancelledError) or not (self._entries or self._recorder.added):
            return False
        interrupted = isinstance(error, ClusterError) or not isinstance(error, Exception)
        return interrupted or bool(self._entries) or time.monotonic() - self._began > WORTH_KEEPING

    def _log(self) -> Log:
        # Finishing a format may replace the file that the receipts describe.
        inode = None
        with suppress(FileNotFoundError):
            inode = self._staging.path().stat().st_ino if self._is_local else None
        header = {"version": VERSION, "key": self._key, "token": self._token.hex(), "inode": inode}
        return Log(self._staging.record, header)

    def _begin(self) -> list[Path]:
        """Clears away any other job's parts. Returns the files and folders that it made."""
        staging, self._token = self._staging, secrets.token_bytes(16)
        self._discard()
        if not self._is_local:
            # The record's name is the only trace of the folder's.
            with explained(JobError, "write", staging.record):
                staging.record.touch()
        self._targets[0].prepare()
        with explained(JobError, "write", staging.target):
            (staging.folder / MARK).create(self._token)
            if not self._is_local:
                return []
            folder = staging.path().parent
            return [*folder.rglob("*"), folder, folder.parent]

    def _replay(self) -> None:
        if self._entries:
            self._targets[0].resume()
        for box, entry in written(self._entries):
            self._targets[entry["level"]].accept(box, entry["receipt"])

    def _discard(self) -> None:
        """The record goes first, so that it never describes parts that are gone."""
        with explained(JobError, "clean up after", self._staging.target):
            self._staging.record.unlink(missing_ok=True)
            self._outlast_writers()
        self._targets[0].discard()

    def _outlast_writers(self) -> None:
        """An actor that was given up for dead must not write into a later job's parts."""
        if self._fence:
            with suppress(BusyError):
                await_writers(self._fence, self._staging.target)

    @contextmanager
    def _reserved(self) -> Iterator[None]:
        """A store is copied into a bucket chunk by chunk, and no lock here binds other machines."""
        target, owner = self._staging.target, self._staging.folder.name.encode()
        sign = target.sibling(f".{target.name}.publishing")
        with explained(JobError, "write", target):
            if not sign.create(owner) and sign.contents() != owner:
                raise JobError(
                    f"another job is publishing {str(target)!r}; if none is, remove {str(sign)!r}"
                )
        try:
            yield
        finally:
            with explained(JobError, "clean up after", target):
                sign.remove()
