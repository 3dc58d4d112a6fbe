"""Patterns that real networks are made of, beside ONNX Runtime."""

import numpy as np
import onnx
import pytest

import haloband as hb
from tests import models
from tests.models import Net, weights
from tests.reference import assert_accurate, assert_same_bits


def squeeze_and_excite(net):
    x = net.conv("x", 3, 16)
    for pooled in (net.GlobalAveragePool, lambda y: net.ReduceMean(y, [2, 3])):
        y = net.conv(net.Relu(x), 16, 16)
        hidden = net.Relu(net.Gemm(net.Flatten(pooled(y)), weights(net.random, 4, 16), transB=1))
        gate = net.Sigmoid(net.MatMul(hidden, weights(net.random, 4, 16)))
        x = net.Add(x, net.Mul(y, net.Reshape(gate, [-1, 16, 1, 1])))
    return x


def style_transfer(net):
    def normalized(x, channels):
        return net.InstanceNormalization(
            x, net.random.random(channels), net.random.random(channels)
        )

    x = net.conv(
        net.Pad("x", [0, 0, 2, 2] * 2, mode="reflect"), 3, 16, 5, pads=[0] * 4, strides=[2, 2]
    )
    x = net.Relu(normalized(x, 16))
    x = net.Add(x, normalized(net.conv(x, 16, 16, 5), 16))
    return net.Tanh(net.conv(net.Resize(x, "", [1, 1, 2.0, 2.0], mode="nearest"), 16, 3))


def unet(net):
    skip = net.LeakyRelu(net.conv("x", 3, 10), alpha=0.2)
    low = net.Elu(
        net.conv(
            net.MaxPool(skip, kernel_shape=[2, 2], strides=[2, 2]),
            10,
            24,
            dilations=[2, 2],
            pads=[2] * 4,
        )
    )
    up = net.ConvTranspose(low, weights(net.random, 24, 12, 2, 2), strides=[2, 2])
    joined = net.Concat(up, skip, net.Slice("x", [0], [1], [1]), axis=1)
    return net.Softmax(net.conv(joined, 23, 5), axis=1)


def mobile(net):
    x = net.conv("x", 3, 24, strides=[2, 2], auto_pad="SAME_UPPER")
    x = net.HardSwish(net.BatchNormalization(x, *net.random.random((4, 24)) + 0.5))
    left, right = net.Split(x, axis=1, num_outputs=2, outputs=2)
    right = net.Clip(net.conv(right, 1, 12, 5, group=12), 0.0, 6.0)
    return net.AveragePool(
        net.Concat(right, left, axis=1),
        kernel_shape=[3, 3],
        pads=[1] * 4,
        strides=[2, 2],
        ceil_mode=1,
    )


def attention(net):
    x = net.conv("x", 3, 32)
    summary = net.Concat(net.ReduceMean(x, [1]), net.ReduceMax(x, [1]), axis=1)
    x = net.Mul(net.conv(x, 16, 32, group=2), net.Sigmoid(net.conv(summary, 2, 1, 7)))
    return net.Sub(net.PRelu(x, net.random.random((32, 1, 1))), net.GlobalMaxPool(x))


def shuffles(net):
    x = net.conv(net.SpaceToDepth("x", blocksize=2), 12, 36)
    shape = net.Shape(x)
    size = net.Slice(shape, [2], [4])
    split = net.Reshape(x, net.Concat([1, 4, 3, 3], size, axis=0))
    moved = net.Transpose(split, perm=[0, 1, 4, 2, 5, 3])
    y = net.Reshape(moved, net.Concat([1, 4], net.Mul(size, 3), axis=0))
    return net.Add(y, net.DepthToSpace(x, blocksize=3))


def resizes(net):
    x = net.conv("x", 3, 16)
    small = net.Resize(x, "", [1, 1, 0.5, 0.75], mode="cubic", exclude_outside=1)
    back = net.Resize(
        small, "", "", net.Shape(x), mode="linear", coordinate_transformation_mode="align_corners"
    )
    return net.Concat(
        net.conv(back, 16, 4, 1), net.Resize("x", "", "", net.Shape("x"), mode="linear"), axis=1
    )


def transposed(net):
    x = net.ConvTranspose(
        "x",
        weights(net.random, 3, 6, 3, 4),
        np.ones(6),
        strides=[2, 3],
        pads=[1, 0, 1, 2],
        output_padding=[1, 0],
    )
    return net.ConvTranspose(
        x, weights(net.random, 6, 2, 2, 1), strides=[3, 2], dilations=[2, 1], group=2
    )


GRAPHS = [
    squeeze_and_excite,
    style_transfer,
    unet,
    mobile,
    attention,
    shuffles,
    resizes,
    transposed,
]


def built(graph, folder, *size):
    net = Net("n", 3, *(size or ("h", "w")))
    model = net.model(graph(net))
    return model, models.pipeline(model, folder)


