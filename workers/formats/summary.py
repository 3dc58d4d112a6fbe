"""What a file holds, as plain data."""

import math
from contextlib import ExitStack
from typing import Any

from haloband.planner.errors import RefusedError
from haloband.planner.options import Options
from haloband.workers.formats import table
from haloband.workers.formats.faults import explained
from haloband.workers.formats.places import Location, locate
from haloband.workers.formats.samples import interpret
from haloband.workers.formats.source import open_stored


def summarise(source: Location, options: Options) -> dict[str, Any]:
    """The image that `options` select, as a job would see it. Reads no pixels."""
    place = locate(source)
    with explained(RefusedError, "read", place), ExitStack() as stack:
        name = table.identify(place)
        stored = open_stored(name, place, options, stack)
        read = interpret(stored, None)
    meaning, geo, nodata = read.meaning, read.meaning.geo, stored.nodata
    applied = {
        "min-is-white": stored.white is not None,
        "palette": stored.palette is not None,
        "scale and offset": stored.scaling,
        "mask": stored.mask,
        f"orientation {stored.orientation}": stored.orientation != 1,
    }
    facts = {
        "format": name,
        "image": stored.name,
        "shape": list(read.shape),
        "axes": read.axes,
        "dtype": (read.dtype if stored.scaling else stored.dtype).name,
        "chunks": max(stored.chunks, default=1) > 1
        and stored.codec != "none"
        and list(read.chunks),
        "compression": stored.codec,
        "nodata": nodata if nodata is None or math.isfinite(nodata) else str(nodata),
        "applied": [what for what, present in applied.items() if present],
        "color": meaning.color,
        "alpha": meaning.alpha,
        "profile": meaning.profile and f"ICC, {len(meaning.profile)} bytes",
        "channels": any(c.name for c in meaning.channels) and [c.name for c in meaning.channels],
        "crs": geo and (f"EPSG:{geo.epsg}" if geo.epsg else geo.wkt or geo.text.split("|")[0]),
        "transform": geo and geo.transform,
        "scales": {
            axis: f"{size:g} {unit or ''}".strip()
            for axis, (size, unit, _) in meaning.scales.items()
        },
        "dpi": meaning.dpi,
        "contents": len(stored.contents) > 1 and stored.contents,
    }
    return {name: fact for name, fact in facts.items() if fact or type(fact) in (int, float)}
