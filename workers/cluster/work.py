"""What the driver and an actor send each other."""

import functools
import os
from importlib.metadata import version
from typing import Any, NamedTuple, Protocol

from haloband.planner.errors import HalobandError, JobError

INLINE_BYTES = 96 << 10
"""Ray sends a value of up to 100 KiB with its call, and a larger one through the object store."""


class Desk(Protocol):
    """One job's state on one actor. Its items are strips, or the images of a batch."""

    def brief(self, news: Any) -> None:
        """Takes what the driver last told every actor."""

    def start(self, item: Any) -> Any:
        """Asks for whatever can travel while the item before is computed."""

    def finish(self, started: Any) -> Any:
        """Does the work, on a computing thread. Returns what the driver is told."""

    def sync(self) -> None:
        """Waits until the items finished so far would outlast this node."""

    def close(self) -> None: ...


class Host(Protocol):
    """The actor, as a desk sees it."""

    name: str
    """Of the job."""
    closing: bool
    """The driver has asked the job to stop."""

    def beat(self) -> None:
        """Tells the driver that a long item is not stuck."""


class Work(Protocol):
    """A job, as it travels to each actor."""

    def open(self, host: Host) -> Desk: ...


class Hello(NamedTuple):
    """An actor that has started."""

    node: str
    host: str
    process: int
    version: str
    fits: bool
    """Whether its processor can run the driver's leaves."""
    card: str | None
    """The kind of its GPU, if it was started for one and can use it."""


class Outcome(NamedTuple):
    """What became of a lease."""

    results: list[Any]
    """Of its first items. They are synced."""
    seconds: float
    error: HalobandError | None
    """What stopped the next item."""


@functools.cache
def product_version() -> str:
    return version("haloband")


def storage_settings() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith("AWS_")}


def as_job_error(error: Exception) -> HalobandError:
    """One line that any process can unpickle."""
    if isinstance(error, HalobandError):
        return error
    return JobError(" ".join(f"{type(error).__name__}: {error}".split()))
