"""Network layers as steps and functions."""

import numpy as np
import pytest

import haloband as hb
from tests import models, reference
from tests.reference import assert_accurate, assert_same_bits


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def tiled(size, device):
    """A layer that takes its device's fastest way, which is not the plain sum."""
    weight = noise(32, 32, size, size)
    layer = hb.Pipeline([{"op": "conv2d", "weight": weight, "padding": size // 2}])
    name = "winograd" if device == "cpu" else "conv"
    assert f"{name} {size}x{size}" in hb.plan(noise(1, 32, 30, 33), layer).stages[0].operations
    return layer, lambda x, w=weight: reference.conv2d(x, w, padding=[(size // 2,) * 2] * 2), weight


@pytest.mark.parametrize("name", reference.ACTIVATIONS)
def test_activations(name):
    x = np.linspace(-30, 30, 1200, dtype=np.float32).reshape(1, 30, 40)
    result = hb.conv2d(x, np.ones((1, 1, 1, 1)), activation=name)
    np.testing.assert_allclose(result, reference.ACTIVATIONS[name](x.astype(float)), 1e-6, 6e-7)


def test_same_padding_puts_the_odd_sample_last():
    x, weight = noise(1, 2, 9, 9), noise(3, 2, 4, 2)
    expected = reference.conv2d(x, weight, padding=((1, 2), (0, 1)))
    assert_accurate(hb.conv2d(x[0], weight, padding="same"), expected[0])


@pytest.mark.parametrize("size", [3, 5])
def test_a_layer_is_accurate_even_for_a_lone_tap(size):
    x, weight = noise(1, 32, 30, 33), np.zeros((32, 32, size, size))
    weight[range(32), range(32), 0, size // 2] = 1
    assert_accurate(hb.conv2d(x, weight), reference.conv2d(x, weight))


@pytest.mark.parametrize("size", [3, 5])
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e9])
def test_a_layer_keeps_a_wild_sample_within_reach(size, value, device):
    layer, direct, weight = tiled(size, device)
    x = noise(1, 32, 30, 33)
    x[0, 5, 13, 9] = x[0, 31, 29, 32] = x[0, 0, 2, 20] = value
    with np.errstate(invalid="ignore"):
        expected, scale = direct(x), direct(np.abs(x), np.abs(weight))
    result, finite, beyond = (
        layer(x, bands=3),
        np.isfinite(expected),
        direct(1.0 * ~(x < 99), np.abs(weight)) == 0,
    )
    np.testing.assert_array_equal(np.isfinite(result), finite)
    assert_accurate(result[finite], expected[finite], scale[finite])
    assert (np.abs(result[beyond] - expected[beyond]) <= 5e-6 * scale[beyond]).all()
    assert_same_bits(layer(x, bands=1), result)


def test_a_layer_keeps_zeros(device):
    x = noise(1, 32, 30, 33)
    x[..., 5:12, 6:11] = 0
    assert not tiled(3, device)[0](x)[..., 6:11, 7:10].any()


def test_fifty_layers_stay_accurate_and_exchanges_change_no_bit(device):
    steps, x = models.chain(np.random.default_rng(0), 50, 32), noise(1, 32, 100, 100)
    expected, pipeline = x, hb.Pipeline(steps)
    for step in steps:
        expected = np.maximum(reference.conv2d(expected, step["weight"], padding=[(1, 1)] * 2), 0)
    assert_accurate(pipeline(x, bands=1), expected, tolerance=3e-5)
    # A GPU recomputes so small an image sooner than it sends halos over the bus.
    assert len(hb.plan(x, pipeline, bands=25).phases) > 1 or device == "cuda"
    assert_same_bits(pipeline(x, bands=25), pipeline(x, bands=1))


def test_a_slide_150000_samples_wide_stays_in_its_budget():
    pipeline = hb.Pipeline(
        [
            {"op": "conv2d", "weight": noise(16, 1, 3, 3)},
            *models.chain(np.random.default_rng(0), 2, 16),
            "argmax",
        ]
    )
    x = noise(14, 150_000)
    assert hb.plan(x, pipeline, memory="16MiB").peak_memory <= 16 << 20
    assert_same_bits(pipeline(x, memory="16MiB"), pipeline(x))


@pytest.mark.parametrize(
    ("step", "kind", "attributes"),
    [
        ("max_pool:kernel_size=2", "MaxPool", {"kernel_shape": [2, 2], "strides": [2, 2]}),
        (
            "max_pool:kernel_size=3,stride=2,padding=1,dilation=[2,1],ceil_mode=true",
            "MaxPool",
            {
                "kernel_shape": [3, 3],
                "strides": [2, 2],
                "pads": [1] * 4,
                "dilations": [2, 1],
                "ceil_mode": 1,
            },
        ),
        (
            "avg_pool:kernel_size=[3,2],stride=1,padding=1,count_include_pad=false",
            "AveragePool",
            {"kernel_shape": [3, 2], "pads": [1] * 4},
        ),
        ("softmax", "Softmax", {"axis": 1}),
        ("argmax", "ArgMax", {"axis": 1}),
    ],
)
@pytest.mark.parametrize("axes", ["NCYX", "NYXC"])
def test_steps_match_onnx_runtime(step, kind, attributes, axes):
    x, net, order = noise(2, 19, 15, 22), models.Net(), ["NCYX".index(name) for name in axes]
    expected = models.oracle(net.model(getattr(net, kind)("x", **attributes)), x)
    result = hb.Pipeline([step])(np.ascontiguousarray(x.transpose(order)), axes=axes, bands=4)
    assert_accurate(result, expected.transpose(order))


def test_a_transposed_layer_spreads_nan_by_its_taps_alone():
    x, weight, net = noise(1, 4, 9, 8), noise(4, 3, 3, 3), models.Net()
    x[0, 1, 4, 4] = np.nan
    step = {
        "op": "conv_transpose2d",
        "weight": weight,
        "stride": 2,
        "padding": 1,
        "output_padding": 1,
    }
    model = net.model(
        net.ConvTranspose("x", weight, strides=[2, 2], pads=[1] * 4, output_padding=[1, 1])
    )
    assert_accurate(hb.Pipeline([step])(x, bands=3), models.oracle(model, x))


def test_a_network_sees_zero_at_holes_and_leaves_them_missing():
    x, weight = noise(1, 3, 12, 12), noise(4, 3, 3, 3)
    x[0, 1, 4, 6] = x[0, 2, 7, 7] = 0
    expected = reference.conv2d(x, weight, stride=(2, 2), padding=[(1, 1)] * 2)
    expected[..., 2, 3] = np.nan
    assert_accurate(
        hb.conv2d(np.where(x == 0, -9999, x), weight, stride=2, padding=1, nodata=-9999), expected
    )


def test_argmax_keeps_class_zero_under_nodata_zero():
    scores = np.array([[[9, 1, 0]], [[2, 5, 3]]], np.uint8)
    assert hb.Pipeline(["argmax"])(scores, axes="CYX", nodata=0).tolist() == [[[0, 1, 255]]]


@pytest.mark.parametrize(
    ("inputs", "outputs", "size", "arguments"),
    [
        (512, 16, 3, {}),
        (512, 16, 3, {"stride": (2, 2)}),
        (256, 3, 7, {}),
        (2, 2, 41, {"groups": 2}),
        (28, 3, 3, {}),
    ],
)
def test_thousands_of_equal_terms_do_not_drift(inputs, outputs, size, arguments):
    values = np.float32([0.1, 0.7, 1.1, 200])[:, None, None, None]
    x = np.broadcast_to(values, (4, inputs, size + 3, size + 3))
    weight = np.full((outputs, inputs // arguments.get("groups", 1), size, size), 0.3, np.float32)
    expected = reference.conv2d(x, weight, **arguments)
    np.testing.assert_allclose(hb.conv2d(x, weight, **arguments), expected, 5e-6)


@pytest.mark.parametrize("step", ["avg_pool:kernel_size=64", "disk:radius=12.5"])
def test_the_mean_of_a_flat_image_does_not_drift(step):
    x = np.broadcast_to(np.float32([0.1, 0.7, 1.1, 1 / 3])[:, None, None], (4, 64, 64))
    np.testing.assert_allclose(hb.Pipeline([step])(x, axes="CYX")[:, :1, :1], x[:, :1, :1], 2e-6)
