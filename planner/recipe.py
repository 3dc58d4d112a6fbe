"""A pipeline applied to one image: the graph, and what its result is."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from haloband.planner.devices import CPU, GPU_SIDE, Device
from haloband.planner.errors import RefusedError
from haloband.planner.graph import FLOAT32, FLOAT64, Node, ordered
from haloband.planner.image import Image
from haloband.planner.ops import Input, cast, device_of
from haloband.planner.signal import Grid, Signal
from haloband.planner.steps.base import Step


@dataclass(frozen=True, eq=False)
class Recipe:
    """What to compute. Nothing here depends on bands, workers or memory, so the bits do not."""

    source: Image
    result: Image
    input: Node
    output: Node
    grid: tuple[Grid, Grid]
    """Where the result's rows and columns lie in the source."""
    keeps_range: bool
    """Whether values keep their meaning, as under a kernel that sums to one."""
    keeps_channels: bool
    """Whether each channel of the result comes from the same channel of the source."""
    labels: bool
    """Whether the result holds classes rather than quantities."""

    @property
    def device(self) -> Device:
        return device_of(self.input)


def make_recipe(
    source: Image, steps: Sequence[Step], dtype: str | None = None, device: Device = CPU
) -> Recipe:
    """Applies `steps`, whose files are already loaded. `dtype` is the option of that name."""
    is_complex = source.dtype.kind == "c"
    exact = np.result_type(source.dtype, FLOAT32) not in (np.float32, np.complex64)
    wide = exact or dtype in ("float64", "complex128")
    channels, size = source.channels * (1 + is_complex), (source.height, source.width)
    missing = marker(source)
    if is_complex and missing is not None:
        raise RefusedError("complex samples can only be missing as NaN: set nodata to nan")
    first = Node(Input(missing, device), (), channels, size, FLOAT64 if wide else FLOAT32)
    holes = missing is not None or (source.nodata is not None and source.dtype.kind in "fc")
    signal = Signal(first, holes=holes, is_complex=is_complex)
    for number, step in enumerate(steps, 1):
        if dtype == "float64":
            signal = replace(signal, node=cast(signal.node, FLOAT64))
        try:
            signal = step.apply(signal)
        except RefusedError as error:
            raise RefusedError(f"step {number} ({step.op}): {error}") from None
    output = signal.node
    if device.gpu:
        _check_sides(output)
    kind = _result_type(signal, source, dtype)
    shape, axes = _result_shape(source, output.channels // (1 + signal.is_complex), output.size)
    result = Image(shape, axes, kind, _result_nodata(signal, source, kind))
    labels = signal.classes is not None
    return Recipe(
        source,
        result,
        first,
        output,
        signal.grid,
        signal.keeps_range,
        signal.keeps_channels,
        labels,
    )


def _check_sides(output: Node) -> None:
    longest = max(max(node.size[0], node.size[1] * node.channels) for node in ordered(output))
    if longest > GPU_SIDE:
        raise RefusedError(
            f"a GPU takes up to {GPU_SIDE} rows, and as many samples in a row; "
            f"this job has {longest}: set device to cpu"
        )


def marker(image: Image) -> float | None:
    """`image.nodata` as a sample holds it; None if no sample but NaN can be missing."""
    value, dtype = image.nodata, image.dtype
    if value is None or value != value:
        return None
    if dtype.kind in "fc":
        # Files print the lowest float32 with too few digits, which can round past it.
        limit = float(np.finfo(dtype).max)
        value = float(np.clip(value, -limit, limit)) if abs(value) < limit * 1.00001 else value
        with np.errstate(over="ignore"):
            return float(np.finfo(dtype).dtype.type(value))
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return int(value) if low <= value <= high and value == int(value) else None


def _result_type(signal: Signal, source: Image, dtype: str | None) -> np.dtype[Any]:
    if dtype is None:
        if signal.classes is not None:
            return np.min_scalar_type(signal.classes - 1 + signal.holes)
        natural = signal.node.dtype
        return np.result_type(natural, np.complex64) if signal.is_complex else natural
    kind = source.dtype.newbyteorder("=") if dtype == "same" else np.dtype(dtype)
    if signal.is_complex and dtype == "float64":
        return np.dtype(np.complex128)
    if (kind.kind == "c") != signal.is_complex:
        nature = "complex" if signal.is_complex else "real"
        raise RefusedError(f"the result is {nature} and {kind} is not: choose another dtype")
    if kind.kind == "b" and signal.holes:
        raise RefusedError("a boolean result cannot mark missing samples: set dtype to uint8")
    return kind


def _result_shape(
    source: Image, channels: int, size: tuple[int, int]
) -> tuple[tuple[int, ...], str]:
    axes = source.axes
    lengths = dict(zip(axes, source.shape, strict=True), C=channels, Y=size[0], X=size[1])
    if channels > 1 and "C" not in axes:
        first = min(axes.index("Y"), axes.index("X"))
        axes = f"{axes[:first]}C{axes[first:]}"
    return tuple(lengths[name] for name in axes), axes


def _result_nodata(signal: Signal, source: Image, dtype: np.dtype[Any]) -> float | None:
    if not signal.holes:
        return None
    if dtype.kind in "fc":
        return float("nan")
    unchanged = signal.keeps_range and dtype == source.dtype.newbyteorder("=")
    return marker(source) if unchanged else int(np.iinfo(dtype).max)
