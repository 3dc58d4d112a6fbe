"""Arithmetic and activations. A constant may vary by channel, but not by pixel."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from haloband.planner.errors import RefusedError
from haloband.planner.graph import Node, spread
from haloband.planner.image import Array
from haloband.planner.layers.network import Tensor
from haloband.planner.layers.statistics import is_whole_image
from haloband.planner.onnx.call import Call, Converter, Pixels
from haloband.planner.ops import pointwise

FLOAT_TYPES = (1, 10, 11, 16)
"""ONNX's numbers for float, float16, double and bfloat16. All of them run as float32."""
INTEGER_TYPES = (2, 3, 4, 5, 6, 7, 12, 13)


def per_channel(value: Array, axes: str) -> Array:
    """A constant that broadcasts against `axes`, as one number or one for each channel."""
    shape = (1,) * (len(axes) - value.ndim) + value.shape
    if len(shape) > len(axes) or any(n > 1 and a != "C" for n, a in zip(shape, axes, strict=True)):
        raise RefusedError(f"a constant of shape {value.shape} ties the model to one size of image")
    return value.astype(float).ravel()


def _operands(call: Call) -> tuple[Pixels, list[Node | Array]]:
    """The largest image among the inputs, and all of them at its size."""
    images = [call.pixels(i) for i, value in enumerate(call.inputs) if isinstance(value, Pixels)]
    main = max(
        images, key=lambda x: (not is_whole_image(x.tensor.node), x.tensor.node.size, len(x.axes))
    )
    # A statistic of everything has no axes left, and goes with any.
    if any(image.axes not in (main.axes, "") for image in images):
        raise RefusedError("its inputs have different axes")
    operands: list[Node | Array] = []
    for value in call.inputs:
        if isinstance(value, Pixels):
            node = value.tensor.node
            operands.append(spread(node, main.tensor.node) if is_whole_image(node) else node)
        elif value is not None:
            operands.append(per_channel(value, main.axes))
    return main, operands


def _combining(function: str) -> Converter:
    def convert(call: Call) -> Pixels:
        main, operands = _operands(call)
        types = {value.dtype.kind for value in call.inputs if isinstance(value, np.ndarray)}
        if function == "div" and types & {"i", "u"}:
            raise RefusedError("it divides integers, which rounds: cast them to float first")
        if len(operands) > 2:
            operands.sort(key=lambda operand: not isinstance(operand, Node))
        node: Any = functools.reduce(lambda a, b: pointwise(function, a, b), operands)
        return main.but(
            pointwise("div", node, len(operands)) if call.operator.kind == "Mean" else node
        )

    return convert


def compare(call: Call) -> Pixels:
    main, operands = _operands(call)
    excess = pointwise("sub", *operands[:: 1 if call.operator.kind == "Greater" else -1])
    return main._replace(tensor=Tensor(pointwise("above", excess, 0), main.tensor.grid, 2))


def where(call: Call) -> Pixels:
    main, operands = _operands(call)
    return main.but(pointwise("where", *operands))


def _activation(build: Callable[..., Node], **defaults: Any) -> Converter:
    """`build` takes a node and the attributes named in `defaults`."""

    def convert(call: Call) -> Pixels:
        x = call.pixels()
        return x.but(build(x.tensor.node, *(call.get(*item) for item in defaults.items())))

    return convert


def _plain(function: str, **defaults: float) -> Converter:
    return _activation(functools.partial(pointwise, function), **defaults)


def _gelu(x: Node, approximate: str) -> Node:
    return pointwise("gelu_tanh" if approximate == "tanh" else "gelu", x)


def clip(call: Call) -> Pixels:
    x, low, high = call.pixels(), call.constant(1, "min"), call.constant(2, "max")
    bounds = (-math.inf if low is None else low, math.inf if high is None else high)
    return x.but(pointwise("clip", x.tensor.node, *bounds))


def power(call: Call) -> Pixels:
    x, exponents = call.pixels(), np.unique(call.required(1))
    node, exponent = x.tensor.node, float(exponents[0])
    if len(exponents) > 1 or not 0 < abs(exponent) <= 16:
        raise RefusedError("only one exponent is supported, from -16 to 16 and not zero")
    if not (2 * exponent).is_integer():
        return x.but(pointwise("exp", pointwise("mul", pointwise("log", node), exponent)))
    factors = [node] * int(abs(exponent)) + [pointwise("sqrt", node)] * (not exponent.is_integer())
    product = functools.reduce(lambda a, b: pointwise("mul", a, b), factors)
    return x.but(product if exponent > 0 else pointwise("div", 1, product))


def identity(call: Call) -> Pixels:
    if call.operator.kind == "Dropout" and np.any(call.constant(2)):
        raise RefusedError("it is in training mode: export the model for inference")
    return call.pixels()


def cast(call: Call) -> Pixels:
    x = call.pixels()
    if call.get("to") in FLOAT_TYPES or (call.get("to") in INTEGER_TYPES and x.tensor.classes):
        return x
    raise RefusedError("only labels can be cast to integers: end before it, and set dtype")


CONVERTERS: dict[str, Converter] = {
    **{kind: _combining(kind.lower()) for kind in ("Add", "Sub", "Mul", "Div", "Max", "Min")},
    **{kind: _combining("add") for kind in ("Sum", "Mean")},
    "PRelu": _combining("leaky_relu"),
    **{
        kind: _plain(kind.lower())
        for kind in [
            "Abs",
            "Ceil",
            "Erf",
            "Exp",
            "Floor",
            "HardSwish",
            "Log",
            "Mish",
            "Neg",
            "Relu",
            "Round",
            "Sigmoid",
            "Softplus",
            "Softsign",
            "Sqrt",
            "Tanh",
        ]
    },
    "Reciprocal": _activation(lambda x: pointwise("div", 1, x)),
    "LeakyRelu": _plain("leaky_relu", alpha=0.01),
    "HardSigmoid": _plain("hard_sigmoid", alpha=0.2, beta=0.5),
    "Elu": _plain("elu", alpha=1.0),
    "Selu": _activation(
        lambda x, alpha, gamma: pointwise("mul", pointwise("elu", x, alpha), gamma),
        alpha=1.67326319217681884765625,
        gamma=1.05070102214813232421875,
    ),
    "Swish": _activation(
        lambda x, a: pointwise("mul", x, pointwise("sigmoid", pointwise("mul", x, a))), alpha=1.0
    ),
    "Gelu": _activation(_gelu, approximate="none"),
    "Clip": clip,
    "Pow": power,
    "Greater": compare,
    "Less": compare,
    "Where": where,
    "Identity": identity,
    "Dropout": identity,
    "Cast": cast,
}
