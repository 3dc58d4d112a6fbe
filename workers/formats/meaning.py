"""What a file says of its samples beyond their values, in terms that every format shares."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from haloband.planner.recipe import Recipe
from haloband.planner.signal import Grid
from haloband.workers.formats.geo import Geo

COLORS = {"gray": 1, "rgb": 3, "ycbcr": 3, "cmyk": 4}
"""How many channels each colour model takes."""


class Scale(NamedTuple):
    """The physical size of a step along an axis."""

    size: float
    unit: str | None = None
    """As OME-Zarr spells it, such as `micrometer`."""
    origin: float = 0.0
    """Of the first sample's centre."""


@dataclass(frozen=True)
class Channel:
    name: str | None = None
    color: str | None = None
    """To show it in, as `RRGGBB`."""
    unit: str | None = None
    window: Mapping[str, float] | None = None
    """The values to show as darkest and brightest: `start` and `end`."""
    notes: Mapping[str, str] = field(default_factory=dict)
    role: str | None = None
    """GDAL's colour interpretation, such as `Blue` or `NIR`."""


@dataclass(frozen=True)
class Meaning:
    geo: Geo | None = None
    placed_beside: str | None = None
    """The address of the image, if `geo` is held only by its side files."""
    header: str | None = None
    """FITS cards, the world coordinate system among them."""
    scales: Mapping[str, Scale] = field(default_factory=dict)
    """By axis."""
    dpi: tuple[float, float] | None = None
    """Along rows, then along columns."""
    channels: tuple[Channel, ...] = ()
    """One for each channel, or none."""
    color: str | None = None
    """The model of the first channels, from `COLORS`. None if the file does not say."""
    alpha: int | None = None
    """The channel that holds opacity."""
    premultiplied: bool = False
    profile: bytes | None = None
    """An ICC colour profile."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """GDAL's named items."""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """A Zarr array's own."""
    zarr_format: int | None = None
    dialect: Literal["ome", "imagej"] | None = None
    """The convention that the source followed, and that a target follows where it can."""

    def resampled(self, rows: Grid, columns: Grid) -> "Meaning":
        """For an image whose pixels lie on these grids."""
        if rows == columns == Grid():
            return self
        scales, header = dict(self.scales), self.header
        for axis, grid in (("Y", rows), ("X", columns)):
            if axis in scales:
                size, unit, origin = scales[axis]
                centre = float(grid.origin + (grid.spacing - 1) / 2)
                scales[axis] = Scale(size * grid.spacing, unit, origin + size * centre)
        if header:
            from haloband.workers.formats.fits.header import resampled

            header = resampled(header, rows, columns)
        return replace(
            self,
            geo=self.geo and self.geo.resampled(rows, columns),
            header=header,
            scales=scales,
            dpi=self.dpi and (self.dpi[0] / rows.spacing, self.dpi[1] / columns.spacing),
        )

    def selected(self, chosen: Sequence[int]) -> "Meaning":
        """For these channels alone."""
        colors = COLORS.get(self.color or "", 0)
        whole = list(chosen[:colors]) == list(range(colors))
        has_alpha = self.alpha in chosen and len(chosen) > 1
        return replace(
            self,
            channels=self.channels and tuple(self.channels[number] for number in chosen),
            color=self.color if whole else None,
            profile=self.profile if whole else None,
            alpha=chosen.index(self.alpha) if has_alpha else None,
        )

    def after(self, recipe: Recipe) -> "Meaning":
        """What still holds for the result of `recipe`."""
        meaning = self.resampled(*recipe.grid)
        if recipe.result.channels != recipe.source.channels:
            meaning = replace(meaning, channels=(), color=None, profile=None, alpha=None)
        elif not recipe.keeps_channels:
            meaning = replace(meaning, channels=())
        if recipe.keeps_range:
            return meaning
        header = meaning.header
        if header:
            from haloband.workers.formats.fits.header import without_unit

            header = without_unit(header)
        return replace(
            meaning,
            header=header,
            channels=tuple(replace(each, unit=None, window=None) for each in meaning.channels),
            alpha=None,
            attributes={k: v for k, v in meaning.attributes.items() if k != "units"},
        )
