"""The job store's format, and publishing exactly once."""

import contextlib
import hashlib
import sqlite3

import numpy as np
import pytest

import haloband as hb
from haloband.planner.options import Options
from haloband.service import publishing
from haloband.service.migrations import MIGRATIONS, migrate
from haloband.service.store import Store
from haloband.workers.runner import prepare
from tests.workers.formats.helpers import BLUR, names_in, noise

RELEASED = ["629cffd540fe2b2775c05ab749be212608d91fe4e4a91b3139d8daeff334fcbf"]
"""The SHA-256 of each script that stores in use have had."""
FIRST_ROWS = """
INSERT INTO files VALUES ('file-1', 'a.tif', 9, 1.0);
INSERT INTO jobs (id, key, digest, name, steps, axes, format, seconds, eight_bit, state, created,
    attempts, crashes)
VALUES ('job-1', 'k', 'd', 'a.tif', 'sobel', 'YX', 'tiff', 2, 0, 'running', 1, 1, 0);
INSERT INTO requests VALUES ('job-1', '{"source": "file-1", "steps": ["sobel"]}');
INSERT INTO uses VALUES ('job-1', 'file-1');
"""


@pytest.fixture
def first(tmp_path):
    """A connection to a store of version 1, with a job in it."""
    with contextlib.closing(sqlite3.connect(tmp_path / "store")) as connection:
        migrate(connection, MIGRATIONS[:1])
        connection.executescript(FIRST_ROWS)
        yield connection


def version(connection):
    return connection.execute("PRAGMA user_version").fetchone()[0]


def test_released_scripts_never_change():
    assert [hashlib.sha256(script.encode()).hexdigest() for script in MIGRATIONS] == RELEASED


def test_a_store_of_the_first_version_opens_with_its_jobs(first, tmp_path):
    with contextlib.closing(Store(tmp_path / "store")) as store:
        (job,) = store.active()
        assert (job.id, job.name, job.state) == ("job-1", "a.tif", "running")
        assert "sobel" in store.request(job.id)
        assert not store.remove_upload("file-1")
    assert version(first) == len(MIGRATIONS)


def test_later_scripts_run_once_and_in_order(first):
    later = ["ALTER TABLE jobs ADD owner TEXT DEFAULT 'a'", "UPDATE jobs SET owner = owner || 'b'"]
    for _ in range(2):
        migrate(first, [MIGRATIONS[0], *later])
    assert first.execute("SELECT id, owner FROM jobs").fetchall() == [("job-1", "ab")]
    assert version(first) == 3


def test_a_failed_migration_changes_nothing(first):
    before = [*first.iterdump()]
    with pytest.raises(sqlite3.OperationalError):
        migrate(first, [MIGRATIONS[0], "DROP TABLE uses", "DELETE FROM jobs; SELECT absent"])
    assert ([*first.iterdump()], version(first)) == (before, 1)


@pytest.mark.parametrize(
    ("pragma", "cause"),
    [("user_version = 99", "upgrade"), ("application_id = 7", "not haloband's")],
)
def test_a_newer_or_foreign_store_is_refused_untouched(first, tmp_path, pragma, cause):
    first.execute(f"PRAGMA {pragma}")
    before = (tmp_path / "store").read_bytes()
    with pytest.raises(hb.RefusedError, match=cause):
        Store(tmp_path / "store")
    assert (tmp_path / "store").read_bytes() == before


@pytest.mark.parametrize("name", ["out.npy", "out.zarr"])
def test_a_receipt_publishes_its_own_result_once_and_no_other(tmp_path, name):
    np.save(tmp_path / "in.npy", array := noise((50, 40)))
    job = prepare(tmp_path / "in.npy", tmp_path / name, BLUR.steps, Options())
    staging, receipts = job.passes[0].target.staging, []

    def crash(report):
        receipts.append(publishing.receipt(staging, report))
        staging.folder.path.rename(tmp_path / "saved")
        raise hb.JobError("crashed")

    with pytest.raises(hb.JobError, match="crashed"):
        job.run(on_staged=crash)
    target = str(tmp_path / name)
    assert publishing.finish(receipts[0], target, overwrite=False) is None
    (tmp_path / "saved").rename(staging.folder.path)
    for _ in range(2):
        assert publishing.finish(receipts[0], target, overwrite=False).shape == (50, 40)
        assert names_in(tmp_path) == ["in.npy", name]
    hb.run(target, tmp_path / "read.npy", [])
    np.testing.assert_array_equal(np.load(tmp_path / "read.npy"), BLUR(array))
    hb.run(tmp_path / "in.npy", target, ["sobel"], overwrite=True)
    assert publishing.finish(receipts[0], target, overwrite=False) is None
