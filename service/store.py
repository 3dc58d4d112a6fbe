"""The job store: what the service has promised, in SQLite. A write is on disk when it returns."""

import sqlite3
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from haloband.planner.errors import RefusedError
from haloband.service.migrations import migrate
from haloband.service.models import State

ACTIVE = "state IN ('queued', 'running')"
IN_USE = (
    f"EXISTS (SELECT 1 FROM uses JOIN jobs ON jobs.id = job WHERE file = files.id AND {ACTIVE})"
)


@dataclass(frozen=True)
class Upload:
    id: str
    name: str
    size: int
    used: float = field(default_factory=time.time)


@dataclass
class Job:
    """A row of the `jobs` table, whose columns `migrations` describes."""

    id: str
    key: str | None
    digest: str
    name: str
    steps: str
    axes: str
    format: str
    target: str | None
    seconds: float
    eight_bit: bool
    number: int | None = None
    state: State = "queued"
    created: float = field(default_factory=time.time)
    started: float | None = None
    finished: float | None = None
    attempts: int = 0
    crashes: int = 0
    staging: str | None = None
    receipt: str | None = None
    report: str | None = None
    error: str | None = None


class Store:
    """For any thread. Reads have their own connection, so they never wait for a write's sync."""

    def __init__(self, path: Path) -> None:
        self._writer, self._reader = (sqlite3.connect(path, check_same_thread=False) for _ in "wr")
        self._writing, self._reading = threading.Lock(), threading.Lock()
        self._reader.row_factory = sqlite3.Row
        try:
            migrate(self._writer)
            self._writer.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON"
            )
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        with self._reading, self._writing:
            self._reader.close()
            self._writer.close()

    def _rows(self, query: str, *values: Any) -> list[sqlite3.Row]:
        with self._reading:
            return self._reader.execute(query, values).fetchall()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._writing, self._writer:
            yield self._writer

    def _jobs(self, condition: str, *values: Any) -> list[Job]:
        return [Job(**row) for row in self._rows(f"SELECT * FROM jobs WHERE {condition}", *values)]

    def job(self, job_id: str) -> Job | None:
        return next(iter(self._jobs("id = ?", job_id)), None)

    def job_with_key(self, key: str) -> Job | None:
        return next(iter(self._jobs("key = ?", key)), None)

    def active(self) -> list[Job]:
        return self._jobs(f"{ACTIVE} ORDER BY number")

    def littering(self) -> list[Job]:
        """Finished jobs whose staging folders may still be there."""
        return self._jobs(f"staging IS NOT NULL AND NOT {ACTIVE}")

    def finished_before(self, moment: float) -> list[Job]:
        return self._jobs("finished < ?", moment)

    def page(self, count: int, before: int, state: State | None) -> list[Job]:
        """The newest jobs whose numbers are below `before`."""
        if state is None:
            return self._jobs("number < ? ORDER BY number DESC LIMIT ?", before, count)
        return self._jobs(
            "state = ? AND number < ? ORDER BY number DESC LIMIT ?", state, before, count
        )

    def request(self, job_id: str) -> str | None:
        rows = self._rows("SELECT body FROM requests WHERE job = ?", job_id)
        return rows[0]["body"] if rows else None

    def upload(self, file_id: str) -> Upload | None:
        rows = self._rows("SELECT * FROM files WHERE id = ?", file_id)
        return Upload(**rows[0]) if rows else None

    def is_needed(self, file_id: str) -> bool:
        """By a job that has not ended."""
        return bool(self._rows(f"SELECT 1 FROM files WHERE id = ? AND {IN_USE}", file_id))

    def ids(self) -> set[str]:
        return {row["id"] for row in self._rows("SELECT id FROM files UNION SELECT id FROM jobs")}

    def add_upload(self, upload: Upload) -> None:
        with self._transaction() as database:
            _insert(database, "files", asdict(upload))

    def add_job(self, job: Job, request: str, files: Collection[str]) -> None:
        with self._transaction() as database:
            _insert(database, "jobs", asdict(job))
            _insert(database, "requests", {"job": job.id, "body": request})
            for file in files:
                touch = "UPDATE files SET used = ? WHERE id = ?"
                if not database.execute(touch, (job.created, file)).rowcount:
                    raise RefusedError(f"{file} was just removed: upload it again")
                _insert(database, "uses", {"job": job.id, "file": file})

    def update(self, job_id: str, changes: dict[str, Any]) -> None:
        """Sets columns of a job. The end of a job counts as a use of its files."""
        with self._transaction() as database:
            columns = ", ".join(f"{name} = ?" for name in changes)
            database.execute(f"UPDATE jobs SET {columns} WHERE id = ?", (*changes.values(), job_id))
            if "finished" in changes:
                database.execute(
                    "UPDATE files SET used = ? WHERE id IN (SELECT file FROM uses WHERE job = ?)",
                    (changes["finished"], job_id),
                )

    def remove_job(self, job_id: str) -> None:
        with self._transaction() as database:
            database.execute("DELETE FROM jobs WHERE id = ?", (job_id,))

    def remove_upload(self, file_id: str) -> bool:
        """Forgets a file, unless an unfinished job needs it."""
        return bool(self._remove_uploads("id = ?", file_id))

    def remove_uploads_before(self, moment: float) -> list[str]:
        return self._remove_uploads("used < ?", moment)

    def _remove_uploads(self, condition: str, value: str | float) -> list[str]:
        with self._transaction() as database:
            chosen = f"FROM files WHERE {condition} AND NOT {IN_USE}"
            ids = [file for (file,) in database.execute(f"SELECT id {chosen}", (value,))]
            database.execute(f"DELETE {chosen}", (value,))
        return ids


def _insert(database: sqlite3.Connection, table: str, row: dict[str, Any]) -> None:
    marks = ", ".join("?" * len(row))
    database.execute(f"INSERT INTO {table} ({', '.join(row)}) VALUES ({marks})", [*row.values()])
