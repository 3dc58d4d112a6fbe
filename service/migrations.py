"""The job store's schema, as the scripts that build it.

A store's version is the number of scripts that it has had. Released scripts never change: a new
schema is one more script at the end.
"""

import sqlite3
from collections.abc import Sequence

from haloband.planner.errors import RefusedError

APPLICATION_ID = int.from_bytes(b"halo")

MIGRATIONS = (
    """
    CREATE TABLE files (
        id TEXT PRIMARY KEY,
        name TEXT NOT NULL,
        size INTEGER NOT NULL,
        used REAL NOT NULL          -- times are seconds since 1970
    );
    CREATE TABLE jobs (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        id TEXT NOT NULL UNIQUE,
        key TEXT UNIQUE,            -- the Idempotency-Key
        digest TEXT NOT NULL,       -- of the request
        name TEXT NOT NULL,         -- of the source, to show
        steps TEXT NOT NULL,        -- their names, to show
        axes TEXT NOT NULL,         -- of the source, for previews
        format TEXT NOT NULL,
        target TEXT,                -- a caller's own; NULL for a stored result
        seconds REAL NOT NULL,      -- predicted
        eight_bit INTEGER NOT NULL, -- whether values still mean 0 to 255, for previews
        state TEXT NOT NULL,
        created REAL NOT NULL,
        started REAL,
        finished REAL,
        attempts INTEGER NOT NULL,
        crashes INTEGER NOT NULL,   -- attempts that ended with the driver's death
        staging TEXT,               -- the hidden folder of an unfinished attempt
        receipt TEXT,               -- marks the result that was about to be published
        report TEXT,
        error TEXT
    );
    CREATE INDEX jobs_by_state ON jobs (state, number);
    CREATE INDEX jobs_by_finish ON jobs (finished);
    CREATE TABLE requests (
        job TEXT PRIMARY KEY REFERENCES jobs (id) ON DELETE CASCADE,
        body TEXT NOT NULL
    );
    CREATE TABLE uses (
        job TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
        file TEXT NOT NULL REFERENCES files (id) ON DELETE CASCADE,
        PRIMARY KEY (job, file)
    );
    CREATE INDEX uses_by_file ON uses (file);
    """,
)


def migrate(connection: sqlite3.Connection, scripts: Sequence[str] = MIGRATIONS) -> None:
    """Brings a store up to date, wholly or not at all."""
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    (owner,) = connection.execute("PRAGMA application_id").fetchone()
    (tables,) = connection.execute("SELECT count(*) FROM sqlite_master").fetchone()
    if tables and owner != APPLICATION_ID:
        raise RefusedError("the state folder's database is not haloband's: use another folder")
    if version > len(scripts):
        raise RefusedError(
            f"the job store has version {version} and this haloband knows {len(scripts)}: "
            "upgrade haloband, or use another state folder"
        )
    if version < len(scripts):
        stamp = f"PRAGMA user_version = {len(scripts)}; PRAGMA application_id = {APPLICATION_ID}"
        with connection:
            connection.executescript(";\n".join(["BEGIN IMMEDIATE", *scripts[version:], stamp]))
