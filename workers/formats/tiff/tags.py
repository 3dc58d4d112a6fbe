"""Meaning to and from the tags of plain TIFF, GeoTIFF and GDAL."""

import html
from collections.abc import Sequence
from typing import Any
from xml.etree import ElementTree

import numpy as np
from tifffile import DATATYPE, RESUNIT, TiffPage

from haloband.workers.formats.geo import Geo
from haloband.workers.formats.meaning import Channel, Meaning

Tag = tuple[int, int, int, Any, bool]
Scaling = tuple[Sequence[float], Sequence[float]]

GEO_NUMBERS = {
    "keys": (34735, DATATYPE.SHORT),
    "doubles": (34736, DATATYPE.DOUBLE),
    "scale": (33550, DATATYPE.DOUBLE),
    "tiepoints": (33922, DATATYPE.DOUBLE),
    "matrix": (34264, DATATYPE.DOUBLE),
    "rpc": (50844, DATATYPE.DOUBLE),
}
GEO_TEXT, GDAL_METADATA, GDAL_NODATA = 34737, 42112, 42113
FITS_ITEM = "FITS_HEADER"
STALE = ("STATISTICS_", "OVR_RESAMPLING", "OVERVIEW_RESAMPLING")
PER_INCH = {RESUNIT.INCH: 1.0, RESUNIT.CENTIMETER: 2.54, RESUNIT.MILLIMETER: 25.4}


def read_nodata(page: TiffPage) -> float | None:
    """tifffile's own `nodata` cannot tell zero from none."""
    text = page.tags.valueof(GDAL_NODATA, "").strip().replace(",", ".")
    if not text:
        return None
    if "#" in text:
        # As old Windows programs print what is not finite.
        return float(text.partition("1.#")[0] + ("inf" if "INF" in text else "nan"))
    return int(text) if text.lstrip("-").isdecimal() else float(text)


def read_meaning(page: TiffPage, channels: int) -> tuple[Meaning, Scaling | None]:
    notes: dict[str, str] = {}
    roles: list[dict[str, str]] = [{} for _ in range(channels)]
    items: list[dict[str, str]] = [{} for _ in range(channels)]
    document = page.tags.valueof(GDAL_METADATA)
    for item in ElementTree.fromstring(document) if document else ():
        name, sample, role = item.get("name", ""), item.get("sample"), item.get("role")
        if name.startswith(STALE) or item.get("domain") or int(sample or 0) >= channels:
            continue
        found = notes if sample is None else (roles if role else items)[int(sample)]
        # GDAL escapes a value once more than XML asks.
        found[role or name] = html.unescape(item.text or "")
    described = tuple(
        Channel(name=each.get("description"), unit=each.get("unittype"), notes=more)
        for each, more in zip(roles, items, strict=True)
    )
    factors = [float(each.get("scale", 1)) for each in roles]
    offsets = [float(each.get("offset", 0)) for each in roles]
    meaning = Meaning(
        geo=_read_geo(page),
        header=notes.pop(FITS_ITEM, None),
        dpi=_read_dpi(page),
        channels=described if any(each != Channel() for each in described) else (),
        profile=page.iccprofile,
        notes=notes,
    )
    return meaning, (factors, offsets) if set(factors) != {1} or any(offsets) else None


def _read_geo(page: TiffPage) -> Geo | None:
    numbers: dict[str, Any] = {
        name: tuple(np.ravel(page.tags.valueof(code, ())).tolist())
        for name, (code, _) in GEO_NUMBERS.items()
    }
    if not any(numbers.values()):
        return None
    text, tag = "", page.tags.get(GEO_TEXT)
    if tag is not None:
        # Keys give byte offsets into the text, which tifffile would strip and decode.
        page.parent.filehandle.seek(tag.valueoffset)
        text = page.parent.filehandle.read(tag.count).rstrip(b"\0").decode("latin-1")
    return Geo(text=text, **numbers)


def _read_dpi(page: TiffPage) -> tuple[float, float] | None:
    per_inch = PER_INCH.get(page.tags.valueof(296, RESUNIT.INCH))
    density = read_density(page)
    return (density[0] * per_inch, density[1] * per_inch) if density and per_inch else None


def read_density(page: TiffPage) -> tuple[float, float] | None:
    """Rows, then columns, in one unit of resolution."""
    down, across = (page.tags.valueof(code) for code in (283, 282))
    if not all(isinstance(ratio, tuple) and all(ratio) for ratio in (down, across)):
        return None
    return down[0] / down[1], across[0] / across[1]


def meaning_tags(meaning: Meaning) -> list[Tag]:
    """For the first page."""
    tags: list[Tag] = []
    if meaning.geo:
        for name, (code, kind) in GEO_NUMBERS.items():
            if values := getattr(meaning.geo, name):
                tags.append((code, kind, len(values), values, True))
        if meaning.geo.text:
            tags.append((GEO_TEXT, DATATYPE.ASCII, 0, meaning.geo.text.encode("latin-1"), True))
    root = ElementTree.Element("GDALMetadata")

    def add(name: str, value: str | None, **attributes: str) -> None:
        if value is not None:
            item = ElementTree.SubElement(root, "Item", {"name": name, **attributes})
            item.text = html.escape(value, quote=False)

    for name, value in {**meaning.notes, FITS_ITEM: meaning.header}.items():
        add(name, value)
    for number, channel in enumerate(meaning.channels):
        add("DESCRIPTION", channel.name, sample=str(number), role="description")
        add("UNITTYPE", channel.unit, sample=str(number), role="unittype")
        for name, value in channel.notes.items():
            add(name, value, sample=str(number))
    if len(root):
        tags.append((GDAL_METADATA, DATATYPE.ASCII, 0, ElementTree.tostring(root, "utf-8"), True))
    return tags


def nodata_tags(nodata: float | None) -> list[Tag]:
    """For every page."""
    return [] if nodata is None else [(GDAL_NODATA, DATATYPE.ASCII, 0, repr(nodata), False)]
