"""A loaded network as one ONNX file again, with any external weights inside it."""

import onnx
from onnx import helper, numpy_helper

from haloband.planner.onnx.model import Model, Operator


def serialised(model: Model) -> bytes:
    height, width = model.size or (None, None)
    sizes = (
        (height, width, model.channels) if model.channels_last else (model.channels, height, width)
    )
    graph = helper.make_graph(
        [_node(operator) for operator in model.operators],
        "network",
        [helper.make_tensor_value_info(model.input, onnx.TensorProto.FLOAT, [None, *sizes])],
        [helper.make_empty_tensor_value_info(model.output)],
        [numpy_helper.from_array(array, name) for name, array in model.constants.items()],
    )
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", model.opset)])
    content: bytes = proto.SerializeToString()
    return content


def _node(operator: Operator) -> onnx.NodeProto:
    if operator.proto:
        node: onnx.NodeProto = onnx.NodeProto.FromString(operator.proto)
        return node
    value = numpy_helper.from_array(operator.attributes["value"])
    return helper.make_node("Constant", [], operator.outputs, operator.name, value=value)
