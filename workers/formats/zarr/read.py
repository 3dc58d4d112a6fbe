"""Choosing an image in a Zarr store."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
import zarr
from zarr.storage import ZipStore

from haloband.planner.options import Options
from haloband.planner.signal import Grid
from haloband.workers.formats.geo import Geo
from haloband.workers.formats.places import LocalPlace, Place
from haloband.workers.formats.stored import Stored, axes_of, choose
from haloband.workers.formats.zarr import attributes, ome
from haloband.workers.formats.zarr.arrays import as_stored, quietly

MAX_DEPTH = 4
"""A plate holds rows, a row wells, and a well images."""
MAX_COORDINATES = 1 << 24


def open_image(place: Place, options: Options, stack: ExitStack) -> Stored:
    with quietly():
        root = _open(place, stack)
        # A plate holds thousands of images, so one that is named is not searched for.
        named = isinstance(root, zarr.Group) and isinstance(options.series, str)
        direct = root.get(str(options.series)) if isinstance(root, zarr.Group) and named else None
        found = dict(_images(root if direct is None else direct, None, 0))
        if not found:
            raise ValueError("it holds no image")
        images = list(found)
        paths = [str(path) for path in images]
        path = paths[choose("series", None if direct is not None else options.series, paths)]
        node, parent = found[path]
        levels = ome.level_paths(node.attrs) if isinstance(node, zarr.Group) else [""]
        level = choose("level", options.level, [""] * len(levels))
        if isinstance(node, zarr.Group):
            labelled = "labels" in node
            stored = _multiscale(node, levels, level)
        else:
            labelled = False
            if parent is None and path:
                parent = root.get(path.rpartition("/")[0]) if "/" in path else root
            stored = _plain(node, parent)
    contents = [f"series {number}: {name}" for number, name in enumerate(paths) if name]
    contents += [f"level {number}: array {name}" for number, name in enumerate(levels) if name]
    name = ", ".join(filter(None, [path and f"series {path}", levels[0] and f"level {level}"]))
    return replace(stored, name=name, contents=tuple(contents), others=bool(path) or labelled)


def _open(place: Place, stack: ExitStack) -> Any:
    if not place.is_file():
        store = place.zarr_store(read_only=True)
    elif isinstance(place, LocalPlace):
        store = ZipStore(place.path, mode="r")
    else:
        raise ValueError("a zipped store must be a local file: download or unpack it")
    try:
        root = zarr.open(store, mode="r")
    except (zarr.errors.NodeNotFoundError, FileNotFoundError):
        raise ValueError(
            "it is not a Zarr store: no zarr.json, .zarray or .zgroup is at its top"
        ) from None
    finally:
        stack.callback(store.close)
    return root


def _images(node: Any, parent: Any, depth: int) -> Iterator[tuple[str, tuple[Any, Any]]]:
    """The path of each image, with its node and that node's group."""
    if isinstance(node, zarr.Array):
        if node.ndim > 1 or not depth:
            yield node.path, (node, parent)
    elif ome.is_image(node.attrs):
        yield node.path, (node, parent)
    elif depth < MAX_DEPTH:
        members = sorted(node.members(), key=lambda m: (len(m[0]) * m[0].isdecimal(), m[0]))
        for _, member in members:
            yield from _images(member, node, depth + 1)


def described(array: Any) -> Stored:
    if not isinstance(array, zarr.Array):
        raise ValueError("a level that its metadata lists is missing")
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    found: Any = dict(array.attrs)
    meaning = replace(attributes.read_meaning(found), zarr_format=array.metadata.zarr_format)
    return replace(
        as_stored(array),
        axes=axes_of(names if isinstance(names, list | tuple) else None),
        meaning=meaning,
        nodata=attributes.read_nodata(found),
        scaling=attributes.read_scaling(found),
    )


def _multiscale(group: zarr.Group, levels: list[str], level: int) -> Stored:
    stored = described(group.get(levels[level]))
    meaning = stored.meaning
    if level:
        full = described(group.get(levels[0]))
        ratios = zip(full.shape[-2:], stored.shape[-2:], strict=True)
        meaning = full.meaning.resampled(*(Grid(spacing=Fraction(a, b)) for a, b in ratios))
    axes, meaning = ome.read(group.attrs, level, stored.shape, meaning)
    return replace(stored, axes=axes, meaning=meaning)


def _plain(array: "zarr.Array[Any]", group: zarr.Group | None) -> Stored:
    """An array of an xarray dataset has its place on the ground in its group's other arrays."""
    stored = described(array)
    if group is None or not stored.axes or (stored.meaning.geo and stored.meaning.geo.transform):
        return stored
    mapping = group.get(str(array.attrs.get("grid_mapping", "spatial_ref")))
    wkt = None if mapping is None else mapping.attrs.get("crs_wkt")
    geo = Geo.from_wkt(wkt) if isinstance(wkt, str) else stored.meaning.geo
    names: Any = (
        getattr(array.metadata, "dimension_names", None) or array.attrs["_ARRAY_DIMENSIONS"]
    )
    y, x = (_spacing(group.get(names[stored.axes.index(axis)])) for axis in "YX")
    if y and x and stored.axes.index("Y") < stored.axes.index("X"):
        geo = (geo or Geo()).placed((x[1], 0, x[0], 0, y[1], y[0]))
    return replace(stored, meaning=replace(stored.meaning, geo=geo))


def _spacing(coordinates: Any) -> tuple[float, float] | None:
    """The first pixel's edge and a pixel's size, if these centres are evenly spaced."""
    if not isinstance(coordinates, zarr.Array) or coordinates.dtype.kind not in "iuf":
        return None
    if coordinates.ndim != 1 or not 1 < coordinates.size <= MAX_COORDINATES:
        return None
    centres = as_stored(coordinates).read((slice(0, coordinates.size),)).astype(float)
    step = float(centres[-1] - centres[0]) / (len(centres) - 1)
    even = step and np.allclose(np.diff(centres), step, rtol=0.01)
    return (float(centres[0]) - step / 2, step) if even else None
