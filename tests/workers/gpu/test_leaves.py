"""Each leaf on cases small enough for Triton's interpreter. They also run on a real GPU."""

import numpy as np
import pytest
import torch

import haloband as hb
from haloband.workers.gpu.card import card_of
from haloband.workers.gpu.histogram import histograms
from haloband.workers.gpu.lanes import Lane
from haloband.workers.statistics.base import tallied
from tests import models, reference
from tests.networks import test_graphs as graphs
from tests.reference import assert_accurate, assert_same_bits
from tests.workers.leaves.test_types import LAYOUTS


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def banded(steps, image, **options):
    pipeline = hb.Pipeline(steps)
    whole = pipeline(image, bands=1, **options)
    assert_same_bits(pipeline(image, bands=2, **options), whole)
    return whole


def like_the_cpu(steps, image, tolerance=5e-6, **options):
    expected = hb.Pipeline(steps)(image, device="cpu", **options)
    result = banded(steps, image, **options)
    assert result.dtype == expected.dtype
    assert_accurate(result.astype(complex), expected.astype(complex), tolerance=tolerance)


@pytest.mark.parametrize("mode", reference.MODES)
def test_a_stencil_in_every_mode(mode):
    image, kernel = noise(7, 388), noise(2, 3)
    step = {"op": "correlate", "kernel": kernel, "mode": mode, "cval": 2}
    assert_accurate(banded([step], image), reference.correlate(image, kernel, mode, 2))


@pytest.mark.parametrize(
    ("steps", "shape", "dtype"),
    [
        (["sobel"], (5, 391), "u1"),
        (["unsharp:sigma=0.5"], (5, 132, 3), ">i2"),
        (["gaussian:sigma=[4.4,0.3]"], (4, 9), "f4"),
        (["box:size=[1,170]"], (2, 50), "f4"),
        (["laplace", "box:size=2,mode=wrap"], (6, 200), "f8"),
        (["box:size=2,mode=constant,cval=3", "scale:factor=[1,2]"], (2, 4, 9), "c8"),
        (["standardize"], (20, 9, 3), "f4"),
        (["standardize:percentiles=[2,98]"], (20, 9), "f4"),
        (["softmax"], (5, 9, 4), "f2"),
        (["argmax"], (5, 9, 4), "i8"),
    ],
)
def test_steps_and_types(steps, shape, dtype):
    axes = {2: "YX", 3: "CYX" if shape[0] == 2 else "YXC"}[len(shape)]
    like_the_cpu(steps, np.abs(40 * noise(*shape)).astype(dtype), axes=axes)


@pytest.mark.parametrize("dtype", ["float32", "same"])
@pytest.mark.parametrize("step", ["box:size=3", "box:size=3,fill_holes=true", "laplace"])
def test_missing_samples(step, dtype):
    image = (noise(8, 20) * 50).astype(np.int16) * 9
    image[2:6, 3:9] = -9999
    like_the_cpu(
        [step], image, nodata=-9999, dtype=dtype, tolerance=1e-3 if dtype == "same" else 5e-6
    )


@pytest.mark.parametrize("dtype", ["bool", "u1", "i2", "u4", "i8", "u8", "f2"])
def test_results_round_saturate_and_are_counted(dtype, tmp_path):
    values = np.array([[-1e30, -1.5, -0.4, 0.5, 1.5, 2.5, 99.6, 1e30, np.inf, np.nan]] * 2, "f4")
    np.save(tmp_path / "in.npy", values)
    reports = [
        hb.run(tmp_path / "in.npy", tmp_path / f"{device}.npy", [], dtype=dtype, device=device)
        for device in ("cpu", "cuda")
    ]
    np.testing.assert_array_equal(np.load(tmp_path / "cuda.npy"), np.load(tmp_path / "cpu.npy"))
    assert (reports[1].clipped, reports[1].device) == (reports[0].clipped, "cuda")


@pytest.mark.parametrize("wild", [1, 0, np.nan, np.inf, 1e7, 3e30])
def test_transforms_keep_wild_samples_within_reach(wild):
    image, kernel = 4 + noise(8, 40), np.abs(noise(3, 181))
    image[:4] *= wild != 0
    image[0, 5] = wild
    step = {"op": "correlate", "kernel": kernel}
    assert "fourier" in str(hb.plan(image, [step]))
    np.testing.assert_allclose(hb.Pipeline([step])(image), reference.correlate(image, kernel), 5e-6)


