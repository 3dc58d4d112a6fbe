"""Jobs on Ray actors that each have a GPU."""

import numpy as np
import pytest

import haloband as hb
from haloband.workers.devices import gpus
from tests import models
from tests.reference import assert_same_bits

IMAGE = np.random.default_rng(0).random((40, 30), np.float32)


@pytest.mark.parametrize("steps", [["laplace"], ["laplace:mode=wrap", "standardize"]])
def test_two_actors_exchange_halos(steps, embedded, tmp_path):
    np.save(tmp_path / "in.npy", IMAGE)
    options = {"cluster": embedded, "workers": 2, "bands": 2}
    report = hb.run(tmp_path / "in.npy", tmp_path / "out.npy", steps, **options)
    assert (report.device, report.workers) == ("cuda", 2)
    assert report.halo_bytes >= 2 * IMAGE[0].nbytes
    assert_same_bits(np.load(tmp_path / "out.npy"), hb.Pipeline(steps)(IMAGE))


def test_by_default_a_gpu_has_one_actor(embedded):
    pipeline, x = (
        hb.Pipeline(models.chain(np.random.default_rng(0), 2, 16)),
        np.stack([IMAGE[:12]] * 16),
    )
    assert hb.plan(
        np.broadcast_to(IMAGE[0, 0], (16, 9999, 9999)), pipeline, cluster=embedded
    ).workers == len(gpus())
    assert_same_bits(pipeline(x, cluster=embedded, bands=6), pipeline(x))
