"""What all steps share, and the types of their arguments."""

import os
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Self, TypeVar

import numpy as np
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainSerializer,
    PlainValidator,
    WithJsonSchema,
)

from haloband.planner.errors import RefusedError
from haloband.planner.image import Array, on_host
from haloband.planner.signal import Signal

T = TypeVar("T")


def _listed(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _both(value: Any) -> Any:
    value = _listed(value)
    if not isinstance(value, list | tuple):
        return value, value
    if len(value) != 2:
        raise ValueError("give one value, or two: for rows and for columns")
    return value


def _several(value: Any) -> Any:
    value = _listed(value)
    return value if isinstance(value, list | tuple) else [value]


def _weights(value: Any) -> Array | str:
    """A file's name, or a private copy of the numbers."""
    if isinstance(value, str | os.PathLike):
        return str(value)
    try:
        array = np.array(on_host(value), order="C")
    except (ValueError, TypeError, RuntimeError):
        raise ValueError("must be an array, or lists of equal length") from None
    if array.dtype.kind not in "biuf" or not array.size:
        raise ValueError("must hold real numbers, at least one")
    if not np.isfinite(array).all():
        raise ValueError("must not hold NaN or infinity")
    return array


PerAxis = Annotated[tuple[T, T], BeforeValidator(_both)]
PerChannel = Annotated[tuple[T, ...], BeforeValidator(_several)]
Weights = Annotated[
    Any,
    PlainValidator(_weights),
    PlainSerializer(_listed, when_used="json"),
    WithJsonSchema({"type": ["array", "string"], "description": "Nested lists, or a file."}),
]


class Step(BaseModel):
    """One step of a pipeline."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, ser_json_inf_nan="strings"
    )

    op: str
    file_arguments: ClassVar[tuple[str, ...]] = ()
    """The arguments that may name a file."""

    @abstractmethod
    def apply(self, signal: Signal) -> Signal:
        """Adds this step to a graph. Its files must be loaded."""

    def channels(self) -> int | None:
        """The channels that this step takes, if it is a network or a layer of one."""
        return None

    def files(self) -> dict[str, str]:
        """The files that this step names, by argument."""
        values = {name: getattr(self, name) for name in self.file_arguments}
        return {name: value for name, value in values.items() if isinstance(value, str)}

    def loaded(self, load: Callable[[str], Any]) -> Self:
        """This step with the contents of its files in place of their names."""
        contents = {}
        for name, file in self.files().items():
            content = load(file)
            try:
                contents[name] = _weights(content)
            except ValueError as error:
                raise RefusedError(f"{name} {file!r} {error}") from None
        return self.model_copy(update=contents) if contents else self


def network_channels(steps: Sequence[Step]) -> int | None:
    """The channels that the first network among `steps` takes, if there is one."""
    return next((count for step in steps if (count := step.channels())), None)
