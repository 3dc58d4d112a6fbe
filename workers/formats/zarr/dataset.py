"""An array of a dataset, as xarray and GDAL write them, is described by the arrays beside it."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import zarr

from haloband.planner.errors import RefusedError
from haloband.workers.formats.geo import Affine, Geo, from_geotransform
from haloband.workers.formats.places import LocalPlace, Place, check_confined
from haloband.workers.formats.stored import Stored
from haloband.workers.formats.zarr.arrays import as_stored
from haloband.workers.formats.zarr.attributes import read_scaling

MAX_COORDINATES = 1 << 24
GROUP_MARKS, ARRAY_MARKS = (".zgroup", "zarr.json"), (".zarray", "zarr.json")

Neighbours = Callable[[str], Any]
"""Gives an array of the same group by its name, or None."""


def dimensions(array: "zarr.Array[Any]") -> list[str]:
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return list(map(str, names)) if isinstance(names, list | tuple) else []


def _mapping(array: "zarr.Array[Any]") -> str:
    """The attribute may go on to name the coordinates that it maps."""
    return str(array.attrs.get("grid_mapping", "spatial_ref")).partition(":")[0]


def auxiliary(arrays: Iterable["zarr.Array[Any]"]) -> set[str]:
    """The names of the arrays that hold others' coordinates or cell bounds."""
    listed = (array.attrs.get(name, "") for array in arrays for name in ("bounds", "coordinates"))
    return {name for names in listed for name in str(names).split()}


def folders_beside(place: Place, array: "zarr.Array[Any]") -> dict[str, Place] | None:
    """Of the arrays that describe the one at `place`; None if that lies in no group."""
    if not dimensions(array) or not place.beside(GROUP_MARKS):
        return None
    names = (name for name in (*dimensions(array), _mapping(array)) if re.fullmatch(r"\w+", name))
    return {name: place.sibling(name) for name in names if _is_own(place.sibling(name))}


def _is_own(folder: Place) -> bool:
    """The caller named another array, so no link of this one may lead out of their group."""
    try:
        if isinstance(folder, LocalPlace):
            check_confined(folder.path, folder.path.parent)
    except RefusedError:
        return False
    return bool((folder / ARRAY_MARKS[0]).beside(ARRAY_MARKS))


def in_dataset(stored: Stored, array: "zarr.Array[Any]", neighbours: Neighbours) -> Stored:
    if not (axes := stored.axes):
        return stored
    names = dict(zip(axes, dimensions(array), strict=True))
    y, x = neighbours(names["Y"]), neighbours(names["X"])
    geo = stored.meaning.geo
    if geo and geo.transform:
        return stored
    mapping = neighbours(_mapping(array))
    said = {} if mapping is None else mapping.attrs
    if isinstance(wkt := said.get("crs_wkt") or said.get("spatial_ref"), str):
        geo = Geo.from_wkt(wkt)
    transform = _transform(y, x, said.get("GeoTransform"))
    if transform and axes.index("Y") < axes.index("X"):
        geo = (geo or Geo()).placed(transform)
    return replace(stored, meaning=replace(stored.meaning, geo=geo))


def _transform(y: Any, x: Any, stated: str | None) -> Affine | None:
    """Coordinates come first: slicing a dataset leaves its `GeoTransform` as it was."""
    if y is None and x is None and stated:
        return from_geotransform(stated.split())
    rows, columns = _spacing(y), _spacing(x)
    return rows and columns and (columns[1], 0, columns[0], 0, rows[1], rows[0])


def _spacing(coordinates: Any) -> tuple[float, float] | None:
    """The first pixel's edge and a pixel's size, if these centres are evenly spaced."""
    if not isinstance(coordinates, zarr.Array) or coordinates.dtype.kind not in "iuf":
        return None
    if coordinates.ndim != 1 or not 1 < coordinates.size <= MAX_COORDINATES:
        return None
    held = as_stored(coordinates).read((slice(0, coordinates.size),))
    (factor,), (offset,) = read_scaling(coordinates.attrs) or ([1], [0])
    centres = held.astype(float) * factor + offset
    step = float(centres[-1] - centres[0]) / (len(centres) - 1)
    # In float32, fine steps far from zero are rounded to uneven ones.
    rounding = 2 * float(np.spacing(np.abs(held).max())) * (held.dtype.kind == "f")
    even = step and np.allclose(np.diff(centres), step, rtol=0.01, atol=rounding)
    return (float(centres[0]) - step / 2, step) if even else None
