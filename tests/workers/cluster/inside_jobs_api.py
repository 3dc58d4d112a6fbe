"""Through Ray's Jobs API. `test_nodes.py` runs this file."""

import json
import os
import secrets
import socket
import subprocess
import sys
from pathlib import Path

from haloband.workers.cluster import session
from tests.reference import assert_same_bits
from tests.workers.cluster import nodes, support

RAY = [sys.executable, "-m", "ray.scripts.scripts"]


def listens(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def test_a_submitted_batch_runs_on_the_job_s_own_cluster(tmp_path):
    nodes.enter()
    (tmp_path / "home").mkdir()
    # With this file, the API server returns before its metadata query.
    (tmp_path / "home" / "ray_bootstrap_config.yaml").write_text("{}")
    from haloband.workers.caches import folder

    environment = os.environ | session.QUIET
    environment |= {
        session.LOOPBACK: "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
        "RAY_worker_niceness": "0",
        "HOME": str(tmp_path / "home"),
        "HALOBAND_CACHE_DIR": str(folder("leaves").parent),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    }
    images = [support.make_image(tmp_path / f"{n}.npy", n, (64, 64)) for n in range(12)]
    jobs = [{"source": f"{n}.npy", "target": f"{n}.tif"} for n in range(12)]
    (tmp_path / "jobs.json").write_text(json.dumps({"steps": ["gaussian:sigma=2"], "jobs": jobs}))
    start = [*RAY, "start", "--head", "--block", "--dashboard-host=127.0.0.1"]
    start += ["--disable-usage-stats", "--num-cpus=2", "--num-gpus=0", '--resources={"TPU": 0}']
    start += [f"--object-store-memory={100 << 20}"]

    def submit(*command):
        submission = [*RAY, "job", "submit", "--address", "http://127.0.0.1:8265", "--", *command]
        done = subprocess.run(submission, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    with subprocess.Popen(start, env=environment) as head:
        try:
            support.wait_until(lambda: listens(8265) and listens(52365), 120)
            said = submit("haloband", "batch", tmp_path / "jobs.json")
            run = ["run", tmp_path / "0.npy", tmp_path / "again.npy", "gaussian:sigma=2"]
            report = submit("haloband", *run, "--bands", "2", "--workers", "2", "--json")
        finally:
            head.terminate()
    assert "12 succeeded, 0 skipped, 0 failed" in said
    for number, image in enumerate(images):
        assert_same_bits(support.read(tmp_path / f"{number}.tif"), support.BLUR(image))
    # No cluster was named, yet halos travelled between actors.
    assert f'"halo_bytes":{2 * 8 * 64 * 4},' in report
