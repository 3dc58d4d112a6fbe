"""The state folder: where the token, the job store, uploads and results lie."""

import os
import re
import secrets
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from haloband.planner.errors import RefusedError
from haloband.workers.formats.places import sync

FILE_ID = re.compile(r"file-[0-9a-f]{32}")
JOB_ID = re.compile(r"job-[0-9a-f]{32}")
PRIVATE = 0o700


def new_id(kind: str) -> str:
    return f"{kind}-{secrets.token_hex(16)}"


def plain_name(name: str) -> str:
    """A file name that keeps nothing of a caller's but the suffix, by which kernels are read."""
    suffix = re.search(r"\.[A-Za-z0-9]{1,8}\Z", name)
    return f"data{suffix[0] if suffix else ''}"


@dataclass(frozen=True)
class StateFolder:
    path: Path

    @property
    def database(self) -> Path:
        return self.path / "jobs.sqlite"

    @property
    def held(self) -> Path:
        """Has a folder for each upload and each job, named by its id."""
        return self.path / "held"

    def upload(self, file_id: str, name: str) -> Path:
        """Alone in its folder, so that a model's external weights cannot name another upload."""
        return self.held / file_id / plain_name(name)

    def folder(self, owner: str) -> Path:
        return self.held / owner

    def result(self, job_id: str) -> Path:
        return self.folder(job_id) / "result"

    def lock(self, role: str) -> Path:
        return self.path / f"{role}.lock"

    def create(self) -> None:
        self.path.mkdir(PRIVATE, parents=True, exist_ok=True)
        self.held.mkdir(PRIVATE, exist_ok=True)
        os.close(os.open(self.database, os.O_CREAT | os.O_RDWR, 0o600))

    def remove(self, owner: str) -> None:
        shutil.rmtree(self.folder(owner), ignore_errors=True)

    def remove_all_but(self, known: Collection[str]) -> None:
        """Clears what a crash left behind: half an upload, or a job that was being deleted."""
        for entry in self.held.iterdir():
            ours = FILE_ID.fullmatch(entry.name) or JOB_ID.fullmatch(entry.name)
            if ours and entry.name not in known:
                self.remove(entry.name)

    def token(self) -> str:
        """`HALOBAND_TOKEN`, or else the folder's own, made on first use."""
        token, file = os.environ.get("HALOBAND_TOKEN", "").strip(), self.path / "token"
        if not token:
            if not file.exists():
                draft = file.with_suffix(".new")
                draft.touch(0o600)
                draft.write_text(secrets.token_urlsafe(32) + "\n")
                sync([draft])
                draft.replace(file)
            token = file.read_text(errors="replace").strip()
        if not re.fullmatch(r"[!-~]+", token):
            raise RefusedError(
                f"the token must be ASCII without spaces: fix HALOBAND_TOKEN, or remove {file}"
            )
        return token
