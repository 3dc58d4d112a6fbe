"""The options of a job: one description for Python, the command line, HTTP and batches."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PositiveInt,
    StringConstraints,
    ValidationError,
)

from haloband.planner.errors import refusal

MAX_WORKERS = 4096


def _type_name(value: Any) -> str:
    if isinstance(value, str) and value == "same":
        return value
    try:
        dtype = np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        dtype = np.dtype(object)
    if dtype.kind not in "biufc":
        raise ValueError(f"{value!r} is not a sample type; use 'same' or a name such as 'uint8'")
    return str(dtype.name)


def _plain_number(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


Axes = Annotated[str, StringConstraints(to_upper=True, pattern="^[A-Za-z]{2,16}$")]
TypeName = Annotated[str, BeforeValidator(_type_name)]
Nodata = Annotated[int | float | Literal["none"], BeforeValidator(_plain_number)]


class Options(BaseModel):
    """How a job reads, runs and writes. None leaves the choice to the file or the planner."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, ser_json_inf_nan="strings"
    )

    axes: Axes | None = Field(None, description="Axis order, such as YX, YXC or NCYX.")
    dtype: TypeName | None = Field(None, description="Result type; 'same' is the input's.")
    nodata: Nodata | None = Field(
        None, description="The value of missing samples; 'none' ignores the file's."
    )
    cluster: str | None = Field(
        None, description="'local' starts an embedded Ray; 'auto' or an address joins a cluster."
    )
    workers: Annotated[int, Field(gt=0, le=MAX_WORKERS)] | None = Field(
        None, description="Threads in this process, or actors on Ray."
    )
    bands: PositiveInt | None = Field(None, description="The exact band count, up to one per row.")
    memory: Annotated[ByteSize, Field(gt=0)] | None = Field(
        None, description="Peak memory of a worker above its idle size, such as 256MiB."
    )
    device: Literal["cpu"] = Field("cpu", description="Where leaves run.")
    precision: Literal["float32"] = Field("float32", description="The arithmetic of leaves.")
    overwrite: bool = Field(False, description="Replace an existing target.")
    scratch: str | None = Field(None, description="Where spills and resume records go.")


def parse_options(values: dict[str, Any]) -> Options:
    """Options from keywords; those that are None keep their defaults."""
    try:
        return Options.model_validate({k: v for k, v in values.items() if v is not None})
    except ValidationError as error:
        raise refusal("options", error) from None
