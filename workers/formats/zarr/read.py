"""Choosing an image in a Zarr store."""

import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from fractions import Fraction
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import zarr
from zarr.storage import ZipStore

from haloband.planner.options import Options
from haloband.planner.signal import Grid
from haloband.workers.formats.places import LocalPlace, Place
from haloband.workers.formats.staging import ZARR_MARKS
from haloband.workers.formats.stored import Stored, axes_of, choose
from haloband.workers.formats.zarr import attributes, dataset, ome
from haloband.workers.formats.zarr.arrays import as_stored, quietly

MAX_DEPTH = 4
"""A plate holds rows, a row wells, and a well images."""


def open_image(place: Place, options: Options, stack: ExitStack) -> Stored:
    with quietly():
        root = open_store(place, stack)
        # A plate holds thousands of images, so one that is named is not searched for.
        named = isinstance(root, zarr.Group) and isinstance(options.series, str)
        direct = root.get(str(options.series)) if named else None
        nodes = list(_images(root if direct is None else direct, 0))
        found = [node for node in nodes if not _is_vector(node) or node is root or node is direct]
        if not found:
            raise ValueError("it holds no image")
        paths = [node.path.removeprefix(root.path).lstrip("/") for node in found]
        if direct is None and options.series is not None:
            number = choose("series", options.series, paths)
        else:
            aids = dataset.auxiliary(node for node in nodes if isinstance(node, zarr.Array))
            number = next((at for at, node in enumerate(found) if node.basename not in aids), 0)
        node, path = found[number], paths[number]
        levels = ome.level_paths(node.attrs) if isinstance(node, zarr.Group) else [""]
        level = choose("level", options.level, [""] * len(levels))
        labelled = isinstance(node, zarr.Group) and "labels" in node
        if isinstance(node, zarr.Group):
            stored = _multiscale(node, levels, level)
        elif path:
            group = root[path.rpartition("/")[0]] if "/" in path else root
            stored = dataset.in_dataset(described(node), node, group.get)
        else:
            stored = _lone(node, place, stack)
    if number and options.series is None:
        stored = replace(stored, revision=1)
    contents = [f"series {number}: {name}" for number, name in enumerate(paths) if name]
    contents += [f"level {number}: array {name}" for number, name in enumerate(levels) if name]
    name = ", ".join(filter(None, [path and f"series {path}", levels[0] and f"level {level}"]))
    return replace(stored, name=name, contents=tuple(contents), others=bool(path) or labelled)


def open_store(place: Place, stack: ExitStack) -> Any:
    """The array or group at the top."""
    if not place.is_file():
        store, top = place.zarr_store(read_only=True), ""
    elif isinstance(place, LocalPlace):
        store, top = ZipStore(place.path, mode="r"), _top(place)
    else:
        raise ValueError("a zipped store must be a local file: download or unpack it")
    try:
        return zarr.open(stack.enter_context(closing(store)), mode="r", path=top)
    except (zarr.errors.NodeNotFoundError, FileNotFoundError):
        raise ValueError(
            "it is not a Zarr store: no zarr.json, .zarray or .zgroup is at its top"
        ) from None


def _top(archive: LocalPlace) -> str:
    """File managers zip a store with its folder."""
    with zipfile.ZipFile(archive.path) as zipped:
        names = zipped.namelist()
    if all(name.endswith(".npy") for name in names):
        raise ValueError("it is an .npz archive: save the array as .npy")
    marks = (PurePosixPath(name) for name in names if name.rpartition("/")[2] in ZARR_MARKS)
    tops = {mark.parent.parts for mark in marks if len(mark.parts) < 3}
    return "".join(tops.pop()) if len(tops) == 1 else ""


def _is_vector(node: Any) -> bool:
    return isinstance(node, zarr.Array) and node.ndim < 2


def _images(node: Any, depth: int) -> Iterator[Any]:
    """Every array and multiscale image."""
    if isinstance(node, zarr.Array) or ome.is_image(node.attrs):
        yield node
    elif depth < MAX_DEPTH:
        members = sorted(node.members(), key=lambda m: (len(m[0]) * m[0].isdecimal(), m[0]))
        for _, member in members:
            yield from _images(member, depth + 1)


def described(array: Any) -> Stored:
    if not isinstance(array, zarr.Array):
        raise ValueError("a level that its metadata lists is missing")
    found: Any = dict(array.attrs)
    meaning = replace(attributes.read_meaning(found), zarr_format=array.metadata.zarr_format)
    stored = replace(
        as_stored(array),
        axes=axes_of(dataset.dimensions(array)),
        meaning=meaning,
        nodata=attributes.read_nodata(found),
        scaling=attributes.read_scaling(found),
    )
    return _unsigned(stored) if found.get("_Unsigned") == "true" else stored


def _unsigned(stored: Stored) -> Stored:
    """NetCDF 3 had no unsigned types, and xarray keeps its way of marking them."""
    if stored.dtype.kind != "i":
        return stored
    dtype = np.dtype(stored.dtype.str.replace("i", "u"))
    return replace(
        stored,
        dtype=dtype,
        revision=1,
        read=lambda index: stored.read(index).view(dtype),
        nodata=stored.nodata and stored.nodata % 256**dtype.itemsize,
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


def _lone(array: "zarr.Array[Any]", place: Place, stack: ExitStack) -> Stored:
    """An array that is named by its own path, which may lead into a dataset."""
    folders = None if place.is_file() else dataset.folders_beside(place, array)
    if folders is None:
        return described(array)
    neighbours = {name: open_store(folder, stack) for name, folder in folders.items()}
    return dataset.in_dataset(described(array), array, neighbours.get)


def as_own_dataset(place: LocalPlace, spare: Path) -> Path:
    """A store that reads as `place` does wherever it is moved.

    For an array of a dataset, that is a new group at `spare`, with links to the arrays it needs.
    """
    with quietly(), ExitStack() as stack:
        node = open_store(place, stack)
        folders = dataset.folders_beside(place, node) if isinstance(node, zarr.Array) else None
        if folders is None:
            return place.path
        zarr.create_group(spare, zarr_format=node.metadata.zarr_format)
    for name, folder in {**folders, place.path.name: place}.items():
        (spare / name).symlink_to(folder.address)
    return spare
