"""Resume records and batch receipts stay valid for as long as the bits do."""

from types import SimpleNamespace

import numpy as np
import pytest

import haloband as hb
from haloband.planner.options import parse_options
from haloband.workers.resume import key
from haloband.workers.resume.bits import parts_key


def test_a_job_has_the_key_that_the_first_release_gave_it(monkeypatch):
    monkeypatch.setattr(key, "host_unit", lambda: SimpleNamespace(name="avx2"))
    monkeypatch.setattr(key, "stamp_of", lambda place: "1")
    steps = hb.Pipeline(["gaussian:sigma=2", "correlate:kernel=[[1,2]]"]).steps
    options = parse_options({"dtype": "same", "memory": "1GiB"})
    place, source = SimpleNamespace(address="a.tif"), SimpleNamespace(revision=0, sides={})
    assert key.job_key(place, source, key.digest(steps), options) == (
        "ba9aa6a41ba661d058b2a94dbd8609528935f674c2a3dd1f651840d5da0ec6be"
    )


@pytest.mark.parametrize(
    ("step", "shape", "resumes"),
    [
        ("gaussian:sigma=2", (50, 50), True),
        ("standardize:percentiles=[1,99]", (50, 50), True),
        ("avg_pool:kernel_size=2", (50, 50), True),
        ("avg_pool:kernel_size=20", (50, 50), False),
        ("box:size=3", (50, 50), False),
        ("gaussian:sigma=2", (1, 50), False),
    ],
)
def test_the_first_releases_parts_are_kept_where_the_bits_are_the_same(step, shape, resumes):
    recipe = hb.plan(np.zeros(shape, np.float32), [step]).recipe
    assert (parts_key("first", recipe) == "first") == resumes


@pytest.mark.parametrize(
    ("step", "resumes"),
    [("disk:radius=20", False), ("disk:radius=60", True), ("box:size=200", False)],
)
def test_a_gpus_parts_are_kept_where_the_bits_are_the_same(step, resumes):
    recipe = hb.plan(np.zeros((999, 999), np.float32), [step], device="cuda").recipe
    assert (parts_key("second", recipe) == "second") == resumes