def noise(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


@pytest.mark.parametrize("graph", GRAPHS)
def test_a_graph_matches_with_the_same_bits_for_any_bands(graph, tmp_path):
    (model, pipeline), x = built(graph, tmp_path), noise(2, 3, 38, 52)
    expected = np.concatenate([models.oracle(model, frame[None]) for frame in x])
    whole = pipeline(x, bands=1)
    assert_accurate(whole, expected, tolerance=3e-5)
    for bands in (2, 7, 38):
        assert_same_bits(pipeline(x, bands=bands), whole)
    interleaved = pipeline(np.ascontiguousarray(x.transpose(0, 2, 3, 1)), axes="NYXC", bands=3)
    assert_accurate(interleaved.transpose(0, 3, 1, 2), expected, tolerance=3e-5)


@pytest.mark.parametrize("graph", [squeeze_and_excite, style_transfer, unet])
def test_little_memory_changes_no_bit(graph, tmp_path):
    (_, pipeline), x = built(graph, tmp_path), noise(1, 3, 360, 1400)
    little = {"memory": "12MiB", "device_memory": "8MiB", "workers": 2}
    plan = hb.plan(x, pipeline, **little)
    assert plan.peak_memory <= 12 << 20
    assert plan.device_memory <= 8 << 20
    assert min(phase.strip[2] for phase in plan.phases) < 700
    assert_same_bits(pipeline(x, **little), pipeline(x))


def fixed_shuffle(net, height, width):
    split = net.Reshape(net.conv("x", 3, 12), [1, 3, 2, 2, height, width])
    x = net.Reshape(net.Transpose(split, perm=[0, 1, 4, 2, 5, 3]), [1, 3, 2 * height, -1])
    x = net.Slice(x, [2, 4], [2 * height - 2, 2 * width - 4], [2, 3])
    return net.Resize(x, "", "", [1, 3, 3 * (height - 2), width - 4], mode="linear")


def test_a_model_exported_at_a_fixed_size_runs_at_any(tmp_path):
    x = noise(1, 3, 25, 31)
    model, _ = built(lambda net: fixed_shuffle(net, 25, 31), tmp_path, 25, 31)
    _, pipeline = built(lambda net: fixed_shuffle(net, 16, 16), tmp_path, 16, 16)
    assert_accurate(pipeline(x), models.oracle(model, x), tolerance=3e-5)


def test_output_picks_an_inner_tensor_and_skips_what_follows(tmp_path):
    net, x = Net(1, 3, 8, 8), noise(1, 3, 9, 9)
    inner = net.Relu("x")
    model = net.model(net.NonZero(inner))
    np.testing.assert_array_equal(
        models.pipeline(model, tmp_path, output=inner)(x), np.maximum(x, 0)
    )


def test_a_model_with_channels_last_and_labels(tmp_path):
    net, x = Net(1, "h", "w", 3), noise(1, 20, 30, 3)
    scores = net.Transpose(net.conv(net.Transpose("x", perm=[0, 3, 1, 2]), 3, 4), perm=[0, 2, 3, 1])
    model = net.model(net.ArgMax(scores, axis=-1))
    labels = models.pipeline(model, tmp_path)(x[0])
    assert labels.dtype == np.uint8
    np.testing.assert_array_equal(labels, models.oracle(model, x)[0])


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        (lambda net: net.NonZero("x", name="odd"), r"node 'odd' \(NonZero\): .* not supported"),
        (lambda net: net.Flatten("x", name="flat"), r"node 'flat' \(Flatten\): it mixes pixels"),
        (lambda net: net.Add("x", np.ones((8, 8))), "ties the model to one size"),
        (lambda net: net.Softmax("x", axis=3), "only work across channels"),
        (lambda net: net.Conv("x", "x"), "must be a constant"),
        (lambda net: net.conv("x", 3, 4, strides=[0, 1]), "strides must be at least 1"),
        (lambda net: net.Add("x", net.ConstantOfShape([1 << 20, 1 << 20])), "constant of over"),
    ],
)
def test_what_cannot_run_is_refused_by_node(graph, cause, tmp_path):
    with pytest.raises(hb.RefusedError, match=cause):
        hb.plan(noise(1, 3, 8, 8), built(graph, tmp_path, 8, 8)[1])


@pytest.mark.parametrize("location", ["weights", "../weights", "link"])
def test_weight_files_stay_in_the_models_folder(location, tmp_path):
    net, folder = Net(1, 1, 4, 4), tmp_path / "model"
    model = net.model(net.Mul("x", [3.0]))
    folder.mkdir()
    for place in (tmp_path, folder):
        (place / "weights").write_bytes(np.float32(3).tobytes())
    (folder / "link").symlink_to(tmp_path / "weights")
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    if location == "weights":
        assert hb.Pipeline.load(folder / "model.onnx")(np.ones((2, 2))).tolist() == [[3, 3], [3, 3]]
    else:
        with pytest.raises(hb.RefusedError, match="not a valid ONNX model"):
            hb.Pipeline.load(folder / "model.onnx")


@pytest.mark.parametrize("data", [b"", b"not a model at all"])
def test_a_damaged_file_is_refused(data, tmp_path):
    (tmp_path / "model.onnx").write_bytes(data)
    with pytest.raises(hb.RefusedError, match="not a valid ONNX model"):
        hb.Pipeline.load(tmp_path / "model.onnx")
