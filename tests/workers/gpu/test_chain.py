"""Jobs on tensors. Under Triton's interpreter, those in main memory stand in for a card's."""

import numpy as np
import pytest
import torch

import haloband as hb
from haloband.planner.layers import statistics
from haloband.workers.gpu.card import card_of
from haloband.workers.gpu.lanes import Lane
from tests.networks import test_graphs as graphs
from tests.reference import assert_same_bits


@pytest.fixture
def on_card(monkeypatch):
    monkeypatch.setattr("haloband.pipeline.is_on_card", torch.is_tensor)
    return lambda array: torch.from_numpy(array).to(card_of().device)


def noise(*shape):
    return np.random.default_rng(shape).random(shape, np.float32)


@pytest.mark.parametrize(
    ("steps", "axes", "sorts"),
    [
        (["max_pool:kernel_size=2"], "TZYX", True),
        (["standardize"], "TZYX", True),
        (["standardize:percentiles=[2,98]"], "NCYX", True),
        (["standardize:percentiles=[2,98]"], "NYXC", False),
    ],
)
def test_tensors_give_the_bits_of_host_arrays(steps, axes, sorts, on_card, monkeypatch):
    monkeypatch.setattr(statistics, "SORTED", statistics.SORTED * sorts)
    image = noise(*({"Y": 17, "X": 5}.get(name, 2) for name in axes))
    image.flat[3] = -1
    pipeline, options = hb.Pipeline(steps), {"axes": axes, "nodata": -1}
    expected = pipeline(image, **options)
    monkeypatch.setattr(Lane, "_move", None)
    other = pipeline(on_card(image * image), bands=2, **options)
    for bands in (2, 1):
        result = pipeline(on_card(image), bands=bands, **options)
        assert_same_bits(result.cpu().numpy(), expected)
        assert not torch.equal(result, other)


@pytest.mark.parametrize(("shape", "dtype"), [((3, 389), "f4"), ((2, 131, 3), "u1")])
def test_rows_that_are_not_aligned(shape, dtype, on_card):
    image, pipeline = (noise(*shape) * 256).astype(dtype), hb.Pipeline(["laplace"])
    axes = "YXC"[: len(shape)]
    assert_same_bits(pipeline(on_card(image), axes=axes).cpu().numpy(), pipeline(image, axes=axes))


def test_a_network_with_statistics(on_card, tmp_path, monkeypatch):
    pipeline, x = graphs.built(graphs.squeeze_and_excite, tmp_path)[1], noise(2, 3, 4, 6)
    expected = pipeline(x)
    monkeypatch.setattr(Lane, "_move", None)
    assert_same_bits(pipeline(on_card(x), bands=2).cpu().numpy(), expected)


def test_a_stage_of_one_pixel_among_several_batch_axes(on_card):
    pipeline = hb.Pipeline(["max_pool:kernel_size=4", "box:size=[1,2],mode=wrap"])
    image = noise(2, 2, 2, 4, 4)
    result = pipeline(on_card(image), axes="TCZYX").cpu().numpy()
    assert_same_bits(result, image.max((3, 4), keepdims=True))


def test_holes_of_either_sign_are_sorted_last(on_card, monkeypatch):
    monkeypatch.setattr("haloband.workers.statistics.percentiles.SORTED_AT_ONCE", 500)
    image, pipeline = noise(3, 12, 20), hb.Pipeline(["standardize:percentiles=[2,98]"])
    image[:, 0], image[1, 1] = -np.nan, np.nan
    low, high = np.nanpercentile(image, [2, 98], (1, 2), keepdims=True)
    result = pipeline(on_card(image), axes="CYX", nodata=np.nan).cpu().numpy()
    np.testing.assert_allclose(result, (image - low) / (high - low), atol=1e-6)


def test_bands_run_what_a_chain_cannot(on_card):
    pipeline = hb.Pipeline(["laplace:mode=wrap", "standardize:percentiles=[2,98]"])
    image = noise(9, 5)
    assert_same_bits(pipeline(on_card(image), bands=3).cpu().numpy(), pipeline(image))
