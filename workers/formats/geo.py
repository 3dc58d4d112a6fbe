"""Where an image lies on the ground, in GeoTIFF's own terms so that nothing is lost in between."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from haloband.planner.signal import Grid

MODEL_TYPE, RASTER_TYPE, GEOGRAPHIC_CRS, PROJECTED_CRS = 1024, 1025, 2048, 3072
PIXEL_IS_POINT, USER_DEFINED = 2, 32767
CITATION, ASCII_TAG = 3073, 34737
WKT_PREFIX = "ESRI PE String = "
"""GDAL and ArcGIS read well-known text from a citation that starts so."""

CODED = re.compile(
    r'(PROJ|GEOG)CR?S\[.*,\s*(?:AUTHORITY|ID)\["EPSG",\s*"?(\d+)"?\]\s*\]', re.DOTALL
)
"""Well-known text that ends in the code of the whole system."""

Affine = tuple[float, float, float, float, float, float]
"""(a, b, c, d, e, f): x = a * column + b * row + c, and y = d * column + e * row + f."""


def from_geotransform(numbers: Iterable[str]) -> Affine:
    """GDAL lists each offset before its two factors."""
    c, a, b, f, d, e = map(float, numbers)
    return a, b, c, d, e, f


@dataclass(frozen=True)
class Geo:
    keys: tuple[int, ...] = ()
    doubles: tuple[float, ...] = ()
    text: str = ""
    """With `keys` and `doubles`, the coordinate reference system. Each character is a byte."""
    scale: tuple[float, ...] = ()
    tiepoints: tuple[float, ...] = ()
    matrix: tuple[float, ...] = ()
    rpc: tuple[float, ...] = ()

    @classmethod
    def from_wkt(cls, wkt: str) -> "Geo":
        coded = CODED.fullmatch(wkt.strip())
        # A datum shift may be the user's own, which the code would not carry.
        if coded and int(coded[2]) < USER_DEFINED and "TOWGS84" not in wkt:
            return cls.from_epsg(int(coded[2]), geographic=coded[1] == "GEOG")
        text = f"{WKT_PREFIX}{wkt}|".encode().decode("latin-1")
        keys = (MODEL_TYPE, 0, 1, USER_DEFINED, CITATION, ASCII_TAG, len(text), 0)
        return cls((1, 1, 0, 2, *keys), text=text)

    @classmethod
    def from_epsg(cls, code: int, *, geographic: bool | None = None) -> "Geo":
        """GeoTIFF asks which kind of system it is. Most geographic ones are numbered from 4000."""
        if geographic is None:
            geographic = 4000 <= code < 5000
        model, key = (2, GEOGRAPHIC_CRS) if geographic else (1, PROJECTED_CRS)
        return cls((1, 1, 0, 2, MODEL_TYPE, 0, 1, model, key, 0, 1, code))

    def _key(self, code: int) -> int | None:
        entries = zip(self.keys[4::4], self.keys[5::4], self.keys[7::4], strict=False)
        return next((value for key, tag, value in entries if key == code and not tag), None)

    @property
    def epsg(self) -> int | None:
        code = self._key(GEOGRAPHIC_CRS if self._key(MODEL_TYPE) == 2 else PROJECTED_CRS)
        return None if code == USER_DEFINED else code

    @property
    def wkt(self) -> str | None:
        text = self.text.partition(WKT_PREFIX)[2].partition("|")[0]
        return text.encode("latin-1", "replace").decode(errors="replace") or None

    @property
    def _centre(self) -> float:
        """How far raster coordinates start from the first pixel's corner."""
        return 0.5 * (self._key(RASTER_TYPE) == PIXEL_IS_POINT)

    @property
    def transform(self) -> Affine | None:
        """From the corners of pixels to the ground."""
        if self.scale and self.tiepoints:
            column, row, _, x, y, _ = self.tiepoints[:6]
            a, b, d, e = self.scale[0], 0.0, 0.0, -self.scale[1]
            c, f = x - a * column, y - e * row
        elif self.matrix:
            a, b, _, c, d, e, _, f = self.matrix[:8]
        else:
            return None
        return a, b, c - (a + b) * self._centre, d, e, f - (d + e) * self._centre

    def placed(self, transform: Affine) -> "Geo":
        a, b, c, d, e, f = transform
        c, f = c + (a + b) * self._centre, f + (d + e) * self._centre
        if b or d or e > 0:
            matrix = (a, b, 0, c, d, e, 0, f, *(self.matrix[8:] or (0,) * 7 + (1,)))
            return replace(self, scale=(), tiepoints=(), matrix=matrix)
        depth, height = (
            (self.scale[2], self.tiepoints[5]) if self.scale and self.tiepoints else (0, 0)
        )
        return replace(self, scale=(a, -e, depth), tiepoints=(0, 0, 0, c, f, height), matrix=())

    def tied(self, points: Sequence[float]) -> "Geo":
        """Placed by control points, whose pixels count from the first one's corner."""
        moved = np.reshape(points, (-1, 6)) - [self._centre, self._centre, 0, 0, 0, 0]
        return replace(self, scale=(), tiepoints=tuple(moved.ravel().tolist()), matrix=())

    def in_system(self, system: "Geo") -> "Geo":
        """The same coordinates, in the reference system of `system`."""
        geo = replace(system, rpc=self.rpc)
        if self.transform:
            return geo.placed(self.transform)
        corner = [self._centre, self._centre, 0, 0, 0, 0]
        return geo.tied((np.reshape(self.tiepoints, (-1, 6)) + corner).ravel().tolist())

    def resampled(self, rows: Grid, columns: Grid) -> "Geo":
        origin = np.array([columns.origin, rows.origin], float)
        spacing = np.array([columns.spacing, rows.spacing], float)
        geo = self
        if self.transform:
            linear = np.reshape(self.transform, (2, 3))
            moved = np.column_stack([linear[:, :2] * spacing, linear @ [*origin, 1]])
            geo = self.placed(tuple(moved.ravel().tolist()))
        elif self.tiepoints:
            points = np.reshape(np.array(self.tiepoints, float), (-1, 6))
            points[:, :2] = (points[:, :2] + self._centre - origin) / spacing - self._centre
            geo = replace(self, tiepoints=tuple(points.ravel().tolist()))
        if self.rpc:
            # Line and sample offsets count from the first pixel's centre; their scales follow.
            rpc = np.array(self.rpc)
            rpc[2:4] = (rpc[2:4] + 0.5 - origin[::-1]) / spacing[::-1] - 0.5
            rpc[7:9] /= spacing[::-1]
            geo = replace(geo, rpc=tuple(rpc.tolist()))
        return geo
