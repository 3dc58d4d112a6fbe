"""GDAL's named items, for an image and for each of its channels."""

import html
from collections import defaultdict
from dataclasses import dataclass, field, replace
from xml.etree import ElementTree

import numpy as np

from haloband.planner.image import Array, Image
from haloband.planner.recipe import marker
from haloband.workers.formats.meaning import Channel, Meaning
from haloband.workers.formats.stored import Index, Stored, swap

FITS_HEADER = "FITS_HEADER"
NODATA_COLOR = "NODATA_VALUES"
"""A pixel is missing where all of its channels have these values."""
STALE = ("STATISTICS_", "OVR_RESAMPLING", "OVERVIEW_RESAMPLING")
DOMAIN = "IMAGERY"
"""Wavelengths and times of acquisition. Other domains describe pixels as they were stored."""


def parse_number(text: str) -> float:
    text = text.strip().replace(",", ".")
    if "#" in text:
        # As old Windows programs print what is not finite.
        return float(text.partition("1.#")[0] + ("inf" if "INF" in text else "nan"))
    return int(text) if text.lstrip("-").isdecimal() else float(text)


@dataclass
class Items:
    notes: dict[int | None, dict[str, str]] = field(default_factory=lambda: defaultdict(dict))
    """By channel; None for the image's."""
    roles: dict[tuple[int, str], str] = field(default_factory=dict)
    """What GDAL itself understands, by channel and role, such as `scale`."""

    @classmethod
    def from_tag(cls, document: str | None) -> "Items":
        items = cls()
        for item in ElementTree.fromstring(document) if document else ():
            channel = int(item.attrib["sample"]) if "sample" in item.attrib else None
            # GDAL escapes a value once more than XML asks.
            text = html.unescape(item.text or "")
            if channel is not None and "role" in item.attrib:
                items.roles[channel, item.attrib["role"]] = text
            else:
                items.note(channel, item.get("domain"), item.get("name", ""), text)
        return items

    def note(self, channel: int | None, domain: str | None, name: str, text: str) -> None:
        if domain in (None, "", DOMAIN) and not name.startswith(STALE):
            self.notes[channel][f"{domain}:{name}" if domain else name] = text

    def __or__(self, later: "Items") -> "Items":
        merged = Items(roles=self.roles | later.roles)
        for channel, notes in (*self.notes.items(), *later.notes.items()):
            merged.notes[channel] |= notes
        return merged

    def _role(self, role: str, channels: int) -> list[str | None]:
        return [self.roles.get((channel, role)) for channel in range(channels)]

    def meaning(self, meaning: Meaning, channels: int) -> Meaning:
        """`meaning` with these items."""
        shades = self._role("colorinterp", channels)
        described = tuple(
            Channel(
                name=self.roles.get((channel, "description")),
                unit=self.roles.get((channel, "unittype")),
                notes=self.notes.get(channel, {}),
                role=None if shade == "Alpha" else shade,
            )
            for channel, shade in enumerate(shades)
        )
        notes = dict(self.notes.get(None, {}))
        notes.pop(NODATA_COLOR, None)
        return replace(
            meaning,
            header=notes.pop(FITS_HEADER, None),
            channels=described if any(each != Channel() for each in described) else (),
            alpha=shades.index("Alpha") if "Alpha" in shades[1:] else meaning.alpha,
            notes=notes,
        )

    def scaling(self, channels: int) -> tuple[list[float], list[float]] | None:
        factors = [float(text or 1) for text in self._role("scale", channels)]
        offsets = [float(text or 0) for text in self._role("offset", channels)]
        return (factors, offsets) if set(factors) != {1} or any(offsets) else None

    def nodata(self, own: float | None, channels: int) -> list[float | None]:
        """Of each channel. `own` is what the file itself declares for all."""
        return [parse_number(text) if text else own for text in self._role("nodata", channels)]

    def marked(self, stored: Stored, axes: str) -> Stored:
        """`stored` with these items' nodata, which is a mask unless all channels share it."""
        axis = axes.find("C")
        count = stored.shape[axis] if axis >= 0 else 1
        values = self.nodata(stored.nodata, count)
        color = self.notes.get(None, {}).get(NODATA_COLOR, "").split()
        if as_color := len(color) == count:
            values, stored = [parse_number(text) for text in color], replace(stored, revision=1)
        if count == 1 or (not as_color and len({v if v == v else "nan" for v in values}) == 1):
            return replace(stored, nodata=values[0])
        markers = [marker(Image((1, 1), "YX", stored.dtype, value)) for value in values]

        def missing(index: Index) -> Array:
            planes = np.split(stored.read(swap(index, axis, slice(0, count))), count, axis)
            holes = np.concatenate([p == m for p, m in zip(planes, markers, strict=True)], axis)
            if as_color:
                holes = np.asarray(holes.all(axis, keepdims=True))
            else:
                holes = holes[swap((slice(None),) * len(index), axis, index[axis])]
            return holes | stored.mask(index) if stored.mask else holes

        # GDAL gives each channel its part of a colour, which alone marks nothing.
        return replace(stored, nodata=None, mask=missing, copies=2 * stored.copies + 2)


def as_tag(meaning: Meaning) -> bytes | None:
    """The document of GDAL's TIFF tag, if there is anything to say."""
    root = ElementTree.Element("GDALMetadata")

    def add(name: str, value: str | None, **attributes: str) -> None:
        if name.startswith(f"{DOMAIN}:"):
            attributes["domain"], _, name = name.partition(":")
        if value is not None:
            item = ElementTree.SubElement(root, "Item", {"name": name, **attributes})
            item.text = html.escape(value, quote=False)

    for name, value in {**meaning.notes, FITS_HEADER: meaning.header}.items():
        add(name, value)
    for number, channel in enumerate(meaning.channels):
        roles = {"description": channel.name, "unittype": channel.unit, "colorinterp": channel.role}
        for role, value in roles.items():
            add(role.upper(), value, sample=str(number), role=role)
        for name, value in channel.notes.items():
            add(name, value, sample=str(number))
    document: bytes = ElementTree.tostring(root, "utf-8")
    return document if len(root) else None
