"""What a converter is given: one operator, with the values of its inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from haloband.planner.errors import RefusedError
from haloband.planner.graph import Spread
from haloband.planner.image import Array
from haloband.planner.layers.network import Tensor
from haloband.planner.onnx.model import Operator
from haloband.planner.ops import Pair


class Pixels(NamedTuple):
    """A value of the model that depends on the image."""

    tensor: Tensor
    axes: str = "NCHW"
    """Those that are left out have length one. A view in another shape has none."""
    split: tuple[int, ...] = ()
    """The shape of a view."""

    @property
    def shape(self) -> tuple[int, ...]:
        node = self.tensor.node
        lengths = {"N": 1, "C": node.channels, "H": node.size[0], "W": node.size[1]}
        return self.split or tuple(lengths[axis] for axis in self.axes)

    def but(self, node: Any) -> "Pixels":
        return self._replace(tensor=self.tensor.but(node))


Value = Pixels | Array


@dataclass
class Call:
    operator: Operator
    opset: int
    inputs: list[Value | None]
    fixed: list[bool]
    """For each input, whether it is the same at any size of image."""
    exported: list[Value | None]
    """The inputs at the size that the model was exported at, or else at this size."""
    sizes: dict[Pair, Pair]
    """What each size of a tensor so far has become since the export."""

    def get(self, name: str, default: Any = None) -> Any:
        return self.operator.attributes.get(name, default)

    def pixels(self, index: int = 0) -> Pixels:
        value = self.inputs[index]
        if not isinstance(value, Pixels):
            raise RefusedError(f"input {index + 1} must be an image, not a constant")
        if value.split:
            raise RefusedError("its input is reshaped in a way that mixes pixels")
        return value

    def image(self, index: int = 0) -> Tensor:
        value = self.pixels(index)
        if value.axes != "NCHW":
            raise RefusedError(f"its input has axes {value.axes}, not NCHW")
        return value.tensor

    def across_channels(self, default: int) -> Pixels:
        """The first input, if the attribute `axis` names its channels."""
        if self.axis_names([self.get("axis", default)]) != "C":
            raise RefusedError("it can only work across channels")
        return self.pixels()

    def spread(self, statistic: Tensor, size: Pair) -> Tensor:
        """One pixel at `size`. If that is fixed, it follows the last tensor exported with it."""
        size = self.sizes.get(size, size) if all(self.fixed[1:]) else size
        steps = [Fraction(1, length) for length in size]
        node = statistic.node.then(Spread(), size=size) if size != (1, 1) else statistic.node
        return statistic.resampled(node, [(step - 1) / 2 for step in steps], steps)

    def constant(self, index: int, attribute: str = "") -> Array | None:
        """An input that must not depend on the image. Older opsets make it an `attribute`."""
        value = self.inputs[index] if index < len(self.inputs) else None
        if isinstance(value, Pixels):
            raise RefusedError(f"input {index + 1} depends on the image, and must be a constant")
        if value is None and self.get(attribute) is not None:
            return np.array(self.get(attribute))
        return value if value is not None and value.size else None

    def required(self, index: int, attribute: str = "") -> Array:
        value = self.constant(index, attribute)
        if value is None:
            raise RefusedError(f"input {index + 1} is missing")
        return value

    def exported_shape(self) -> tuple[int, ...]:
        """Of the first input."""
        assert self.exported[0] is not None
        return self.exported[0].shape

    def axis_names(self, numbers: Sequence[int] | Array) -> str:
        return "".join(self.pixels().axes[number] for number in numbers)

    def pair(self, name: str, default: int = 1) -> tuple[int, int]:
        rows, columns = self.get(name, [default, default])
        if min(rows, columns) < default:
            raise RefusedError(f"{name} must be at least {default}")
        return rows, columns


Converter = Callable[[Call], Value | Tensor | list[Value]]
