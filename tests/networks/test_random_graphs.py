"""Seeded random networks, with branches and skips, beside ONNX Runtime."""

import numpy as np
import pytest

from tests import models
from tests.cases import pick
from tests.reference import assert_accurate, assert_same_bits


def layer(net, random, x, channels):
    """One random operator that keeps the size. Gives its output and that output's channels."""
    outputs, kind = pick(random, 1, 3, 16, 20), random.integers(9)
    if kind < 2:
        return net.Relu(net.conv(x, channels, outputs, pick(random, 1, 3, 3, 5))), outputs
    if kind == 2:
        return net.conv(x, 1, channels, group=channels), channels
    if kind == 3:
        pads, mode = [0, 0, 2, 0, 0, 0, 0, 2], pick(random, "reflect", "edge", "wrap")
        return net.conv(net.Pad(x, pads, mode=mode), channels, outputs, pads=[0] * 4), outputs
    if kind == 4:
        return net.MaxPool(x, kernel_shape=[3, 2], pads=[1, 0, 1, 1]), channels
    if kind == 5:
        low = net.conv(x, channels, outputs, strides=[2, 2])
        return net.Resize(
            low, "", [1, 1, 2.0, 2.0], mode=pick(random, "nearest", "linear", "cubic")
        ), outputs
    if kind == 6:
        low = net.AveragePool(x, kernel_shape=[2, 2], strides=[2, 2])
        weight = models.weights(random, channels, outputs, *[pick(random, 2, 4)] * 2)
        return net.ConvTranspose(
            low, weight, strides=[2, 2], pads=[weight.shape[2] // 4] * 4
        ), outputs
    if kind == 7:
        return net.Mul(x, net.Sigmoid(net.GlobalAveragePool(x))), channels
    return net.Slice(x, [channels // 2], [channels], [1]), channels - channels // 2


def network(random):
    net = models.Net(1, 3, "h", "w", opset=19)
    made = [("x", 3)]
    for _ in range(random.integers(2, 8)):
        x, channels = layer(net, random, *made[-1])
        other, others = pick(random, *made)
        if random.random() < 0.3:
            x, channels = net.Concat(x, other, axis=1), channels + others
        elif others in (1, channels):
            x = net.Add(x, other)
        made.append((x, channels))
    return net.model(made[-1][0])


@pytest.mark.parametrize("seed", range(12))
def test_a_random_network(seed, tmp_path):
    random = np.random.default_rng(seed)
    model, size = network(random), (pick(random, 4, 22, 100), pick(random, 6, 38, 210))
    x, pipeline = (
        random.standard_normal((1, 3, *size), np.float32),
        models.pipeline(model, tmp_path),
    )
    axes = pick(random, "NCYX", "NYXC")
    order = ["NCYX".index(name) for name in axes]
    image = np.ascontiguousarray(x.transpose(order))
    whole = pipeline(image, axes=axes, bands=1)
    assert_accurate(whole, models.oracle(model, x).transpose(order), tolerance=3e-5)
    for bands in (3, size[0]):
        assert_same_bits(pipeline(image, axes=axes, bands=bands), whole)
