"""One-step functions on arrays. Their options are those of `Pipeline.__call__`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from haloband.pipeline import Layer, Nodata, Pipeline
from haloband.planner.filtering import Mode
from haloband.planner.image import Array, is_on_card, on_host
from haloband.planner.steps.layers import Activation, PaddingMode
from haloband.workers.recent import Recent

REMEMBERED_BYTES = 16 << 20
"""A pipeline with larger weights is not kept for the next call."""
_PLAIN = (str, int, float, np.number)
_pipelines: Recent[Pipeline] = Recent(16)


def correlate(
    image: ArrayLike,
    kernel: ArrayLike,
    *,
    mode: Mode = "reflect",
    cval: float = 0.0,
    origin: int | Sequence[int] = 0,
    normalize: bool = False,
    fill_holes: bool = False,
    axes: str | None = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    nodata: Nodata = None,
    cluster: str | None = None,
    workers: int | None = None,
    bands: int | None = None,
    memory: int | str | None = None,
    device: str = "cpu",
    precision: str = "float32",
    device_memory: int | str | None = None,
) -> Array:
    """Correlates each plane with `kernel`, as `scipy.ndimage.correlate` does."""
    pipeline = _pipeline(
        Pipeline,
        op="correlate",
        kernel=kernel,
        mode=mode,
        cval=cval,
        origin=origin,
        normalize=normalize,
        fill_holes=fill_holes,
    )
    return pipeline(
        image, axes=axes, dtype=dtype, out=out, nodata=nodata, cluster=cluster, workers=workers,
        bands=bands, memory=memory, device=device, precision=precision, device_memory=device_memory,
    )  # fmt: skip


def convolve(
    image: ArrayLike,
    kernel: ArrayLike,
    *,
    mode: Mode = "reflect",
    cval: float = 0.0,
    origin: int | Sequence[int] = 0,
    normalize: bool = False,
    fill_holes: bool = False,
    axes: str | None = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    nodata: Nodata = None,
    cluster: str | None = None,
    workers: int | None = None,
    bands: int | None = None,
    memory: int | str | None = None,
    device: str = "cpu",
    precision: str = "float32",
    device_memory: int | str | None = None,
) -> Array:
    """Convolves each plane with `kernel`, as `scipy.ndimage.convolve` does."""
    pipeline = _pipeline(
        Pipeline,
        op="convolve",
        kernel=kernel,
        mode=mode,
        cval=cval,
        origin=origin,
        normalize=normalize,
        fill_holes=fill_holes,
    )
    return pipeline(
        image, axes=axes, dtype=dtype, out=out, nodata=nodata, cluster=cluster, workers=workers,
        bands=bands, memory=memory, device=device, precision=precision, device_memory=device_memory,
    )  # fmt: skip


def gaussian_filter(
    image: ArrayLike,
    sigma: float | Sequence[float],
    *,
    order: int | Sequence[int] = 0,
    truncate: float = 4.0,
    mode: Mode = "reflect",
    cval: float = 0.0,
    fill_holes: bool = False,
    axes: str | None = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    nodata: Nodata = None,
    cluster: str | None = None,
    workers: int | None = None,
    bands: int | None = None,
    memory: int | str | None = None,
    device: str = "cpu",
    precision: str = "float32",
    device_memory: int | str | None = None,
) -> Array:
    """A Gaussian blur or derivative of each plane. Pairs are for rows, then columns."""
    pipeline = _pipeline(
        Pipeline,
        op="gaussian",
        sigma=sigma,
        order=order,
        truncate=truncate,
        mode=mode,
        cval=cval,
        fill_holes=fill_holes,
    )
    return pipeline(
        image, axes=axes, dtype=dtype, out=out, nodata=nodata, cluster=cluster, workers=workers,
        bands=bands, memory=memory, device=device, precision=precision, device_memory=device_memory,
    )  # fmt: skip


def uniform_filter(
    image: ArrayLike,
    size: int | Sequence[int],
    *,
    mode: Mode = "reflect",
    cval: float = 0.0,
    fill_holes: bool = False,
    axes: str | None = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    nodata: Nodata = None,
    cluster: str | None = None,
    workers: int | None = None,
    bands: int | None = None,
    memory: int | str | None = None,
    device: str = "cpu",
    precision: str = "float32",
    device_memory: int | str | None = None,
) -> Array:
    """The mean of a rectangle around each sample. A pair is rows, then columns."""
    pipeline = _pipeline(Pipeline, op="box", size=size, mode=mode, cval=cval, fill_holes=fill_holes)
    return pipeline(
        image, axes=axes, dtype=dtype, out=out, nodata=nodata, cluster=cluster, workers=workers,
        bands=bands, memory=memory, device=device, precision=precision, device_memory=device_memory,
    )  # fmt: skip


def conv2d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | str | Sequence[int | Sequence[int]] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    padding_mode: PaddingMode = "zeros",
    activation: Activation | None = None,
    axes: str | None = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    nodata: Nodata = None,
    cluster: str | None = None,
    workers: int | None = None,
    bands: int | None = None,
    memory: int | str | None = None,
    device: str = "cpu",
    precision: str = "float32",
    device_memory: int | str | None = None,
) -> Array:
    """A layer as `torch.nn.Conv2d`. `padding` may also be ((top, bottom), (left, right))."""
    pipeline = _pipeline(
        Layer,
        op="conv2d",
        weight=weight,
        bias=bias,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        padding_mode=padding_mode,
        activation=activation,
    )
    return pipeline(
        x, axes=axes, dtype=dtype, out=out, nodata=nodata, cluster=cluster, workers=workers,
        bands=bands, memory=memory, device=device, precision=precision, device_memory=device_memory,
    )  # fmt: skip


def _pipeline(kind: type[Pipeline], **step: Any) -> Pipeline:
    """A repeated call finds its pipeline, and so its plan and programs, ready."""
    return _pipelines.get(tuple(map(_frozen, step.values())), lambda: kind([step]))


def _frozen(value: Any) -> Any:
    """`value` as a key, which is unhashable unless it will always mean the same."""
    if value is None or isinstance(value, _PLAIN):
        return value
    if isinstance(value, np.ndarray) and value.nbytes <= REMEMBERED_BYTES:
        return value.shape, value.dtype, value.tobytes()
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return _frozen(on_host(value)) if is_on_card(value) else []