@pytest.mark.parametrize(
    ("inputs", "outputs", "size", "arguments"),
    [
        (3, 20, (3, 3), {"padding_mode": "reflect"}),
        (20, 3, (3, 2), {}),
        (32, 130, (1, 1), {}),
        (24, 6, (2, 3), {"groups": 2, "stride": (2, 1), "dilation": (1, 2)}),
        (6, 6, (3, 3), {"groups": 6}),
        (3, 2, (1, 1), {}),
    ],
)
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_layers(inputs, outputs, size, arguments, precision):
    x, weight = noise(2, inputs, 5, 9), noise(outputs, inputs // arguments.get("groups", 1), *size)
    arguments = {"padding": [(1, 0), (1, 2)], "bias": noise(outputs), **arguments}
    result = banded([{"op": "conv2d", "weight": weight, **arguments}], x, precision=precision)
    tolerance = 1e-3 if precision == "float16" else 5e-6
    assert_accurate(result, reference.conv2d(x, weight, **arguments), tolerance=tolerance)


@pytest.mark.parametrize("scale", [1e-30, 1e-9, 1e-5, 3e4, 1e30])
def test_split_products_have_the_range_of_float32(scale):
    x, weight = noise(1, 16, 5, 64), noise(16, 16, 3, 3)
    x[..., 20:] *= scale
    result, expected = hb.conv2d(x, weight), reference.conv2d(x, weight)
    assert (np.abs(result - expected) <= 1e-6 * reference.conv2d(abs(x), abs(weight))).all()


@pytest.mark.parametrize("graph", [graphs.unet, graphs.shuffles, graphs.resizes, graphs.mobile])
def test_networks(graph, tmp_path):
    (model, pipeline), x = graphs.built(graph, tmp_path), noise(1, 3, 8, 12)
    assert_accurate(banded(pipeline.steps, x), models.oracle(model, x), tolerance=3e-5)


def test_float16_between_layers_changes_no_bit():
    steps, x = models.chain(np.random.default_rng(0), 2, 16), noise(1, 16, 6, 8)
    steps.insert(1, "max_pool:kernel_size=2")
    apart = x
    for step in steps:
        apart = hb.Pipeline([step])(apart, axes="NCYX", precision="float16")
    assert_same_bits(banded(steps, x, precision="float16"), apart)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("axes", ["YXC", "CYX", "XYC"])
def test_any_layout_crosses_the_bus(layout, axes):
    image, pipeline = noise(4, 5, 2), hb.Pipeline(["box:size=[2,1],mode=wrap"])
    out = layout(np.zeros_like(image))
    pipeline(layout(image), axes=axes, out=out, bands=2)
    assert_same_bits(out, pipeline(image, axes=axes, device="cpu"))


@pytest.mark.parametrize("step", ["laplace:mode=wrap", "box:size=[1,170]"])
def test_a_conveyor_serves_other_arrays_of_the_same_layout(step, monkeypatch):
    images, pipeline = noise(2, 3, 40)[:, :, 3:], hb.Pipeline([step])
    options = {"bands": 3, "workers": 2}
    assert hb.plan(images[0], pipeline, **options).conveyed
    # Samples of the other byte order are copied on their way, by bands.
    expected = [pipeline(image.astype(">f4")) for image in images]
    monkeypatch.setattr(Lane, "_move", None)
    results = [pipeline(image, **options) for image in images]
    assert_same_bits(np.array(results), np.array(expected))


def test_the_largest_float32_stays_finite_under_small_weights():
    x, weight = np.full((1, 16, 3, 3), np.finfo("f4").min), np.full((2, 16, 3, 3), 1e-4)
    assert_accurate(hb.conv2d(x, weight), reference.conv2d(x, weight))


def test_padding_before_a_shuffle(tmp_path):
    net, x = models.Net(1, 4, 3, 3), noise(1, 4, 3, 3)
    shuffled = net.DepthToSpace(net.Mul("x", noise(4, 1, 1)), blocksize=2)
    model = net.model(net.Pad(shuffled, [0, 0, 1, 1] * 2))
    assert_accurate(models.pipeline(model, tmp_path)(x, axes="NCYX"), models.oracle(model, x))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("prefixes", [[0], [0xBFF0, 0xBF80, 0xBF80, 0x4010]])
def test_digits_are_counted_as_on_the_cpu(prefixes, dtype):
    samples, settled = noise(2, 3, 40, 50).astype(dtype), 16 * (len(prefixes) > 1)
    samples[0, 1, :2] = np.nan
    sought, samples = np.tile(prefixes, (2, 3, 1)), samples[:, :, 1:, ::2]
    expected = tallied("histogram", samples, (len(prefixes), 65537), sought.ctypes.data, settled)
    assert expected.any()
    counted = histograms(torch.from_numpy(samples).to(card_of().device), sought, settled)
    assert_same_bits(counted, expected)
