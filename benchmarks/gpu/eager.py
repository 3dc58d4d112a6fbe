"""An ONNX model as the PyTorch calls that its author would have written."""

from collections.abc import Callable
from pathlib import Path

import onnx
import torch
from onnx import helper, numpy_helper
from torch.nn import functional

INTERPOLATIONS = {b"nearest": "nearest", b"linear": "bilinear"}


def _window(given: dict) -> dict:
    return {"stride": given.get("strides", 1), "padding": given.get("pads", [0, 0])[:2]}


def _layer(function: Callable, given: dict) -> Callable:
    more = {"dilation": given.get("dilations", 1), "groups": given.get("group", 1)}
    settings = _window(given) | more
    return lambda *inputs: function(*inputs, **settings)


def _call(node: onnx.NodeProto, constants: dict) -> Callable:
    given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    match node.op_type:
        case "Conv":
            return _layer(functional.conv2d, given)
        case "ConvTranspose":
            return _layer(functional.conv_transpose2d, given)
        case "Relu":
            return torch.relu_
        case "LeakyRelu":
            return lambda x: functional.leaky_relu_(x, given["alpha"])
        case "PRelu":
            return lambda x, slope: functional.prelu(x, slope.flatten())
        case "MaxPool":
            window = _window(given)
            return lambda x: functional.max_pool2d(x, given["kernel_shape"], **window)
        case "DepthToSpace" if given["mode"] == b"CRD":
            return lambda x: functional.pixel_shuffle(x, given["blocksize"])
        case "Resize":
            scale, mode = constants[node.input[2]][2:].tolist(), INTERPOLATIONS[given["mode"]]
            return lambda x, *_: functional.interpolate(x, scale_factor=scale, mode=mode)
        case "Concat":
            return lambda *parts: torch.cat(parts, given["axis"])
        case "Add":
            return torch.add
    raise SystemExit(f"{node.op_type} has no PyTorch counterpart here")


def eager(path: Path, dtype: torch.dtype, layout: torch.memory_format) -> Callable:
    graph = onnx.load(path).graph
    tensors = {each.name: each for each in graph.initializer}
    tensors |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
    constants = {}
    for name, tensor in tensors.items():
        value = torch.tensor(numpy_helper.to_array(tensor)).to("cuda", dtype)
        constants[name] = value.contiguous(memory_format=layout) if value.ndim == 4 else value
    nodes = [node for node in graph.node if node.op_type != "Constant"]
    last_use = {name: number for number, node in enumerate(nodes) for name in node.input}
    calls = [
        (
            _call(node, constants),
            [name for name in node.input if name],
            node.output[0],
            [name for name in set(node.input) if name and last_use[name] == number],
        )
        for number, node in enumerate(nodes)
    ]
    first, last = graph.input[0].name, graph.output[0].name

    def forward(x: torch.Tensor) -> torch.Tensor:
        values = {**constants, first: x}
        for call, inputs, output, finished in calls:
            values[output] = call(*[values[name] for name in inputs])
            for name in finished:
                del values[name]
        return values[last]

    return forward
