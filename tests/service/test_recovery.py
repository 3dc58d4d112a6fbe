"""Jobs outlive the service, its driver and Ray."""

import contextlib
import signal
import sqlite3

import numpy as np
import pytest

import haloband as hb
from tests.service import soak
from tests.service.running import BLUR, HEAVY, Served, until
from tests.workers.formats.helpers import names_in, noise

ARRAY = noise((120, 90), "float32")


@pytest.fixture(scope="module")
def fragile(tmp_path_factory):
    with Served(tmp_path_factory.mktemp("fragile")) as served:
        yield served


def kill_one(service, name):
    """Kills the driver or one of Ray's processes, and waits for a new driver."""
    readies, (_, driver, *ray) = len(service.events("ready")), service.family()
    (driver if name == "driver" else next(each for each in ray if each.name() == name)).kill()
    until(lambda: len(service.events("ready")) > readies)


def test_a_job_resumes_after_kill_9_and_after_losing_ray(fragile):
    image = np.random.default_rng(0).integers(256, size=(48_000, 2048), dtype="uint8")
    np.save(fragile.root / "in.npy", image)
    fields = {"target": "out.npy", "options": {"dtype": "same", "workers": 1}}
    job = fragile.submit("in.npy", HEAVY, key="once", **fields)
    until(lambda: fragile.status(job)["progress"] > 0.15)
    fragile.kill()
    assert not (fragile.root / "out.npy").exists()

    fragile.start()
    assert fragile.submit("in.npy", HEAVY, key="once", **fields) == job
    until(lambda: fragile.status(job)["progress"] > 0.4)
    kill_one(fragile, "raylet")
    status = fragile.wait(job)
    assert status["attempts"] == 3
    assert 0 < status["report"]["rows_resumed"] < len(image)
    np.testing.assert_array_equal(
        np.load(fragile.root / "out.npy"), hb.Pipeline(HEAVY)(image, dtype="same")
    )
    assert names_in(fragile.root) == ["in.npy", "out.npy"]
    for name in names_in(fragile.root):
        (fragile.root / name).unlink()


def test_a_job_that_keeps_losing_its_driver_fails_and_the_service_goes_on(fragile):
    job = fragile.under_way(fragile.submit_endless())
    for attempt, name in enumerate(("gcs_server", "driver", "driver"), 1):
        until(lambda attempt=attempt: fragile.status(job)["attempts"] == attempt)
        kill_one(fragile, name)
    assert "died 3 times" in fragile.wait(job, "failed")["error"]
    found = np.load(fragile.result(fragile.submit(fragile.upload(ARRAY))))
    np.testing.assert_array_equal(found, hb.Pipeline(BLUR)(ARRAY))


def test_a_graceful_stop_keeps_every_promise(fragile):
    np.save(fragile.root / "own.npy", ARRAY)
    published = fragile.submit("own.npy", target="own.npy", options={"overwrite": True})
    fragile.wait(published)
    stored = fragile.submit(fragile.upload(ARRAY))
    fragile.wait(stored)
    endless = fragile.under_way(fragile.submit_endless(target="endless.tif"))
    with fragile.http.stream("GET", f"/v1/jobs/{endless}/events") as stream:
        assert fragile.kill(signal.SIGTERM) == 0
        assert b'"state":"running"' in stream.read()
    assert fragile.events()[-1]["event"] == "stopped"

    # As if the service had died between publishing a result and recording that.
    with contextlib.closing(sqlite3.connect(fragile.state / "jobs.sqlite")) as store, store:
        undo = "UPDATE jobs SET state = 'running', finished = NULL, report = NULL WHERE id = ?"
        store.execute(undo, [published])
    (half_uploaded := fragile.state / "held" / f"file-{'0' * 32}").mkdir()

    fragile.start(ready=False)
    assert not half_uploaded.exists()
    assert fragile.http.post(f"/v1/jobs/{endless}/cancel").json()["state"] == "cancelled"
    assert fragile.wait(published)["report"]["shape"] == [120, 90]
    for found in (fragile.root / "own.npy", fragile.result(stored)):
        np.testing.assert_array_equal(np.load(found), hb.Pipeline(BLUR)(ARRAY))
    until(lambda: names_in(fragile.root) == ["endless.npy", "own.npy"])


def test_many_clients_and_a_kill(fragile):
    soak.run(fragile, jobs=48, clients=8, kills=1)
