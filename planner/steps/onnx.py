"""A whole network, from an ONNX file."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import PlainValidator, WithJsonSchema

from haloband.planner.layers.network import run_network
from haloband.planner.onnx.model import Model, read_model
from haloband.planner.signal import Signal
from haloband.planner.steps.base import Step


def _file(value: Any) -> Any:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("must name an .onnx file")
    return str(value)


class Onnx(Step):
    """A convolutional network. `output` picks one of its outputs, or an inner tensor."""

    op: Literal["onnx"] = "onnx"
    model: Annotated[Any, PlainValidator(_file), WithJsonSchema({"type": "string"})]
    output: str | None = None
    file_arguments: ClassVar[tuple[str, ...]] = ("model",)

    def loaded(self, load: Callable[[str], Any]) -> Self:
        if isinstance(self.model, Model):
            return self
        from haloband.planner.onnx.importer import check_supported

        model = read_model(Path(self.model), self.output)
        check_supported(model)
        return self.model_copy(update={"model": model})

    def channels(self) -> int | None:
        model: Model = self.model
        return model.channels

    def apply(self, signal: Signal) -> Signal:
        from haloband.planner.onnx.importer import import_model

        return run_network(signal, lambda x: import_model(self.model, x))
