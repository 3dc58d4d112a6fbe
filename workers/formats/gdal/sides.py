"""Reading side files.

As in GDAL, `.aux.xml` comes before an image's own tags, and they come before a world file.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import TypeVar
from xml.etree import ElementTree

from haloband.workers.formats.gdal.items import Items, parse_number
from haloband.workers.formats.gdal.names import Side, SideFiles
from haloband.workers.formats.geo import Affine, Geo, from_geotransform
from haloband.workers.formats.places import Place
from haloband.workers.formats.stored import Stored

T = TypeVar("T")

MAX_TEXT_BYTES = 64 << 20
ROLES = {
    "Description": "description",
    "UnitType": "unittype",
    "Scale": "scale",
    "Offset": "offset",
    "ColorInterp": "colorinterp",
    "NoDataValue": "nodata",
}
RPC_SCALARS = [
    f"{a}{b}" for b in ("OFF", "SCALE") for a in ("LINE", "SAMP", "LAT", "LONG", "HEIGHT")
]
RPC_POLYNOMIALS = [f"{a}{b}COEF" for a in ("LINE", "SAMP") for b in ("NUM", "DEN")]
RPC_LENGTH = 92
WKT = re.compile(r"\w+\s*\[")
NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")


@dataclass(frozen=True)
class Notes:
    """What an `.aux.xml` file says, statistics aside."""

    items: Items = field(default_factory=Items)
    crs: Geo | None = None
    transform: Affine | None = None
    tiepoints: tuple[float, ...] = ()
    rpc: tuple[float, ...] = ()


class Sides:
    def __init__(self, files: SideFiles) -> None:
        self.files = files
        self.notes = self._parsed("aux.xml", _notes) or Notes()

    def placed(self, own: Geo | None) -> Geo | None:
        """`own` is what the image's tags say."""
        geo, notes = own or Geo(), self.notes
        if notes.crs:
            geo = geo.in_system(notes.crs)
        if notes.transform:
            geo = geo.placed(notes.transform)
        elif notes.tiepoints:
            geo = geo.tied(notes.tiepoints)
        elif not (geo.transform or geo.tiepoints) and (world := self._parsed("wld", _world)):
            system = None if geo.keys else self._parsed("prj", _projection)
            geo = (geo.in_system(system) if system else geo).placed(world)
        rpc = notes.rpc or geo.rpc or self._parsed("rpb", lambda data: _rpc(data.decode("latin-1")))
        geo = replace(geo, rpc=rpc or ())
        return None if geo == Geo() else geo

    def masked(self, stored: Stored, axes: str, stack: ExitStack) -> Stored:
        """`stored` with the mask of a `.msk` file, unless it has its own."""
        if stored.mask or "msk" not in self.files:
            return stored
        from haloband.workers.formats.tiff.masks import masked_by_file

        with self._reading("msk") as place:
            return masked_by_file(stored, axes, place, stack)

    def _parsed(self, side: Side, parse: Callable[[bytes], T]) -> T | None:
        if side not in self.files:
            return None
        with self._reading(side) as place, closing(place.open()) as blob:
            if blob.size > MAX_TEXT_BYTES:
                raise ValueError(f"it is over {MAX_TEXT_BYTES >> 20}MiB")
            data = blob.stream.read().strip()
            return parse(data) if data else None

    @contextmanager
    def _reading(self, side: Side) -> Iterator[Place]:
        try:
            yield self.files[side]
        except Exception as error:
            cause = getattr(error, "strerror", None) or error
            ending = self.files[side].name.rpartition(".")[2].replace("xml", "aux.xml")
            raise ValueError(
                f"the .{ending} file beside it cannot be used ({cause}): repair or remove that"
            ) from error


def _notes(data: bytes) -> Notes:
    root, items, rpc = ElementTree.fromstring(data), Items(), ""
    bands = {int(band.attrib["band"]) - 1: band for band in root.iterfind("PAMRasterBand")}
    for channel, owner in ((None, root), *bands.items()):
        for group in owner.iterfind("Metadata"):
            for item in group.iterfind("MDI"):
                name, text = item.get("key", ""), item.text or ""
                items.note(channel, group.get("domain"), name, text)
                rpc += f"{name}: {text}\n" * (group.get("domain") == "RPC")
    for channel, band in bands.items():
        items.roles |= {(channel, ROLES[e.tag]): e.text for e in band if e.tag in ROLES and e.text}
        # The text has 15 digits, which do not tell every float from its neighbours.
        for exact in band.iterfind("NoDataValue[@le_hex_equiv]"):
            value = memoryview(bytes.fromhex(exact.attrib["le_hex_equiv"])).cast("d")[0]
            items.roles[channel, "nodata"] = repr(value)
    transform: Affine | None = None
    if given := root.findtext("GeoTransform"):
        stated = from_geotransform(given.split(","))
        # Some programs save GDAL's stand-in for no transform.
        transform = stated if stated != (1, 0, 0, 0, 1, 0) else None
    points = root.findall("GCPList/GCP")
    # A tie point also has a depth in the image, which is zero.
    names = ("Pixel", "Line", "", "X", "Y", "Z")
    systems = [
        *(each.get("Projection") for each in root.iterfind("GCPList") if not transform),
        root.findtext("SRS"),
        root.findtext(".//GeodataXform/SpatialReference/WKT"),
    ]
    system = next(filter(None, systems), None)
    return Notes(
        items,
        _system(system.strip()) if system else None,
        transform,
        tuple(float(point.get(name, 0)) for point in points for name in names),
        _rpc(rpc) if rpc else (),
    )


def _system(text: str) -> Geo:
    if code := re.fullmatch(r"EPSG:(\d+)", text, re.IGNORECASE):
        return Geo.from_epsg(int(code[1]))
    if not WKT.match(text):
        raise ValueError("its SRS is neither well-known text nor an EPSG code")
    return Geo.from_wkt(text)


def _projection(data: bytes) -> Geo | None:
    """ArcInfo's older form is passed over, as GDAL passes over all of these files."""
    text = data.decode("utf-8-sig", "replace")
    return Geo.from_wkt(text) if WKT.match(text) else None


def _world(data: bytes) -> Affine:
    numbers = data.decode("utf-8-sig").split()
    if len(numbers) < 6:
        raise ValueError("a world file has six numbers")
    a, d, b, e, x, y = map(parse_number, numbers[:6])
    # It gives the first pixel's centre.
    return a, b, x - (a + b) / 2, d, e, y - (d + e) / 2


def _rpc(text: str) -> tuple[float, ...]:
    """In the order of the TIFF tag, from `lineOffset = 1;` or `LINE_OFF: 1 pixels` and the like."""
    found: dict[str, list[float]] = defaultdict(list)
    for name, value in re.findall(r"\b(\w+) *[=:]\s*(\([^()]*\)|[^;\n]*)", text):
        plain = re.sub(r"[\d_]|(?<=OFF)SET|(?<=COEF)F", "", name.upper())
        found[plain] += map(float, NUMBER.findall(value))
    errors = [(found[name] or [-1.0])[0] for name in ("ERRBIAS", "ERRRAND")]
    model = (*errors, *(n for name in (*RPC_SCALARS, *RPC_POLYNOMIALS) for n in found[name]))
    if len(model) != RPC_LENGTH:
        raise ValueError("its sensor model lacks coefficients")
    return model
