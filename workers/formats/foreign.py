"""Arrays that are not NumPy's: masked, Zarr, HDF5, dask and xarray arrays, and tensors."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from haloband.planner.errors import RefusedError
from haloband.planner.image import IN_MEMORY, Array, infer_axes
from haloband.planner.options import Options
from haloband.workers.formats.faults import explained
from haloband.workers.formats.source import StoredSource, as_read, make_source
from haloband.workers.formats.stored import Index, Stored, axes_of

SUBJECT = "the array"


def as_numpy(array: Any) -> Array | None:
    """`array` itself, with no copy of a large one; None if it must be read through a source."""
    with explained(RefusedError, "use", type(array).__name__):
        if isinstance(array, np.ma.MaskedArray) or hasattr(array, "dims"):
            return None
        if hasattr(array, "__dlpack__") and not isinstance(array, np.ndarray):
            if array.__dlpack_device__()[0] not in (1, 3):
                raise ValueError("it is not in main memory: move it to the CPU")
            return np.from_dlpack(array.detach() if hasattr(array, "detach") else array)
        lazy = all(hasattr(array, name) for name in ("chunks", "dtype", "shape", "__getitem__"))
        return None if lazy else np.asarray(array)


def backing(array: Any) -> Array:
    """The memory behind an array that `as_numpy` left, or nothing if it is lazy."""
    data = array.variable._data if hasattr(array, "variable") else array
    return np.asarray(data) if isinstance(data, np.ndarray) else np.empty(0)


def array_source(
    array: Any, options: Options, channels: int | None, *, planar: bool = False
) -> StoredSource:
    """Reads `array` box by box. `channels` and `planar` are those of `infer_axes`."""
    with explained(RefusedError, "use", type(array).__name__):
        stored = _stored(array)
        if not options.axes and not stored.axes:
            stored = replace(stored, axes=infer_axes(stored.shape, channels, planar=planar))
        opener = partial(_open, array, stored.axes, options)
        return make_source(stored, options, channels, opener, SUBJECT)


def _open(array: Any, axes: str | None, options: Options, stack: ExitStack) -> Stored:
    return as_read(replace(_stored(array), axes=axes), options, None)


def _stored(array: Any) -> Stored:
    if type(array).__module__.startswith("zarr."):
        from haloband.workers.formats.zarr.read import described

        return described(array)
    # An xarray's variable is sliced without its coordinates.
    data = getattr(array, "variable", array)
    chunks = getattr(data, "chunks", None) or (1,) * len(data.shape)
    stored = Stored(
        tuple(map(int, data.shape)),
        np.dtype(data.dtype),
        lambda index: np.asarray(data[index]),
        tuple(int(np.max(sizes)) for sizes in chunks),
        axes=axes_of(getattr(array, "dims", None) if data is not array else None),
        mask=_mask(data),
    )
    if backing(array).size:
        stored = replace(stored, copies=0, rate=IN_MEMORY.rate)
    if data is array:
        return stored
    marks = (array.attrs.get(name) for name in ("nodata", "_FillValue", "missing_value"))
    nodata = next((np.asarray(mark).item() for mark in marks if mark is not None), None)
    # xarray has turned a file's fill value into NaN.
    return replace(stored, nodata=nodata, nan_is_missing="_FillValue" in array.encoding)


def _mask(data: Any) -> Callable[[Index], Array] | None:
    if isinstance(data, np.ma.MaskedArray):
        return None if data.mask is np.ma.nomask else np.asarray(data.mask).__getitem__
    if isinstance(getattr(data, "_meta", None), np.ma.MaskedArray):
        return lambda index: np.ma.getmaskarray(data[index].compute())
    return None
