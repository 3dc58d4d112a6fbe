"""Large kernels that are transformed on the chip."""

import numpy as np
import pytest

import haloband as hb
from haloband.planner.gpu import chip
from haloband.workers.gpu.runtime import INTERPRETED
from tests import reference
from tests.cases import pick
from tests.reference import assert_accurate, assert_same_bits


@pytest.fixture(autouse=True)
def always(monkeypatch):
    """Even where an image is too small for it to pay."""
    monkeypatch.setattr(chip, "WORK", 0)


def noise(*shape):
    return np.random.default_rng(shape).random(shape, np.float32)


def on_chip(steps, image, **options):
    pipeline = hb.Pipeline(steps)
    assert "on chip" in str(hb.plan(image, pipeline, **options))
    return pipeline(image, **options)


def test_pairs_at_the_borders_and_clear_of_them():
    image, kernel = noise(238, 470), noise(13, 12) - 0.3
    result = on_chip([{"op": "correlate", "kernel": kernel}], image)
    assert_accurate(result, reference.correlate(image, kernel), tolerance=1e-6)


def test_conversion_and_later_steps_ride_on_it():
    image, kernel = (noise(20, 130) * 256).astype(np.uint8), noise(26, 7) / 100
    steps = [{"op": "correlate", "kernel": kernel, "mode": "constant"}, "scale:factor=300"]
    expected = 300 * reference.correlate(image, kernel, "constant")
    assert abs(on_chip(steps, image, dtype="uint16") - expected).max() < 0.52


@pytest.mark.parametrize("wild", [0, np.nan, 1e7])
def test_wild_samples_stay_within_reach(wild):
    image, kernel = 4 + noise(30, 40), noise(13, 5)
    image[:20] *= wild != 0
    image[8, 9], kernel[2, 3] = wild, 0
    result = on_chip([{"op": "correlate", "kernel": kernel}], image)
    np.testing.assert_allclose(result, reference.correlate(image, kernel), 2e-6)


@pytest.mark.skipif(INTERPRETED, reason="too large for the interpreter")
@pytest.mark.parametrize("seed", range(30))
def test_random_jobs_match_the_cpu(seed):
    random = np.random.default_rng(seed)
    kernel = random.random((pick(random, 13, 18, 24, 31, 63, 90), pick(random, 6, 16, 45, 50)))
    kernel = (kernel - pick(random, 0, 0, 0.4)) * (
        random.random(kernel.shape) < pick(random, 1, 0.3)
    )
    sizes = {"N": pick(random, 1, 2), "C": pick(random, 1, 3), "Y": 330 + seed, "X": 601 - seed}
    axes, dtype = pick(random, "NCYX", "NYXC"), pick(random, "f4", "f4", "u1", "i2", "f2")
    image = (random.random([sizes[name] for name in axes]) * 200 + 1).astype(dtype)
    options = {"axes": axes, "nodata": pick(random, None, None, 0)}
    image.flat[random.integers(image.size, size=3)] = 0
    if dtype == "f4":
        image.flat[random.integers(image.size, size=2)] = pick(random, 1e5, 1e20, np.nan)
    step = {"op": "correlate", "kernel": kernel, "mode": pick(random, *reference.MODES)}
    steps = [step, *pick(random, [], ["abs"])]
    result, expected = (
        on_chip(steps, image, **options),
        hb.Pipeline(steps)(image, device="cpu", **options),
    )
    scale = hb.Pipeline([step | {"kernel": abs(kernel)}])(image, device="cpu", **options)
    np.testing.assert_array_equal(np.isnan(result), np.isnan(expected))
    assert not (abs(result - expected) > 4e-4 * scale).any()
    assert_accurate(result, expected.astype(float), scale.astype(float))
    assert_same_bits(on_chip(steps, image, bands=7, **options), result)
