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


def test_a_network_with_statistics(on_card, tmp_path, monkeypatch):
    pipeline, x = graphs.built(graphs.squeeze_and_excite, tmp_path)[1], noise(2, 3, 4, 6)
    expected = pipeline(x)
    monkeypatch.setattr(Lane, "_move", None)
    assert_same_bits(pipeline(on_card(x), bands=2).cpu().numpy(), expected)


def test_bands_run_what_a_chain_cannot(on_card):
    pipeline = hb.Pipeline(["laplace:mode=wrap", "standardize:percentiles=[2,98]"])
    image = noise(9, 5)
    assert_same_bits(pipeline(on_card(image), bands=3).cpu().numpy(), pipeline(image))
