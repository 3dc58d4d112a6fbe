"""Choosing how to run a convolutional layer, from its shape and the whole image alone."""

from haloband.planner.graph import Node
from haloband.planner.ops import Conv, Pair, Stencil, pad, slide
from haloband.planner.ranges import Border


def convolution(node: Node, op: Conv, before: Pair, after: Pair, border: Border) -> Node:
    padded = pad(node, before, after, border)
    if op.groups == node.channels == len(op.weights):
        return slide(padded, Stencil(op.weights[:, 0], op.stride, op.dilation))
    return slide(padded, op)
