"""The hidden place where a result is made, and the step that makes it appear."""

import glob
import hashlib
import os
import re
import secrets
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from haloband.planner.errors import JobError, RefusedError
from haloband.planner.memory import describe_bytes
from haloband.workers.formats.gdal.names import remove_private
from haloband.workers.formats.places import LocalPlace, Place

ZARR_MARKS = {"zarr.json", ".zarray", ".zgroup"}
ZARR_FILES = re.compile(r"zarr\.json|\..*|(c\.)?\d+(\.\d+)*")


@dataclass(frozen=True)
class Staging:
    target: Place
    folder: Place
    """Holds all that the job writes until it is published."""
    overwrite: bool
    scratch: Path | None = None

    @classmethod
    def of(
        cls, target: Place, *, is_store: bool, overwrite: bool, scratch: str | None
    ) -> "Staging":
        """A bucket cannot take parts of a file in any order, so those gather in `scratch`.

        The same target always gets the same folder, where a later attempt finds its parts.
        """
        digest = hashlib.sha256(os.fsencode(f"{os.geteuid()} {target.address}")).hexdigest()
        name = f".{Path(target.address).name[:40]}.{digest[:12]}.haloband"
        given = Path(scratch).expanduser().resolve() if scratch else None
        if isinstance(target, LocalPlace):
            return cls(target, target.sibling(name), overwrite, given)
        home = given or Path(tempfile.gettempdir()).resolve()
        if not is_store:
            return cls(target, LocalPlace(home / name), overwrite, given)
        # No lock keeps two machines out of one folder in a bucket, so each has its own.
        earlier = (path.stem for path in home.glob(f"{glob.escape(name)}-*.record"))
        folder = next(earlier, f"{name}-{secrets.token_hex(6)}")
        return cls(target, target.sibling(folder), overwrite, home)

    @property
    def claim(self) -> Path:
        """What the job that may write here holds."""
        if isinstance(self.folder, LocalPlace):
            return self.folder.path
        assert self.scratch
        return self.scratch / self.folder.name.rpartition("-")[0]

    @property
    def record(self) -> Path:
        """Lists the parts that are written."""
        return self.scratch / f"{self.folder.name}.record" if self.scratch else self.path("record")

    @property
    def result(self) -> Place:
        return self.folder / "result"

    def path(self, name: str = "result") -> Path:
        assert isinstance(self.folder, LocalPlace)
        return self.folder.path / name

    def check(self, size: int) -> None:
        """Refuses a target that may not be replaced, or cannot take `size` bytes."""
        self.check_replaceable(RefusedError)
        if not isinstance(self.folder, LocalPlace):
            return
        parent, start = self.folder.path.parent, f"cannot write {str(self.target)!r}"
        if not parent.is_dir():
            raise RefusedError(f"{start}: there is no folder {str(parent)!r}; create it first")
        if not os.access(parent, os.W_OK | os.X_OK):
            raise RefusedError(f"{start}: its folder is not writable")
        staged = self.path().stat().st_blocks * 512 if self.result.is_file() else 0
        if size > (free := shutil.disk_usage(parent).free + staged):
            raise RefusedError(
                f"{start}: it needs at least {describe_bytes(size)} and the disk has "
                f"{describe_bytes(free)} free"
            )

    def check_replaceable(self, fault: type[Exception]) -> None:
        target, name = self.target, repr(str(self.target))
        if not target.exists():
            return
        if target.is_folder():
            files = target.files()
            if not (ZARR_MARKS & set(files) and all(map(ZARR_FILES.fullmatch, files))):
                raise fault(f"{name} is a folder that is not just an array store: use another name")
        elif not target.is_file():
            raise fault(f"{name} exists and is not a regular file: use another name")
        if not self.overwrite:
            raise fault(f"{name} exists: set overwrite to replace it")

    def create(self) -> None:
        if isinstance(self.folder, LocalPlace):
            self.folder.path.mkdir(mode=0o777, exist_ok=True)

    def publish(self) -> None:
        self.recover()
        self.check_replaceable(JobError)
        target, result, replaces = self.target, self.result, self.target.exists()
        if replaces and isinstance(target, LocalPlace) and target.is_file() == result.is_file():
            shutil.copymode(target.path, self.path())
        if not replaces or (target.is_file() and result.is_file()):
            target.take(result)
        else:
            self._swap()
        remove_private(target)
        self.discard()

    def _swap(self) -> None:
        """No rename replaces a folder. The old one waits where `discard` cannot remove it."""
        self._old.take(self.target)
        try:
            self.target.take(self.result)
        except BaseException:
            if not self.target.exists():
                self.target.take(self._old)
            raise
        if not isinstance(self.target, LocalPlace):
            self._old.remove()

    @property
    def _old(self) -> Place:
        return self.target.sibling(f"{self.folder.name}.old")

    def recover(self) -> None:
        """Ends a swap that was cut short: the old target goes back, unless the new one is there."""
        if isinstance(self.target, LocalPlace) and self._old.exists():
            self.create()
            # Never removed under its own name, so what has that name is whole.
            spent = self.folder / f"replaced-{secrets.token_hex(4)}"
            (spent if self.target.exists() else self.target).take(self._old)

    def discard(self) -> None:
        self.recover()
        self.folder.remove()
