"""Published models."""

import numpy as np
import onnx
import pytest

import haloband as hb
from tests import models
from tests.reference import assert_accurate, assert_same_bits

MODELS = {
    "espcn_x3.onnx": 1,
    "realesr_animevideov3_x4.onnx": 3,
    "unet2d_nuclei.onnx": 1,
    "waifu2x_upconv7_photo_x2.onnx": 3,
}


def picture(name, *size):
    return np.random.default_rng(0).random((1, MODELS[name], *size), np.float32)


@pytest.mark.parametrize("size", [(24, 40), (104, 136), (200, 16)])
@pytest.mark.parametrize("name", MODELS)
def test_they_match_onnx_runtime(name, size):
    x, path = picture(name, *size), models.sample(name)
    assert_accurate(hb.Pipeline.load(path)(x), models.oracle(onnx.load(path), x), tolerance=3e-5)


@pytest.mark.parametrize("name", MODELS)
def test_banding_never_shows(name, embedded):
    x, pipeline = picture(name, 104, 96), hb.Pipeline.load(models.sample(name))
    whole = pipeline(x, bands=1)
    for options in ({"bands": 2}, {"bands": 7}, {"bands": 104}, {"bands": 3, "cluster": embedded}):
        assert_same_bits(pipeline(x, **options), whole)


def test_the_unet_gives_its_publishers_output():
    x, expected = (
        np.load(models.sample(f"unet2d_nuclei_test_{end}.npy")) for end in ("input", "output")
    )
    steps = ["standardize", {"op": "onnx", "model": models.sample("unet2d_nuclei.onnx")}, "sigmoid"]
    np.testing.assert_allclose(hb.Pipeline(steps)(x), expected, atol=2e-5)


def test_the_unet_runs_mirrored_on_a_size_that_its_pooling_does_not_divide():
    x, path = picture("unet2d_nuclei.onnx", 51, 70), models.sample("unet2d_nuclei.onnx")
    expected = models.oracle(
        onnx.load(path), np.pad(x, [(0, 0), (0, 0), (0, 5), (0, 2)], "reflect")
    )
    assert_accurate(hb.Pipeline.load(path)(x, bands=3), expected[..., :51, :70], tolerance=3e-5)


def test_interleaved_bytes_feed_a_planar_model():
    photo = np.random.default_rng(0).integers(0, 256, (30, 41, 3), np.uint8)
    path = models.sample("realesr_animevideov3_x4.onnx")
    result = hb.Pipeline([{"op": "scale", "factor": 1 / 255}, {"op": "onnx", "model": path}])(photo)
    expected = models.oracle(onnx.load(path), photo.transpose(2, 0, 1)[None] / np.float32(255))
    assert_accurate(result, expected[0].transpose(1, 2, 0), tolerance=3e-5)
