"""An ONNX file as plain data: only the nodes and weights that one output needs."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from haloband.planner.errors import RefusedError
from haloband.planner.image import Array

if TYPE_CHECKING:
    import onnx

OLDEST_OPSET = 7
MOST_NODES = 20_000


class Operator(NamedTuple):
    """A node of the model."""

    kind: str
    name: str
    inputs: tuple[str, ...]
    """One that is left out is the empty string."""
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    proto: bytes

    def __str__(self) -> str:
        return f"node {self.name or self.outputs[0]!r} ({self.kind})"


class Model(NamedTuple):
    opset: int
    input: str
    channels_last: bool
    channels: int | None
    size: tuple[int, int] | None
    """That it was exported at, if fixed."""
    output: str
    operators: tuple[Operator, ...]
    constants: dict[str, Array]


def read_model(path: Path, output: str | None) -> Model:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        proto = onnx.load(path, "protobuf", load_external_data=False)
        # This refuses weight files outside the model's folder, and links that lead there.
        onnx.load_external_data_for_model(proto, str(path.parent))
        return _model(proto, output)
    except RefusedError as error:
        raise RefusedError(f"{path.name}: {error}") from None
    except OSError as error:
        raise RefusedError(f"cannot read {str(path)!r}: {error.strerror}") from None
    except (DecodeError, onnx.checker.ValidationError, ValueError, TypeError, KeyError) as error:
        reason = " ".join(str(error).split())
        raise RefusedError(f"{path.name} is not a valid ONNX model: {reason}") from None


def _model(proto: "onnx.ModelProto", output: str | None) -> Model:
    from onnx import inliner, numpy_helper

    opset = max((o.version for o in proto.opset_import if o.domain in ("", "ai.onnx")), default=0)
    if not proto.graph.output:
        raise ValueError("it has no output")
    if opset < OLDEST_OPSET:
        raise RefusedError(f"opset {opset} is too old: export it with opset 11 or later")
    graph = (inliner.inline_local_functions(proto) if proto.functions else proto).graph
    if len(graph.node) > MOST_NODES:
        raise RefusedError(f"{len(graph.node)} nodes are more than the limit of {MOST_NODES}")
    outputs = [value.name for value in graph.output]
    if output is None and len(outputs) > 1:
        raise RefusedError(f"it has several outputs: pick one of {', '.join(outputs)} with output")
    output = output or outputs[0]
    if output not in outputs and not any(output in node.output for node in graph.node):
        raise RefusedError(f"it has no tensor {output!r}: its outputs are {', '.join(outputs)}")
    needed, operators = {output}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(filter(None, node.input))
            operators.append(_operator(node))
    constants = {t.name: numpy_helper.to_array(t) for t in graph.initializer if t.name in needed}
    inputs = [value for value in graph.input if value.name in needed - constants.keys()]
    if len(inputs) != 1:
        raise RefusedError(f"it takes {len(inputs)} inputs: only models of one image can run")
    name, kind = inputs[0].name, inputs[0].type.tensor_type
    shape = [axis.dim_value if axis.dim_value > 0 else None for axis in kind.shape.dim]
    if kind.HasField("shape") and len(shape) != 4:
        raise RefusedError(f"its input has {len(shape)} axes: only models of 2-D images can run")
    first = [o for o in operators if name in o.inputs]
    last = _is_channels_last(name, shape, operators[::-1])
    _, channels, height, width = (
        [shape[i] for i in ((0, 3, 1, 2) if last else range(4))] if shape else [None] * 4
    )
    channels = channels or next((_takes(o, constants) for o in first), None)
    size = (height, width) if height and width else None
    return Model(opset, name, last, channels, size, output, tuple(reversed(operators)), constants)


def _is_channels_last(name: str, shape: list[int | None], operators: list[Operator]) -> bool:
    """Whether the input's last axis is moved second before any layer reads it."""
    reached = {name}
    for operator in operators:
        if operator.kind == "Shape" or reached.isdisjoint(operator.inputs):
            continue
        if operator.kind == "Transpose":
            return operator.attributes.get("perm") == [0, 3, 1, 2]
        if operator.kind == "Reshape":
            # That is all it takes to move a single channel.
            return shape[3:] == [1] and shape[1] != 1
        if operator.kind.startswith("Conv"):
            break
        reached.update(operator.outputs)
    return False


def _takes(operator: Operator, constants: dict[str, Array]) -> int | None:
    """The channels that a first layer takes, for a model that does not say."""
    weights = (
        constants.get(operator.inputs[1])
        if operator.kind == "Conv" and operator.inputs[1:]
        else None
    )
    return (
        None
        if weights is None or weights.ndim != 4
        else weights.shape[1] * operator.attributes.get("group", 1)
    )


def _operator(node: "onnx.NodeProto") -> Operator:
    import onnx

    attributes = {}
    for attribute in node.attribute:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            value = onnx.numpy_helper.to_array(value)
        attributes[attribute.name] = value.decode() if isinstance(value, bytes) else value
    kind = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
    proto = b"" if kind == "Constant" and "value" in attributes else node.SerializeToString()
    return Operator(kind, node.name, tuple(node.input), tuple(node.output), attributes, proto)
