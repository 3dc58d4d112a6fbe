"""The forms in which PyTorch and Keras export their layers, beside ONNX Runtime."""

import numpy as np
import pytest

import haloband as hb
from haloband.planner.signal import Grid
from tests import models
from tests.models import Net, weights
from tests.reference import assert_accurate, assert_same_bits

FIRST, LAST = [0, 3, 1, 2], [0, 2, 3, 1]
EXPORTS = {}


def export(opset=18, channels=3, *, last=False):
    """Registers a graph. It is given its size, which it may fix as an exporter would."""

    def register(graph):
        def build(rows, columns):
            shape = (1, rows, columns, channels) if last else (1, channels, rows, columns)
            net = Net(*shape, opset=opset)
            return net.model(graph(net, rows, columns)), shape

        EXPORTS[graph.__name__] = build
        return graph

    return register


@export(opset=11)
def softmax_between_transposes(net, *_):
    turned = net.Transpose(net.conv("x", 3, 4), perm=[0, 3, 2, 1])
    return net.Transpose(net.Softmax(turned, axis=3), perm=[0, 3, 2, 1])


@export(opset=21)
def group_norms(net, rows, columns):
    x = net.conv("x", 3, 12)
    for shape in (net.Shape(x), [1, 12, rows, columns]):
        flat = net.InstanceNormalization(net.Reshape(x, [0, 3, -1]), [1.0, 2, 3], [0.0, 1, 0])
        x = net.Mul(net.Reshape(flat, shape), net.random.random((12, 1, 1)))
    return net.GroupNormalization(x, *net.random.random((2, 12)), num_groups=2)


@export(opset=23)
def layer_norms(net, *_):
    x = net.Transpose(net.conv("x", 3, 16), perm=LAST)
    x = net.LayerNormalization(x, *net.random.random((2, 16)), epsilon=1e-6)
    x = net.RMSNormalization(net.MatMul(x, weights(net.random, 16, 8)), net.random.random(8))
    return net.Transpose(x, perm=FIRST)


