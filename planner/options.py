"""The options of a job: one description for Python, the command line, HTTP and batches."""

import re
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    StringConstraints,
    ValidationError,
)

from haloband.planner.errors import refusal

MAX_WORKERS = 4096


def _type_name(value: Any) -> str:
    if isinstance(value, str) and value == "same":
        return value
    # Here, so that the command line shows its help without NumPy.
    import numpy as np

    try:
        is_torch = type(value).__module__ == "torch"
        dtype = np.dtype(str(value).removeprefix("torch.") if is_torch else value)
    except (TypeError, ValueError, SyntaxError):
        dtype = np.dtype(object)
    if dtype.kind not in "biufc":
        raise ValueError(f"{value!r} is not a sample type; use 'same' or a name such as 'uint8'")
    return str(dtype.name)


def _plain_number(value: Any) -> Any:
    import numpy as np

    return value.item() if isinstance(value, np.generic) else value


def _items(value: Any) -> Any:
    """A list, from one item, a sequence, or text such as `0,2` or `[0, 2]`."""
    if isinstance(value, str):
        return [item.strip() for item in value.strip("[]() ").split(",")]
    import numpy as np

    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _rows_and_columns(value: Any) -> Any:
    sizes = _items(value.replace("x", ",") if isinstance(value, str) else value)
    if len(sizes) not in (1, 2):
        raise ValueError("give one size, or two: for rows and for columns")
    return sizes[0], sizes[-1]


def _ranges(value: Any) -> Any:
    """Two ranges, from pairs, slices, or text such as `0:512,100:` or `[[0, 512], [0, 99]]`."""
    if isinstance(value, str):
        pairs = re.findall(r"\[([^][]*),([^][]*)\]", value) or [p.split(":") for p in _items(value)]
        value = [[end.strip() or None for end in pair] for pair in pairs]
    ranges = [
        (part.start, part.stop) if isinstance(part, slice) and part.step in (None, 1) else part
        for part in _items(value)
    ]
    if [len(part) if isinstance(part, list | tuple) else 0 for part in ranges] != [2, 2]:
        raise ValueError("give rows, then columns, as in '0:512,100:300' or [[0, 512], [100, 300]]")
    return ranges


def _number_or_name(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isdecimal() else _plain_number(value)


Lower = Annotated[str, StringConstraints(to_lower=True, max_length=32)]
Sizes = Annotated[tuple[PositiveInt, PositiveInt], BeforeValidator(_rows_and_columns)]
Choice = Annotated[NonNegativeInt | str, BeforeValidator(_number_or_name)]
Range = tuple[NonNegativeInt | None, NonNegativeInt | None]
Region = Annotated[tuple[Range, Range], BeforeValidator(_ranges)]
Channels = Annotated[tuple[Choice, ...], Field(min_length=1), BeforeValidator(_items)]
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
    device: Literal["cpu", "cuda"] = Field("cpu", description="Where leaves run.")
    precision: Literal["float32", "float16"] = Field(
        "float32", description="float16 trades a network's accuracy for speed on a GPU."
    )
    device_memory: Annotated[ByteSize, Field(gt=0)] | None = Field(
        None, description="Peak memory on each GPU, such as 4GiB."
    )
    overwrite: bool = Field(False, description="Replace an existing target.")
    format: Lower | None = Field(None, description="The target's format, if not that of its name.")
    compression: Lower | None = Field(
        None, description="The target's codec and level, such as zstd, deflate:6 or none."
    )
    chunks: Sizes | None = Field(None, description="Rows and columns of a target's tile or chunk.")
    shards: Sizes | None = Field(None, description="Rows and columns of a Zarr target's shard.")
    pyramid: bool = Field(False, description="Add overviews, each half the size of the last.")
    hdu: Choice | None = Field(None, description="The FITS HDU to read, by number or name.")
    series: Choice | None = Field(
        None, description="The image to read in a TIFF file or Zarr group, by number or name."
    )
    level: NonNegativeInt | None = Field(None, description="The overview to read; 0 is full size.")
    channels: Channels | None = Field(
        None, description="The channels to read, by number from 0 or by name, such as 2,1,0."
    )
    region: Region | None = Field(
        None, description="The source's rows and columns to give a result for: 0:512,100:300."
    )
    scratch: str | None = Field(None, description="Where spills and resume records go.")


def parse_options(values: dict[str, Any]) -> Options:
    """Options from keywords; those that are None keep their defaults."""
    try:
        return Options.model_validate({k: v for k, v in values.items() if v is not None})
    except ValidationError as error:
        raise refusal("options", error) from None
