"""Convolutional layers. The algorithm rests on the layer and the whole image alone."""

import math
from dataclasses import replace

import numpy as np

from haloband.planner.errors import RefusedError
from haloband.planner.graph import Node
from haloband.planner.image import Array
from haloband.planner.kernels import MOST_EQUAL, check_extent, drifts
from haloband.planner.layers.channels import Shuffle, concatenate, shuffle
from haloband.planner.layers.resampling import Resample
from haloband.planner.layers.winograd import winograd
from haloband.planner.ops import Conv, Pair, Stencil, device_of, pad, pointwise, slide, slide_widely
from haloband.planner.ranges import AXES, Border

GPU_RUN = 16
"""Tensor cores add at least this many terms before a running sum sees them."""


def convolution(
    node: Node,
    op: Conv,
    before: Pair,
    after: Pair,
    border: Border = "constant",
    bias: Array | None = None,
) -> Node:
    _check(node, op.weights.shape[1] * op.groups, len(op.weights), op.groups, bias)
    check_extent(max(op.extent(0), op.extent(1)))
    if op.weights.shape[2:] == op.stride == (1, 1) and not any(before + after) and _enlarges(node):
        # Mixing channels commutes with resampling, which makes more pixels.
        result = convolution(node.inputs[0], op, before, after).then(node.op, size=node.size)
    elif op.groups == node.channels == len(op.weights):
        each = Stencil(op.weights[:, 0], op.stride, op.dilation)
        sliding = slide_widely if drifts(op.weights) else slide
        result = sliding(pad(node, before, after, border), each)
    elif op.weights[0].size > GPU_RUN * MOST_EQUAL * device_of(node).gpu and drifts(op.weights):
        result = slide_widely(pad(node, before, after, border), op)
    else:
        result = winograd(node, op, before, after, border) or slide(
            pad(node, before, after, border), op
        )
    return result if bias is None else pointwise("add", result, bias)


def transposed(node: Node, op: Conv, before: Pair, after: Pair, bias: Array | None = None) -> Node:
    """The transposed layer, less `before` and `after`. Weights are (input, output, y, x).

    Each phase of the stride is an ordinary layer with some of the taps, so no zeros are multiplied.
    """
    groups, (inputs, each, *_) = op.groups, op.weights.shape
    _check(node, inputs, each * groups, groups, bias)
    if inputs % groups:
        raise RefusedError(f"groups={groups} must divide the {inputs} input channels")
    check_extent(max(op.extent(0), op.extent(1)), math.prod(op.stride) * each * groups * 64)
    full = [(node.size[a] - 1) * op.stride[a] + op.extent(a) for a in AXES]
    if any(full[a] - before[a] - after[a] < 1 for a in AXES):
        raise RefusedError("the padding leaves no output: pad less")
    counts = [-(-full[a] // op.stride[a]) for a in AXES]
    weights = op.weights.reshape(groups, -1, *op.weights.shape[1:]).swapaxes(1, 2)
    # Phases whose taps read the same samples share one layer.
    alike: dict[tuple[tuple[int, ...], ...], list[tuple[Pair, Array]]] = {}
    for row, column in np.ndindex(op.stride):
        taps = [_taps(op, axis, phase) for axis, phase in zip(AXES, (row, column), strict=True)]
        chosen = weights[..., list(taps[0].values()), :][..., list(taps[1].values())]
        alike.setdefault(tuple(tuple(t) for t in taps), []).append(((row, column), chosen))
    parts, table, first = [], np.empty((groups, each, *op.stride), np.int64), 0
    for (down, across), phases in alike.items():
        stacked = np.stack([chosen for _, chosen in phases], axis=1)
        count = groups * len(phases) * each
        parts.append(
            _phases(
                node,
                replace(op, weights=stacked.reshape(count, *stacked.shape[3:])),
                down,
                across,
                counts,
            )
        )
        numbers = first + np.arange(count).reshape(groups, len(phases), each)
        for index, ((row, column), _) in enumerate(phases):
            table[..., row, column] = numbers[:, index]
        first += count
    joined, flat = concatenate(parts), table.reshape(-1, *op.stride)
    result = shuffle(joined, Shuffle(flat))
    rows, columns = (full[a] - after[a] - result.size[a] for a in AXES)
    result = pad(result, (-before[0], -before[1]), (rows, columns), "constant")
    return result if bias is None else pointwise("add", result, bias)


def _taps(op: Conv, axis: int, phase: int) -> dict[int, int]:
    """The taps of a phase, by how many samples back they read, furthest first."""
    stride, dilation = op.stride[axis], op.dilation[axis]
    taps = reversed(range(op.weights.shape[2 + axis]))
    return {tap * dilation // stride: tap for tap in taps if tap * dilation % stride == phase}


def _phases(
    node: Node, op: Conv, down: tuple[int, ...], across: tuple[int, ...], counts: list[int]
) -> Node:
    backs = (down, across)
    if not down or not across:
        zeros = pad(
            pointwise("constant", node, 0),
            (0, 0),
            (counts[0] - node.size[0], counts[1] - node.size[1]),
            "constant",
        )
        return shuffle(zeros, Shuffle(np.zeros((len(op.weights), 1, 1), np.int64)))
    gaps = [back[0] - back[1] if len(back) > 1 else 1 for back in backs]
    rows, columns = (counts[a] - node.size[a] - backs[a][-1] for a in AXES)
    layer = Conv(op.weights, (1, 1), (gaps[0], gaps[1]), op.groups)
    return convolution(node, layer, (down[0], across[0]), (rows, columns))


def _enlarges(node: Node) -> bool:
    return isinstance(node.op, Resample) and node.op.step < node.op.per


def _check(node: Node, inputs: int, outputs: int, groups: int, bias: Array | None) -> None:
    if node.channels != inputs:
        raise RefusedError(
            f"the weight takes {inputs} channels and the image has {node.channels}: "
            "check weight, groups and axes"
        )
    if outputs % groups:
        raise RefusedError(f"groups={groups} must divide the {outputs} output channels")
    if bias is not None and bias.shape != (outputs,):
        raise RefusedError(f"bias has shape {bias.shape}: it must be ({outputs},)")
