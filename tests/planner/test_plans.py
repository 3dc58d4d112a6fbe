"""Cores, halos, stages and memory, as a plan shows them."""

import json
import pickle

import numpy as np
import pytest

import haloband as hb
from haloband.planner.ranges import Span
from tests import models

RAMP = np.linspace(0, 1, 9)


def image(*shape):
    return np.broadcast_to(np.float32(0), shape)


def ones(*shape, **more):
    return {"op": "correlate", "kernel": np.arange(np.prod(shape)).reshape(shape) ** 2 + 1, **more}


@pytest.mark.parametrize("bands", [1, 2, 7, 33])
@pytest.mark.parametrize("stride", [1, 2, 5])
def test_cores_and_outputs_cover_the_image_once(bands, stride):
    layer = {"op": "conv2d", "weight": np.ones((1, 1, 3, 3)), "stride": stride, "padding": 3}
    plan = hb.plan(image(33, 20), [layer], bands=bands)
    rows = [plan.band(band) for band in range(bands)]
    assert [y for band in rows for y in range(*band.core)] == list(range(33))
    assert [y for band in rows for y in range(*band.outputs)] == list(range(plan.shape[0]))
    assert all(band.outputs.start == -(-band.core.start // stride) for band in rows)


def test_halos_may_differ_in_depth():
    plan = hb.plan(image(30, 20), [ones(4, 4)], bands=3)
    assert plan.band(1).halos == [Span(8, 10), Span(20, 21)]


def test_halos_may_span_several_bands():
    assert hb.plan(image(9, 9), [ones(5, 5)], bands=9).band(4).halos == [Span(2, 4), Span(5, 7)]


def test_under_wrap_the_first_band_reads_the_last():
    plan = hb.plan(image(9, 9), [ones(3, 3, mode="wrap")], bands=2)
    assert plan.band(0).halos == [Span(4, 5), Span(8, 9)]


def test_a_chain_is_one_stage_and_its_halos_add_up():
    plan = hb.plan(image(100, 100), ["gaussian:sigma=1", "sobel", "box:size=3"], bands=2)
    assert len(plan.stages) == 1
    assert plan.band(0).halos == [Span(50, 56)]


@pytest.mark.parametrize(
    ("step", "algorithm"),
    [
        (ones(5, 5), "stencil 5x5"),
        (
            {"op": "correlate", "kernel": np.outer(np.arange(1, 22), np.hanning(23)[1:-1])},
            "stencil 1x21",
        ),
        ({"op": "correlate", "kernel": 2 + np.outer(RAMP, RAMP**2)}, "stencil 1x9"),
        ("box:size=25", "box sum 25x25"),
        ("box:size=1999", "box sum 1999x1999"),
        ("disk:radius=20", "fourier 41x41"),
        ({"op": "conv2d", "weight": np.ones((32, 1, 3, 3))}, "conv 3x3"),
    ],
)
def test_the_algorithm_follows_from_the_kernel(step, algorithm):
    assert algorithm in hb.plan(image(2000, 2000), [step]).stages[0].operations


def test_a_small_job_is_not_split():
    plan = hb.plan(image(64, 64), ["gaussian:sigma=1"])
    assert (plan.bands, plan.workers) == (1, 1)


def test_thin_bands_of_a_deep_network_exchange_halos():
    deep = models.chain(np.random.default_rng(0), 12, 64)
    thick, thin = (hb.plan(image(1, 64, 2048, 2048), deep, bands=n, workers=2) for n in (2, 128))
    assert [stage["result"] for stage in thick.to_dict()["stages"]] == ["written"]
    assert "exchanged" in str(thin)


def test_a_plan_that_cannot_fit_is_refused_with_both_figures():
    with pytest.raises(hb.RefusedError, match=r"needs [\d.]+MiB a worker and memory allows 1MiB"):
        hb.plan(image(4222, 4222), ["disk:radius=63"], memory="1MiB")


def test_a_plan_is_data():
    plan = hb.plan(image(500, 400), ["standardize", "gaussian:sigma=2,mode=wrap"], bands=3)
    described = json.dumps(plan.to_dict())
    assert json.dumps(pickle.loads(pickle.dumps(plan)).to_dict()) == described
    assert plan.to_dict()["stages"][0]["result"] == "gathered"


def test_strips_of_a_slow_job_stay_short():
    plan = hb.plan(
        image(1, 64, 20_000, 20_000), models.chain(np.random.default_rng(0), 16, 64), workers=1
    )
    assert plan.seconds / len(plan.strips(plan.phases[0], 0)) < 5
