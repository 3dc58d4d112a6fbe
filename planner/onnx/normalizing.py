"""Normalisation: by stored statistics, by those of the whole image, or by each pixel's."""

import numpy as np

from haloband.planner.errors import RefusedError
from haloband.planner.graph import Node
from haloband.planner.layers import channels, statistics
from haloband.planner.onnx.call import Call, Converter, Pixels
from haloband.planner.onnx.elementwise import per_channel
from haloband.planner.onnx.reshaping import flat_groups
from haloband.planner.ops import pointwise

EPSILON = 1e-5


def batch_norm(call: Call) -> Pixels:
    """Folded to one multiply-add, which rides on the stores of the layer before."""
    # Before opset 14, further outputs are what says so.
    if call.get("training_mode") or any(call.operator.outputs[1:]):
        raise RefusedError("it is in training mode: export the model for inference")
    x = call.across_channels(1)
    scale, bias, mean, variance = (call.required(index).astype(float) for index in range(1, 5))
    gain = scale / np.sqrt(variance + call.get("epsilon", EPSILON))
    return x.but(pointwise("fma", x.tensor.node, gain, bias - mean * gain))


def group_norm(call: Call) -> Pixels:
    """An instance norm is one whose groups are single channels, or those that a Reshape made."""
    if not call.get("num_groups") and (x := flat_groups(call)):
        groups = x.split[1]
    else:
        x = call.across_channels(1)
        groups = call.get("num_groups", x.tensor.node.channels)
    node = x.tensor.node
    if groups < 1 or node.channels % groups:
        raise RefusedError(f"{groups} groups do not divide {node.channels} channels")
    # Before opset 21, there is one of each for a group.
    scale, bias = (np.repeat(v, node.channels // v.size) for v in map(call.required, (1, 2)))
    epsilon, together = call.get("epsilon", EPSILON), node.channels // groups
    return x.but(
        pointwise("fma", statistics.standardized(node, epsilon, together=together), scale, bias)
    )


def _mean(node: Node) -> Node:
    return pointwise("div", channels.reduce(node, "sum"), node.channels)


def layer_norm(call: Call) -> Pixels:
    x, bias = call.pixels(), call.constant(2)
    if x.axes[call.get("axis", -1) :] != "C":
        raise RefusedError("it can only work across channels, which must be last")
    node = x.tensor.node
    if call.operator.kind == "LayerNormalization":
        node = pointwise("sub", node, _mean(node))
    power = pointwise("add", _mean(pointwise("mul", node, node)), call.get("epsilon", EPSILON))
    node = pointwise("div", node, pointwise("sqrt", power))
    shift = 0 if bias is None else per_channel(bias, x.axes)
    return x.but(pointwise("fma", node, per_channel(call.required(1), x.axes), shift))


CONVERTERS: dict[str, Converter] = {
    "BatchNormalization": batch_norm,
    "InstanceNormalization": group_norm,
    "GroupNormalization": group_norm,
    "LayerNormalization": layer_norm,
    "RMSNormalization": layer_norm,
}
