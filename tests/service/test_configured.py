"""A service with no data root and no given token, small limits, a bucket and a short memory."""

import contextlib
import os
import pty
import sqlite3
import stat
import subprocess
import sys
import time
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

import haloband as hb
from tests.service.running import BLUR, COMMAND, HEAVY, Served, npy, problem, until
from tests.workers.formats.helpers import names_in, noise
from tests.workers.formats.test_s3 import Bucket, server  # noqa: F401

ARRAY = noise((120, 90), "float32")
KEEP_SECONDS = 100


@pytest.fixture(scope="module")
def bucket(server):  # noqa: F811
    return Bucket(server.client)


@pytest.fixture(scope="module")
def small(tmp_path_factory, server, bucket):  # noqa: F811
    keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}
    arguments = ["--allow-url", bucket / "open", "--allow-host", "Team.Example"]
    arguments += ["--limit=queue=2", "--limit=upload=2MiB", f"--keep-hours={KEEP_SECONDS / 3600}"]
    environment = keys | {"AWS_ENDPOINT_URL": server.url}
    folder = tmp_path_factory.mktemp("small")
    with Served(folder, *arguments, rooted=False, environment=environment) as served:
        yield served


def endless(service, **fields):
    """Padding makes a long job of a small upload."""
    steps = [{"op": "conv2d", "weight": [[[[1]]]], "padding": [32_000, 100]}] * 24
    return service.submit(
        service.upload(ARRAY), [*steps, *HEAVY], format="tiff", options={"workers": 1}, **fields
    )


def test_without_a_data_root_no_path_is_read(small):
    np.save(small.root / "in.npy", ARRAY)
    assert "--data-root" in problem(small.post(small.root / "in.npy"), 422)
    assert "--data-root" in problem(small.post(small.upload(ARRAY), target="out.npy"), 422)


def test_a_named_host_is_allowed(small):
    for headers in ({"Host": "team.example"}, {"Origin": "https://team.example"}):
        assert small.http.get("/v1/jobs", headers=headers).status_code == 200


def test_urls_under_the_prefix_and_no_others(small, server, bucket, tmp_path):  # noqa: F811
    for key, array in {
        "open/in.npy": ARRAY,
        "open/k.npy": np.eye(2),
        "opener/in.npy": ARRAY,
    }.items():
        server.client.put_object(Bucket=bucket.name, Key=key, Body=npy(array))
    steps = [{"op": "correlate", "kernel": bucket / "open/k.npy"}]
    for name in ("open/out.tif", "open/out.zarr"):
        small.wait(small.submit(bucket / "open/in.npy", steps, target=bucket / name))
        np.testing.assert_array_equal(bucket.read(name, tmp_path), hb.correlate(ARRAY, np.eye(2)))
    asked = len(server.requests)
    for key in ("opener/in.npy", "open/../opener/in.npy", "open/%2e%2e/opener/in.npy", "open//x"):
        assert "allowed prefix" in problem(small.post(bucket / key), 422)
    assert len(server.requests) == asked


def test_an_upload_over_the_limit_leaves_nothing(small, tmp_path):
    held = set(names_in(small.state / "held"))
    pieces = (bytes(1 << 20) for _ in range(3))
    assert "upload limit" in problem(small.http.post("/v1/files", content=pieces), 413)
    assert set(names_in(small.state / "held")) <= held
    (tmp_path / "large").write_bytes(bytes(3 << 20))
    with small.client() as client, pytest.raises(hb.RefusedError, match="takes up to"):
        client.upload(tmp_path / "large")


def test_a_full_queue_says_when_to_come_back_and_the_client_does(small, monkeypatch):
    jobs = [endless(small, key=key) for key in "ab"]
    response = small.post(small.upload(ARRAY))
    problem(response, 429)
    assert int(response.headers["retry-after"]) >= 1

    waits = []

    def make_room(seconds):
        waits.append(seconds)
        for job in jobs:
            small.http.delete(f"/v1/jobs/{job}")

    clock = SimpleNamespace(monotonic=time.monotonic, sleep=make_room)
    monkeypatch.setattr("haloband.client.connection.time", clock)
    with small.client() as client:
        assert client.submit(small.upload(ARRAY), BLUR).wait().shape == ARRAY.shape
    assert len(waits) == 1
    assert waits[0] >= 1


def test_files_and_jobs_expire_unless_a_job_needs_them(small):
    running = endless(small)
    small.wait(job := small.submit(file := small.upload(ARRAY)))
    with contextlib.closing(sqlite3.connect(small.state / "jobs.sqlite")) as store, store:
        store.execute("UPDATE jobs SET finished = finished - ?", [KEEP_SECONDS])
        store.execute("UPDATE files SET used = used - ?", [KEEP_SECONDS])
        (needed,) = store.execute("SELECT file FROM uses WHERE job = ?", [running]).fetchone()
    young = small.upload(ARRAY)
    until(lambda: set(names_in(small.state / "held")) - {running} == {needed, young})
    problem(small.http.get(f"/v1/jobs/{job}"), 404)
    assert "expired" in problem(small.post(file), 422)
    small.http.delete(f"/v1/jobs/{running}")


def test_a_token_is_made_once_and_shown_only_to_a_terminal(tmp_path):
    served = Served(tmp_path, environment={"HALOBAND_TOKEN": ""})
    try:
        served.start(ready=False)
        token = (served.state / "token").read_text().strip()
        assert len(token) >= 40
        assert stat.S_IMODE((served.state / "token").stat().st_mode) == 0o600
        problem(served.http.get("/v1/jobs"), 401)
        headers = {"Authorization": f"Bearer {token}"}
        assert served.http.get("/v1/jobs", headers=headers).status_code == httpx.codes.OK
        assert token not in served.log_file.read_text()
    finally:
        served.__exit__()

    ours, theirs = pty.openpty()
    command = [*COMMAND, "serve", "--port=0", "--state-dir", served.state]
    pipes = {"stdout": theirs, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=served.environment, **pipes) as process, open(ours) as shown:  # noqa: PTH123
        os.close(theirs)
        try:
            assert next(line for line in shown if "Page" in line).endswith(f"/#token={token}\n")
        finally:
            process.terminate()


def test_it_joins_a_cluster_and_leaves_it_running(embedded, tmp_path):
    hb.Pipeline(BLUR)(ARRAY, cluster=embedded)
    address = sys.modules["ray"].get_runtime_context().gcs_address
    assert address.startswith("127.0.0.1:")
    with Served(tmp_path, "--cluster", address) as joined:
        assert len(joined.family()) == 2
        found = np.load(joined.result(joined.submit(joined.upload(ARRAY), options={"bands": 2})))
        with joined.client() as client, pytest.raises(hb.RefusedError, match="cluster has no GPU"):
            client.submit(joined.upload(ARRAY), BLUR, device="cuda", device_memory="1GiB")
    np.testing.assert_array_equal(found, hb.Pipeline(BLUR)(ARRAY, cluster=embedded))
