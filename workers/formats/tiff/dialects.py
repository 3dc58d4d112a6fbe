"""Meaning to and from the descriptions that OME-TIFF, ImageJ and slide scanners write."""

import re
import uuid
from dataclasses import replace
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from tifffile import TiffFile

from haloband.workers.formats.meaning import Channel, Meaning, Scale
from haloband.workers.formats.tiff.tags import Tag, read_density

UNITS = {
    "micrometer": ("µm", "um", "micron", "microns", "μm", "\\u00B5m"),
    "nanometer": ("nm",),
    "picometer": ("pm",),
    "angstrom": ("Å", "\\u00C5"),
    "millimeter": ("mm",),
    "centimeter": ("cm",),
    "meter": ("m",),
    "kilometer": ("km",),
    "inch": ("in", "inch"),
    "second": ("s", "sec"),
    "millisecond": ("ms", "msec"),
    "microsecond": ("µs", "us"),
    "nanosecond": ("ns",),
    "minute": ("min",),
    "hour": ("h", "hr"),
    "day": ("d",),
}
"""OME-Zarr's name for a unit, then OME-XML's symbol and other spellings."""
MICROMETERS = {"nanometer": 1e-3, "micrometer": 1.0, "millimeter": 1e3, "centimeter": 1e4}
INCH = 25400.0
MICROSCOPIC_DPI = 10_000
"""A resolution above this measures the specimen, not a print."""
OME_SIZES = {"X": "PhysicalSizeX", "Y": "PhysicalSizeY", "Z": "PhysicalSizeZ", "T": "TimeIncrement"}
OME_NOTES = (
    "Fluor",
    *(f"{w}Wavelength{u}" for w in ("Emission", "Excitation") for u in ("", "Unit")),
)


def _unit(symbol: str | None) -> str | None:
    return next((name for name, others in UNITS.items() if symbol in (name, *others)), None)


def names_other_files(file: TiffFile) -> bool:
    """Whether tifffile gave up on the file's OME description because it spans several files."""
    if not file.ome_metadata or file.series[0].kind == "ome":
        return False
    return bool(re.search("<([^<>]*:)?(UUID FileName|BinaryOnly)", file.ome_metadata))


def read_meaning(file: TiffFile, series: int, meaning: Meaning, channels: int) -> Meaning:
    kind = file.series[series].kind
    if kind == "ome":
        return _read_ome(file.ome_metadata or "", series, meaning, channels)
    if kind == "imagej":
        return _read_imagej(file, meaning, channels)
    size = re.search(r"\|MPP = (\d*\.?\d+)", file.pages.first.description)
    if kind == "svs" and not series and size and float(size[1]):
        meaning = replace(meaning, dpi=(INCH / float(size[1]),) * 2)
    if meaning.dpi and min(meaning.dpi) > MICROSCOPIC_DPI:
        sizes = (Scale(INCH / dpi, "micrometer") for dpi in meaning.dpi)
        return replace(meaning, scales=dict(zip("YX", sizes, strict=True)))
    return meaning


def _read_ome(document: str, series: int, meaning: Meaning, channels: int) -> Meaning:
    pixels = ElementTree.fromstring(document).findall("{*}Image/{*}Pixels")[series]
    plane = pixels.find("{*}Plane")
    position = {} if plane is None else plane.attrib
    scales = {}
    for axis, name in OME_SIZES.items():
        if float(pixels.get(name, 0)) > 0:
            symbol = pixels.get(f"{name}Unit", "s" if axis == "T" else "µm")
            placed = position.get(f"Position{axis}Unit") == symbol
            origin = float(position.get(f"Position{axis}", 0)) if placed else 0.0
            scales[axis] = Scale(float(pixels.attrib[name]), _unit(symbol), origin)
    described = tuple(
        replace(
            known,
            name=each.get("Name"),
            color=each.get("Color") and f"{int(each.attrib['Color']) >> 8 & 0xFFFFFF:06X}",
            notes={name: each.attrib[name] for name in OME_NOTES if name in each.attrib},
        )
        for each, known in zip(
            pixels.findall("{*}Channel"), meaning.channels or [Channel()] * channels, strict=False
        )
    )
    kept = described if len(described) == channels else meaning.channels
    return replace(meaning, scales=scales, channels=kept, dialect="ome")