@export()
def pooled_branch(net, rows, columns):
    x = net.conv("x", 3, 8, strides=[2, 2])
    size = [-(-rows // 2), -(-columns // 2)]
    pooled = net.conv(net.GlobalAveragePool(x), 8, 4, 1)
    resized = net.Resize(pooled, "", "", [1, 4, *size], mode="linear")
    expanded = net.Expand(net.Relu(pooled), [1, 4, *size])
    return net.conv(net.Concat(resized, net.conv(expanded, 4, 2), x, axis=1), 14, 2)


@export(opset=13)
def unshuffled_axis_by_axis(net, *_):
    x = net.Reshape(net.Unsqueeze(net.Pad("x", [0] * 7 + [1]), [3]), [0, 0, -1, 2, 0])
    x = net.Reshape(net.Unsqueeze(x, [5]), [0, 0, 0, 0, -1, 3])
    x = net.Reshape(net.Transpose(x, perm=[0, 1, 3, 5, 2, 4]), [0, -1, 1, 1, 0, 0])
    return net.Squeeze(x, [2, 3])


@export()
def spectral_norm(net, *_):
    weight, left, right = weights(net.random, 4, 3, 3, 3), np.ones(4), np.ones(27)
    norm = net.MatMul(left, net.MatMul(net.Reshape(weight, [4, -1]), right))
    return net.Conv("x", net.Div(weight, norm))


@export()
def expanded_and_summed(net, *_):
    return net.ReduceSum(net.Expand(net.GlobalMaxPool("x"), net.Shape("x")), [2, 3])


@export()
def fixed_size_beside_a_shape(net, rows, columns):
    leading = net.Slice(net.Shape("x"), [0], [2])
    sizes = net.Concat(leading, [2 * rows, 3 * columns], axis=0)
    return net.Resize("x", "", "", sizes, mode="linear")


@export()
def picked_channels(net, *_):
    grey = net.Unsqueeze(net.Gather("x", 1, axis=1), [1])
    joined = net.Concat(net.Tile(grey, [1, 2, 1, 1]), net.Gather("x", [-1, 0], axis=1), axis=1)
    return net.conv(net.Pad(joined, [0, 1, 1, 0, 0, 2, 0, 1], 0.5), 7, 2)


@export()
def norms_and_ranges(net, *_):
    low, high = net.ReduceMin("x", keepdims=0), net.Squeeze(net.ReduceMax("x"))
    x = net.Pow(net.Div(net.Sub("x", low), net.Sub(high, low)), 1 / 2.2)
    unit = net.Div(x, net.Expand(net.Clip(net.ReduceL2(x, [1]), 1e-12), net.Shape(x)))
    mean = net.ReduceMean(net.Reshape(unit, [1, 3, -1]), [2], keepdims=0)
    gated = net.Mul(unit, net.Reshape(mean, [1, 3, 1, 1]))
    return net.Concat(gated, net.ReduceL1("x", [1]), net.ReduceSumSquare("x", [1]), axis=1)


@export()
def comparisons(net, *_):
    masks = net.Greater("x", 0.5), net.Less("x", net.Neg("x")), net.Less(-1.0, "x")
    # The root is NaN where it is not picked.
    picked = net.Where(masks[0], net.Sqrt("x"), -2.0)
    return net.Concat(picked, *(net.Cast(mask, to=1) for mask in masks), axis=1)


@export(last=True)
def scaled_before_its_channels_move(net, *_):
    x = net.Mul("x", [0.5, 1, 2])
    padded = net.Pad(x, [0, 1, 2, 0] * 2, mode="reflect")
    y = net.conv(net.Transpose(padded, perm=FIRST), 3, 3)
    gate = net.Reshape(net.Squeeze(net.GlobalAveragePool(y), [2, 3]), [-1, 1, 1, 3])
    cropped = net.Slice(net.Transpose(y, perm=LAST), [1, 2], [-1, -2], [1, 2])
    return net.Add(x, net.Mul(cropped, gate))


@export(channels=1, last=True)
def one_channel_moved_by_reshapes(net, rows, columns):
    x = net.conv(net.conv(net.Reshape("x", [-1, 1, rows, columns]), 1, 8), 8, 1)
    return net.Sub("x", net.Reshape(x, [-1, rows, columns, 1]))


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_at_one_size_runs_as_one_at_the_images_size(name, tmp_path):
    (fitting, shape), (other, _) = EXPORTS[name](22, 35), EXPORTS[name](16, 14)
    x = np.random.default_rng(1).standard_normal(shape, np.float32)
    axes, expected = "NCYX" if shape[3] > 3 else "NYXC", models.oracle(fitting, x)
    whole = models.pipeline(fitting, tmp_path)(x, axes=axes, bands=1)
    assert_accurate(whole, expected, tolerance=3e-5)
    assert_same_bits(models.pipeline(other, tmp_path)(x, axes=axes, bands=3), whole)


def test_a_spread_statistic_lies_where_the_image_does(tmp_path):
    net = Net(1, 1, "h", "w")
    spread = net.Resize(net.GlobalAveragePool("x"), "", "", net.Shape("x"))
    pipeline = models.pipeline(net.model(net.Concat(spread, "x", axis=1)), tmp_path)
    assert hb.plan(np.ones((9, 14)), pipeline).recipe.grid == (Grid(), Grid())


def test_a_scale_counts_every_row_of_a_tall_image(tmp_path):
    net, rows = Net(1, 1, "h", "w"), (1 << 24) + 1
    pipeline = models.pipeline(net.model(net.Resize("x", "", [1, 1, 3.0, 1])), tmp_path)
    plan = hb.plan(np.broadcast_to(np.float32(0), (rows, 2)), pipeline)
    assert plan.recipe.result.shape == (3 * rows, 2)


def turned_blocks(net):
    split = net.Transpose(net.Reshape("x", [1, 1, 2, 2, 6, 4]), perm=[0, 1, 4, 2, 5, 3])
    return net.Reshape(split, [1, 1, 12, 8])


def turned_result(net):
    split = net.Transpose(net.Reshape("x", [1, 1, 2, 2, 4, 6]), perm=[0, 1, 4, 2, 5, 3])
    return net.Reshape(split, [1, 1, 12, 8])


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        (turned_blocks, "mixes pixels"),
        (turned_result, "is not an image"),
        (lambda net: net.Transpose("x", perm=[0, 1, 3, 2]), "is not an image"),
        (lambda net: net.Div(net.ArgMax("x", axis=1), 2), "divides integers"),
        (lambda net: net.BatchNormalization("x", *np.ones((4, 4)), outputs=5)[0], "training"),
        (
            lambda net: net.BatchNormalization(net.Transpose("x", perm=LAST), *np.ones((4, 4))),
            "across channels",
        ),
        (lambda net: net.LayerNormalization("x", np.ones(6)), "across channels"),
        (lambda net: net.Tile("x", [1, 1, 2, 1]), "only repeat channels"),
        (lambda net: net.Tile("x", [1, 1 << 40, 1, 1]), "the limit is"),
        (lambda net: net.Gather("x", [0], axis=2), "across channels"),
    ],
)
def test_what_only_looks_like_these_is_refused(graph, cause, tmp_path):
    net = Net(1, 4, 4, 6, opset=13)
    with pytest.raises(hb.RefusedError, match=cause):
        hb.plan(np.ones((1, 4, 4, 6)), models.pipeline(net.model(graph(net)), tmp_path))
