"""Meaning to and from the attributes of a plain array, as xarray and GeoZarr write them."""

import base64
import dataclasses
import math
import struct
from collections.abc import Mapping
from typing import Any

from haloband.workers.formats.geo import Geo
from haloband.workers.formats.meaning import Channel, Meaning

OWN = "haloband"
"""Holds what no convention has a place for."""
NODATA = ("nodata", "_FillValue", "missing_value")
CONSUMED = {
    *(
        OWN,
        *NODATA,
        "scale_factor",
        "add_offset",
        "_Unsigned",
        "dtype",
        "_ARRAY_DIMENSIONS",
        "_CRS",
    ),
    *("actual_range", "valid_range", "valid_min", "valid_max", "coordinates", "grid_mapping"),
}
"""These are written afresh, no longer hold, or name arrays that a result does not have."""


def read_nodata(attributes: Mapping[str, Any]) -> float | None:
    """An array's `fill_value` only says what unwritten chunks hold."""
    value = next((attributes[name] for name in NODATA if attributes.get(name) is not None), None)
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    if isinstance(value, str) and value.endswith("="):
        # As xarray writes a float in version 3.
        return float(struct.unpack("<d", base64.b64decode(value))[0])
    return value if value is None or isinstance(value, int) else float(value)


def read_scaling(attributes: Mapping[str, Any]) -> tuple[list[float], list[float]] | None:
    factor, offset = attributes.get("scale_factor", 1), attributes.get("add_offset", 0)
    return None if (factor, offset) == (1, 0) else ([float(factor)], [float(offset)])


def read_meaning(attributes: Mapping[str, Any]) -> Meaning:
    own = attributes.get(OWN, {})
    geo = None
    if "geotiff" in own:
        fields = {k: v if isinstance(v, str) else tuple(v) for k, v in own["geotiff"].items()}
        geo = Geo(**fields)  # type: ignore[arg-type]
    elif wkt := attributes.get("proj:wkt2") or attributes.get("_CRS", {}).get("wkt"):
        geo = Geo.from_wkt(wkt)
    elif code := attributes.get("proj:code", "").upper().partition("EPSG:")[2]:
        geo = Geo.from_epsg(int(code))
    if "spatial:transform" in attributes:
        geo = (geo or Geo()).placed(tuple(attributes["spatial:transform"][:6]))
    return Meaning(
        geo=geo,
        header=own.get("fits_header"),
        dpi=own.get("dpi") and tuple(own["dpi"]),
        channels=tuple(Channel(**channel) for channel in own.get("channels", ())),
        color=own.get("color"),
        alpha=own.get("alpha"),
        premultiplied=own.get("premultiplied", False),
        profile=own.get("profile") and base64.b64decode(own["profile"]),
        notes=own.get("notes", {}),
        attributes={
            name: value
            for name, value in attributes.items()
            if name not in CONSUMED and not name.startswith(("spatial:", "proj:", "STATISTICS_"))
        },
    )


def write_attributes(meaning: Meaning, nodata: float | None, *, first: bool) -> dict[str, Any]:
    """Overviews, which are not `first`, say only what is missing."""
    found: dict[str, Any] = {}
    if nodata is not None:
        found["nodata"] = "NaN" if math.isnan(nodata) else nodata
    if not first:
        return found
    geo = meaning.geo
    if geo and geo.transform:
        found["spatial:transform"] = geo.transform
    if geo and geo.epsg:
        found["proj:code"] = f"EPSG:{geo.epsg}"
        found["_CRS"] = {"url": f"http://www.opengis.net/def/crs/EPSG/0/{geo.epsg}"}
    elif geo and geo.wkt:
        found["_CRS"] = {"wkt": geo.wkt}
    own: dict[str, Any] = {
        "geotiff": geo and dataclasses.asdict(geo),
        "fits_header": meaning.header,
        "dpi": meaning.dpi,
        "channels": not meaning.dialect and [dataclasses.asdict(c) for c in meaning.channels],
        "color": meaning.color != "gray" and meaning.color,
        "premultiplied": meaning.premultiplied,
        "profile": meaning.profile and base64.b64encode(meaning.profile).decode(),
        "notes": meaning.notes,
    }
    kept = {name: value for name, value in own.items() if value}
    kept |= {} if meaning.alpha is None else {"alpha": meaning.alpha}
    return {**meaning.attributes, **found, **({OWN: kept} if kept else {})}
