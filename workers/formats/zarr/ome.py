"""OME-Zarr's description of a multiscale image, versions 0.1 to 0.5."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from haloband.planner.image import Image
from haloband.workers.formats.meaning import Channel, Meaning, Scale
from haloband.workers.formats.stored import distinct

TYPES = {"T": "time", "C": "channel", "Z": "space", "Y": "space", "X": "space"}
RGB = ("FF0000", "00FF00", "0000FF")


def description(attributes: Mapping[str, Any]) -> Mapping[str, Any]:
    found: Mapping[str, Any] = attributes.get("ome", attributes)
    return found


def is_image(attributes: Mapping[str, Any]) -> bool:
    scales = description(attributes).get("multiscales")
    return isinstance(scales, list) and bool(scales) and "datasets" in scales[0]


def level_paths(attributes: Mapping[str, Any]) -> list[str]:
    return [level["path"] for level in description(attributes)["multiscales"][0]["datasets"]]


def read(
    attributes: Mapping[str, Any], level: int, shape: tuple[int, ...], meaning: Meaning
) -> tuple[str, Meaning]:
    """The axes of one level, and `meaning` with what the image's group adds."""
    ome = description(attributes)
    image = ome["multiscales"][0]
    listed = [{"name": a} if isinstance(a, str) else a for a in image.get("axes", "tczyx")]
    spatial = iter("ZYX"[-sum(axis.get("type") == "space" for axis in listed) :])
    letters = {"time": "T", "channel": "C"}
    axes = "".join(axis["name"][:1].upper() for axis in listed)
    if any(axis["name"].upper() not in TYPES for axis in listed):
        kinds = [axis.get("type", "") for axis in listed]
        axes = distinct(
            "".join(next(spatial) if k == "space" else letters.get(k, "N") for k in kinds)
        )
    sizes, origins = np.ones(len(axes)), np.zeros(len(axes))
    for owner in (image["datasets"][level], image):
        for step in owner.get("coordinateTransformations", ()):
            sizes *= step.get("scale", 1)
            origins = origins * step.get("scale", 1) + step.get("translation", 0)
    scales = {
        name: Scale(size, axis.get("unit"), origin)
        for name, axis, size, origin in zip(
            axes, listed, sizes.tolist(), origins.tolist(), strict=True
        )
        if name != "C" and size > 0
    }
    channels = tuple(map(_channel, ome.get("omero", {}).get("channels", ())))
    count = shape[axes.index("C")] if "C" in axes else 1
    kept = channels if len(channels) == count else meaning.channels
    return axes, replace(meaning, scales=scales, channels=kept, dialect="ome")


def _channel(shown: Mapping[str, Any]) -> Channel:
    color, window = (
        re.fullmatch("#?([0-9A-Fa-f]{6})", str(shown.get("color"))),
        shown.get("window", {}),
    )
    known = "start" in window and "end" in window
    return Channel(
        name=shown.get("label"),
        color=color[1] if color else None,
        window={"start": window["start"], "end": window["end"]} if known else None,
    )


def write(
    meaning: Meaning, levels: Sequence[Image], names: Mapping[str, str], version: int
) -> dict[str, Any]:
    """The group's attributes. `names` gives each axis, in the arrays' order, its OME letter."""
    scales = {axis: meaning.scales.get(axis, Scale(1.0)) for axis in names}
    axes = [
        {"name": name.lower(), "type": TYPES[name]}
        | ({"unit": unit} if (unit := scales[axis].unit) else {})
        for axis, name in names.items()
    ]
    datasets = []
    for level in range(len(levels)):
        factors = {axis: 2**level if axis in "YX" else 1 for axis in names}
        sizes = [scale.size * factors[axis] for axis, scale in scales.items()]
        origins = [s.origin + s.size * (factors[axis] - 1) / 2 for axis, s in scales.items()]
        steps = [{"type": "scale", "scale": sizes}]
        if any(origins):
            steps.append({"type": "translation", "translation": origins})
        datasets.append({"path": str(level), "coordinateTransformations": steps})
    image: dict[str, Any] = {"name": "image", "axes": axes, "datasets": datasets}
    found: dict[str, Any] = {"multiscales": [image]}
    if meaning.channels or meaning.color == "rgb":
        channels = meaning.channels or [Channel()] * levels[0].channels
        shown = [_shown(each, at, meaning, levels[0].dtype) for at, each in enumerate(channels)]
        found["omero"] = {"channels": shown}
    if version == 2:
        image["version"] = "0.4"
        return found
    return {"ome": {"version": "0.5", **found}}


def _shown(channel: Channel, number: int, meaning: Meaning, dtype: np.dtype[Any]) -> dict[str, Any]:
    """The standard wants a colour and a window for every channel that it names."""
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (0, 1)
    window = dict(channel.window or {"start": low, "end": high})
    primary = RGB[number] if meaning.color == "rgb" and number < 3 else "FFFFFF"
    return {
        "label": channel.name or "",
        "color": channel.color or primary,
        "active": number != meaning.alpha,
        "window": window | {"min": min(low, window["start"]), "max": max(high, window["end"])},
    }
