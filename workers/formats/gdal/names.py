"""The names of an image's side files."""

from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Literal

from haloband.workers.formats.places import Place

Side = Literal["aux.xml", "msk", "wld", "prj", "rpb"]
"""GDAL's notes, a mask, a world file and its reference system, and a sensor model."""
SideFiles = Mapping[Side, Place]
PRIVATE = (".aux.xml", ".ovr", ".msk", ".msk.ovr")
"""These follow an image's whole name, so they describe no other image."""


def side_names(image: str) -> dict[Side, list[str]]:
    """What each side file of an image may be called, most preferred first."""
    path = PurePosixPath(image)
    stem, ending = path.stem, path.suffix[1:].lower()
    worlds = [f".{ending[0]}{ending[-1]}w", f".{ending}w"] if len(ending) > 1 else []

    def either_case(*endings: str) -> list[str]:
        names = (stem + each for ending in endings for each in (ending, ending.upper()))
        return [name for name in names if name.lower() != image.lower()]

    return {
        "aux.xml": [f"{image}.aux.xml"],
        "msk": [f"{image}.msk"],
        "wld": either_case(*worlds, ".wld"),
        "prj": either_case(".prj"),
        "rpb": either_case(".rpb", "_rpc.txt"),
    }


def attendants(image: str) -> set[str]:
    """The names of all that GDAL and its kin may keep beside an image."""
    sides = (name for names in side_names(image).values() for name in names)
    return {*sides, *(image + ending for ending in PRIVATE)}


def side_files(image: Place) -> dict[Side, Place]:
    """Those that exist. For a link, those beside it come before those beside the file."""
    found: dict[Side, Place] = {}
    for alias in reversed(image.aliases()):
        sides = {name: side for side, names in side_names(alias.name).items() for name in names}
        found |= {sides[name]: alias.sibling(name) for name in reversed(alias.beside(list(sides)))}
    return found


def remove_private(image: Place) -> None:
    """GDAL would apply an earlier image's overviews, mask and notes to the one now at `image`."""
    for alias in image.aliases():
        for name in alias.beside([alias.name + ending for ending in PRIVATE]):
            alias.sibling(name).remove()
