"""Receipts for the finished targets of a batch, so that running it again skips them."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from haloband.planner.errors import JobError
from haloband.workers.formats.faults import explained
from haloband.workers.formats.places import LocalPlace, Place
from haloband.workers.formats.staging import Staging
from haloband.workers.resume.claims import claimed, lock_of
from haloband.workers.resume.key import stamp_of

VERSION = 1
FOLDER = ".haloband"


@dataclass(frozen=True)
class Receipt:
    """Says that `target`, exactly as it is now, is the result of the job with some key."""

    target: Place
    place: Place

    @classmethod
    def of(cls, target: Place, scratch: str | None) -> Self:
        if scratch and isinstance(target, LocalPlace):
            folder: Place = LocalPlace(Path(scratch).expanduser().resolve() / FOLDER)
            name = target.address
        else:
            folder, name = target.sibling(FOLDER), Path(target.address).name
        return cls(target, folder / hashlib.sha256(os.fsencode(name)).hexdigest()[:32])

    def exists(self) -> bool:
        return self.target.exists() and self.place.is_file()

    def holds(self, key: str) -> bool:
        return self.place.contents() == _text(key, self.target)

    def write(self, key: str, result: Place) -> None:
        """`result` is the target, or what is about to be renamed to it."""
        with explained(JobError, "write", self.place):
            if isinstance(self.place, LocalPlace):
                self.place.path.parent.mkdir(exist_ok=True)
            self.place.remove()
            self.place.create(_text(key, result))


def _text(key: str, result: Place) -> bytes:
    fields = {"version": VERSION, "key": key, "result": stamp_of(result, moved=True)}
    return json.dumps(fields).encode()


def clear_after(target: Place) -> None:
    """Removes what a job left if it was killed just after its result appeared."""
    if not isinstance(target, LocalPlace):
        return
    staging = Staging.of(target, is_store=False, overwrite=False, scratch=None)
    if lock_of(staging.claim).exists():
        with claimed(staging.claim, target):
            # A result that is still there is another job's, which may resume.
            if not staging.result.exists():
                staging.discard()
