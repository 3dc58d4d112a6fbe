"""Locks that end with their process, so that a killed job never blocks the next."""

import fcntl
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from haloband.planner.errors import RefusedError

WRITERS_SECONDS = 10
"""Actors outlive their driver, or an order to die, by less than this."""


class BusyError(RefusedError):
    """Another job is writing the target."""


def lock_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.lock")


@contextmanager
def claimed(path: Path, subject: object) -> Iterator[None]:
    """Holds `path` against every other job, on any machine that shares its file system."""
    lock = lock_of(path)
    while True:
        with os.fdopen(os.open(lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), "r+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise _busy(subject) from None
            # The last holder removes the file, and may have done so since it was opened here.
            if _is_at(file.fileno(), lock):
                try:
                    _check_owner(path)
                    yield
                    return
                finally:
                    lock.unlink(missing_ok=True)


@contextmanager
def writing(fence: Path) -> Iterator[None]:
    """Held by an actor for as long as it may write."""
    with fence.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        yield


def await_writers(fence: Path, subject: object) -> None:
    """Returns once no actor that holds `fence` is left."""
    limit = time.monotonic() + WRITERS_SECONDS
    with suppress(FileNotFoundError), fence.open("r+b") as file:
        while True:
            with suppress(BlockingIOError):
                return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if time.monotonic() > limit:
                raise _busy(subject)
            time.sleep(0.02)


def _busy(subject: object) -> BusyError:
    return BusyError(f"another job is writing {str(subject)!r}: wait for it, or use another name")


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _check_owner(path: Path) -> None:
    """The name can be guessed, so in a folder such as /tmp another user may have taken it."""
    with suppress(FileNotFoundError):
        found, is_public = path.lstat(), path.parent.stat().st_mode & stat.S_ISVTX
        if stat.S_ISLNK(found.st_mode) or (is_public and found.st_uid != os.geteuid()):
            raise RefusedError(f"{str(path)!r} is in the way and is not this user's: remove it")
