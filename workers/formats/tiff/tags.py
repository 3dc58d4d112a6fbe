"""Meaning to and from the tags of plain TIFF, GeoTIFF and GDAL."""

from typing import Any

import numpy as np
from tifffile import DATATYPE, RESUNIT, TiffPage

from haloband.workers.formats.gdal.items import Items, as_tag, parse_number
from haloband.workers.formats.geo import Geo
from haloband.workers.formats.meaning import Meaning

Tag = tuple[int, int, int, Any, bool]

GEO_NUMBERS = {
    "keys": (34735, DATATYPE.SHORT),
    "doubles": (34736, DATATYPE.DOUBLE),
    "scale": (33550, DATATYPE.DOUBLE),
    "tiepoints": (33922, DATATYPE.DOUBLE),
    "matrix": (34264, DATATYPE.DOUBLE),
    "rpc": (50844, DATATYPE.DOUBLE),
}
GEO_TEXT, GDAL_METADATA, GDAL_NODATA = 34737, 42112, 42113
PER_INCH = {RESUNIT.INCH: 1.0, RESUNIT.CENTIMETER: 2.54, RESUNIT.MILLIMETER: 25.4}


def read_nodata(page: TiffPage) -> float | None:
    """tifffile's own `nodata` cannot tell zero from none."""
    text = page.tags.valueof(GDAL_NODATA, "").strip()
    return parse_number(text) if text else None


def read_items(page: TiffPage) -> Items:
    return Items.from_tag(page.tags.valueof(GDAL_METADATA))


def read_meaning(page: TiffPage) -> Meaning:
    return Meaning(geo=_read_geo(page), dpi=_read_dpi(page), profile=page.iccprofile)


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
            text = meaning.geo.text.encode("latin-1", "replace")
            tags.append((GEO_TEXT, DATATYPE.ASCII, 0, text, True))
    if document := as_tag(meaning):
        tags.append((GDAL_METADATA, DATATYPE.ASCII, 0, document, True))
    return tags


def nodata_tags(nodata: float | None) -> list[Tag]:
    """For every page."""
    return [] if nodata is None else [(GDAL_NODATA, DATATYPE.ASCII, 0, repr(nodata), False)]
