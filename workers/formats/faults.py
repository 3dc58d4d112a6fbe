"""Turning what libraries and the system raise into one line that names the file."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from haloband.planner.errors import HalobandError

REMEDIES = {errno.ENOSPC: ": free some space", errno.EDQUOT: ": free some space"}


@contextmanager
def explained(kind: type[HalobandError], action: str, subject: object) -> Iterator[None]:
    """Raises `kind` in place of any other error: parsers meet a bad file with all sorts."""
    try:
        yield
    except HalobandError:
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
        remedy = REMEDIES.get(getattr(error, "errno", 0), "")
        line = cause.splitlines()[0][:300]
        raise kind(f"cannot {action} {str(subject)!r}: {line}{remedy}") from error
