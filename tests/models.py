"""Small ONNX models built for a test, and ONNX Runtime as their oracle."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import haloband as hb

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
SAMPLES = Path(__file__).parents[2] / "shared" / "samples" / "models"


def sample(name):
    if not (SAMPLES / name).exists():
        pytest.skip("the sample models are not beside this checkout")
    return SAMPLES / name


def weights(random, *shape):
    return (random.standard_normal(shape) * np.sqrt(2 / np.prod(shape[1:]))).astype(np.float32)


def chain(random, depth, channels):
    """Steps of a plain network."""
    layer = {"op": "conv2d", "padding": 1, "activation": "relu"}
    return [layer | {"weight": weights(random, channels, channels, 3, 3)} for _ in range(depth)]


class Net:
    """`net.Relu(x)` adds a node and gives its output's name. Other arguments become constants."""

    def __init__(self, *shape, opset=18):
        self.shape, self.opset, self.nodes, self.constants = shape, opset, [], []
        self.random = np.random.default_rng(0)

    def __getattr__(self, kind):
        def add(*inputs, outputs=1, **attributes):
            names = [f"{kind}{len(self.nodes)}.{index}" for index in range(outputs)]
            self.nodes.append(
                helper.make_node(kind, list(map(self._named, inputs)), names, **attributes)
            )
            return names if outputs > 1 else names[0]

        return add

    def _named(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def conv(self, x, inputs, outputs, size=3, **attributes):
        attributes = (
            attributes if "auto_pad" in attributes else {"pads": [size // 2] * 4} | attributes
        )
        bias = self.random.standard_normal(outputs) / 4
        return self.Conv(x, weights(self.random, outputs, inputs, size, size), bias, **attributes)

    def model(self, output):
        ends = (
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, self.shape)],
            [helper.make_empty_tensor_value_info(output)],
        )
        graph = helper.make_graph(self.nodes, "net", *ends, self.constants)
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=9
        )


def pipeline(model, folder, **arguments):
    onnx.save(model, folder / "model.onnx")
    return hb.Pipeline([{"op": "onnx", "model": folder / "model.onnx", **arguments}])


def oracle(model, x):
    """What ONNX Runtime gives for `x`, whatever size the model declares."""
    import onnxruntime

    model = onnx.load_from_string(model.SerializeToString())
    del model.graph.value_info[:]
    for value in (model.graph.input[0], *model.graph.output):
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {model.graph.input[0].name: x})[0]
