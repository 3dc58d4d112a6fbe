"""A GPU's job through the service and through a batch."""

import json
import subprocess

import numpy as np
import tifffile

import haloband as hb
from tests.reference import assert_same_bits
from tests.service.running import COMMAND, Served

IMAGE = np.random.default_rng(0).integers(0, 4096, (40, 30), np.uint16)
STEPS = ["laplace"]


def test_the_service_runs_it_on_an_actor(tmp_path):
    tifffile.imwrite(tmp_path / "in.tif", IMAGE)
    with Served(tmp_path) as served, served.client() as client:
        report = client.run(tmp_path / "in.tif", tmp_path / "out.tif", STEPS, device="cuda")
    assert report.device == "cuda"
    assert_same_bits(tifffile.imread(tmp_path / "out.tif"), hb.Pipeline(STEPS)(IMAGE))


def test_a_batch_may_use_both_devices(tmp_path):
    np.save(tmp_path / "in.npy", IMAGE)
    devices = ("cuda", "cpu")
    jobs = [{"source": "in.npy", "target": f"{d}.npy", "options": {"device": d}} for d in devices]
    (tmp_path / "jobs.json").write_text(json.dumps({"jobs": jobs, "steps": STEPS}))
    printed = subprocess.check_output([*COMMAND, "batch", "jobs.json", "--json"], cwd=tmp_path)
    assert tuple(job["report"]["device"] for job in json.loads(printed)["jobs"]) == devices
    for device in devices:
        expected = hb.Pipeline(STEPS)(IMAGE, device=device)
        assert_same_bits(np.load(tmp_path / f"{device}.npy"), expected)