def _read_imagej(file: TiffFile, meaning: Meaning, channels: int) -> Meaning:
    found, density = file.imagej_metadata or {}, read_density(file.pages.first)
    scales = {}
    if density and (unit := _unit(found.get("unit"))):
        for axis, count in zip("YX", density, strict=True):
            own = _unit(found.get(f"{axis.lower()}unit")) or unit
            scales[axis] = Scale(1 / count, own, -found.get(f"{axis.lower()}origin", 0) / count)
        if found.get("slices", 1) > 1:
            scales["Z"] = Scale(abs(found.get("spacing", 1.0)), _unit(found.get("zunit")) or unit)
    if found.get("finterval"):
        scales["T"] = Scale(found["finterval"], _unit(found.get("tunit", "sec")))
    labels, tables = found.get("Labels", []), found.get("LUTs", [])
    labels = [labels] if isinstance(labels, str) else labels
    tables = [tables] if isinstance(tables, np.ndarray) else tables
    ranges = found.get("Ranges") or [found[end] for end in ("min", "max") if end in found]
    described = tuple(
        Channel(
            name=labels[at] or None if at < len(labels) and channels > 1 else None,
            color=bytes(tables[at][:, -1]).hex().upper() if at < len(tables) else None,
            window=dict(zip(("start", "end"), ranges[2 * at :], strict=False))
            if 2 * at + 1 < len(ranges)
            else None,
        )
        for at in range(channels)
    )
    return replace(meaning, scales=scales, channels=described, dialect="imagej")


def dpi(meaning: Meaning) -> tuple[float, float] | None:
    """The resolution for a TIFF's own tags."""
    sizes = [meaning.scales.get(axis, Scale(0)) for axis in "YX"]
    down, across = (scale.size * MICROMETERS.get(scale.unit or "", 0) for scale in sizes)
    return (INCH / down, INCH / across) if down > 0 and across > 0 else meaning.dpi


def ome_description(
    meaning: Meaning, dtype: np.dtype[Any], axes: str, shape: tuple[int, ...]
) -> bytes:
    """`axes` are OME's: S for the samples of a pixel. `meaning.scales` follows them."""
    lengths = dict(zip(axes, shape, strict=True))
    planes = int(np.prod([size for name, size in lengths.items() if name not in "YXS"]))
    fields: dict[str, Any] = {}
    for axis, scale in meaning.scales.items():
        if axis in OME_SIZES and scale.unit in UNITS:
            fields[OME_SIZES[axis]] = scale.size
            fields[f"{OME_SIZES[axis]}Unit"] = symbol = UNITS[scale.unit][0]
            if scale.origin and axis in "YX":
                where = {f"Position{axis}": scale.origin, f"Position{axis}Unit": symbol}
                fields["Plane"] = [fields.get("Plane", [{}])[0] | where] * planes
    if meaning.channels and "S" not in axes:
        fields["Channel"] = [_ome_channel(channel) for channel in meaning.channels]
    # The default identifier would hold this machine's network address.
    document = tifffile.OmeXml(Creator="haloband", UUID=str(uuid.uuid4()))
    stored = (planes, 1, 1, lengths["Y"], lengths["X"], lengths.get("S", 1))
    document.addimage(dtype, shape, stored, axes=axes, **fields)
    return document.tostring(declaration=True).encode()


def _ome_channel(channel: Channel) -> dict[str, Any]:
    fields: dict[str, Any] = {k: v for k, v in channel.notes.items() if k in OME_NOTES}
    if channel.name:
        fields["Name"] = channel.name
    if channel.color:
        fields["Color"] = int.from_bytes(bytes.fromhex(f"{channel.color}FF"), signed=True)
    return fields


def imagej_description(
    meaning: Meaning, axes: str, shape: tuple[int, ...]
) -> tuple[bytes, list[Tag]]:
    """The description and the tags that go with it. The pixel size is in the resolution tags."""
    fields: dict[str, Any] = {}
    names = {"X": "unit", "Y": "yunit", "Z": "zunit", "T": "tunit"}
    for axis, scale in meaning.scales.items():
        if axis in names and scale.unit:
            spellings = (*UNITS.get(scale.unit, ()), scale.unit)
            fields[names[axis]] = next(each for each in spellings if each.isascii())
        if axis in "ZT":
            fields["spacing" if axis == "Z" else "finterval"] = scale.size
        elif axis in "YX" and scale.origin:
            fields[f"{axis.lower()}origin"] = -scale.origin / scale.size
    channels = meaning.channels if "S" not in axes else ()
    extras: dict[str, Any] = {}
    planes = int(np.prod(shape[: axes.index("Y")]))
    if any(channel.name for channel in channels):
        extras["Labels"] = [channel.name or "" for channel in channels] * (planes // len(channels))
    if channels and all(channel.color for channel in channels):
        tints = (list(bytes.fromhex(channel.color or "")) for channel in channels)
        extras["LUTs"] = [np.linspace(0, tint, 256).round().astype(np.uint8).T for tint in tints]
        fields["mode"] = "composite"
    windows = [channel.window for channel in channels if channel.window]
    if channels and len(windows) == len(channels):
        extras["Ranges"] = [window[end] for window in windows for end in ("start", "end")]
        fields["min"], fields["max"] = extras["Ranges"][:2]
    text = tifffile.imagej_description(shape, axes=axes, rgb="S" in axes, **fields)
    return text.encode(), list(tifffile.imagej_metadata_tag(extras, "<"))
