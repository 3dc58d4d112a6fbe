"""The formats. Each loads when first used."""

import importlib
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import Any

from haloband.planner.errors import RefusedError
from haloband.planner.options import Options
from haloband.workers.formats.gdal.names import SideFiles, side_files
from haloband.workers.formats.places import Place, missing_extra
from haloband.workers.formats.stored import Stored
from haloband.workers.formats.target import FileTarget, Request


@dataclass(frozen=True)
class Format:
    module: str
    """Has `open_image` and `make_target`."""
    suffixes: tuple[str, ...] = ()
    signatures: tuple[bytes, ...] = ()
    selectors: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    """The target's options that it takes, beside `compression`."""
    extra: str = ""
    integers_only: bool = False
    sides: bool = False
    """Whether GDAL's side files are read. `open_image` then takes them last."""

    def _load(self) -> Any:
        try:
            return importlib.import_module(f"haloband.workers.formats.{self.module}")
        except ModuleNotFoundError:
            if self.extra:
                raise missing_extra(self.extra, f"{self.module.upper()} files") from None
            raise

    def side_files(self, place: Place) -> SideFiles:
        return side_files(place) if self.sides else {}

    def open(self, place: Place, options: Options, stack: ExitStack, sides: SideFiles) -> Stored:
        stored: Stored = self._load().open_image(place, options, stack, *[sides] * self.sides)
        return stored

    def target(self, request: Request) -> FileTarget:
        target: FileTarget = self._load().make_target(request)
        return target


TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
FITS_STARTS = (b"SIMPLE", b"\x1f\x8b")
"""Plain, and gzipped."""
PYRAMIDS = ("series", "level")
TILED = ("chunks", "pyramid")
SHARDED = (*TILED, "shards")

FORMATS = {
    "npy": Format("npy", (".npy",), (b"\x93NUMPY",)),
    "tiff": Format("tiff", (".tif", ".tiff", ".btf"), TIFF_SIGNATURES, PYRAMIDS, TILED, sides=True),
    "cog": Format("tiff", (".cog", ".cog.tif", ".cog.tiff"), options=TILED),
    "ome-tiff": Format("tiff", (".ome.tif", ".ome.tiff", ".ome.btf"), options=TILED),
    "imagej": Format("tiff"),
    "zarr": Format("zarr", (".zarr",), (b"PK\3\4",), PYRAMIDS, SHARDED),
    "zarr2": Format("zarr", options=TILED),
    "zarr3": Format("zarr", options=SHARDED),
    "ome-zarr": Format("zarr", (".ome.zarr",), options=SHARDED),
    "fits": Format("fits", (".fits", ".fit", ".fts", ".fz"), FITS_STARTS, ("hdu",), extra="fits"),
    "png": Format("png", (".png",), (b"\x89PNG",), integers_only=True, sides=True),
    "jpeg": Format("jpeg", (".jpg", ".jpeg"), (b"\xff\xd8\xff",), integers_only=True, sides=True),
}
SUFFIXES = {suffix: name for name, known in FORMATS.items() for suffix in known.suffixes}
ALIASES = {"tif": "tiff", "geotiff": "tiff", "jpg": "jpeg"}


def identify(place: Place) -> str:
    """The format of a source, from its first bytes: names are often wrong, or missing."""
    if not place.is_file():
        if place.is_folder():
            return "zarr"
        raise ValueError("it is not a regular file" if place.exists() else "there is no such file")
    with closing(place.open()) as blob:
        start = blob.stream.read(8)
    for name, known in FORMATS.items():
        if start.startswith(known.signatures):
            return name
    readable = ", ".join(name for name, known in FORMATS.items() if known.signatures)
    raise ValueError(
        f"it is not an image in a known format ({readable})" if start else "it is empty"
    )


def sides_read(place: Place) -> SideFiles:
    """The side files that are read with the source at `place`; none if that is no image."""
    found = side_files(place)
    with suppress(ValueError):
        if found and FORMATS[identify(place)].sides:
            return found
    return {}


def suffix_of(place: Place) -> str | None:
    """The longest ending of its name that some format has."""
    return max(filter(place.name.lower().endswith, SUFFIXES), key=len, default=None)


def target_format(place: Place, options: Options) -> str:
    """The format that `options` name, or else the one whose suffix is the longest match."""
    name = options.format and ALIASES.get(options.format, options.format)
    if name is None:
        suffix = suffix_of(place)
        if not suffix:
            raise RefusedError(
                f"cannot tell a format from the name {place.name!r}: "
                "end it in .tif, .zarr, .npy, .fits, .png or .jpg, or set format"
            )
        name = SUFFIXES[suffix]
    if name not in FORMATS:
        raise RefusedError(f"unknown format {name!r}: use one of {', '.join(FORMATS)}")
    for option in SHARDED:
        if getattr(options, option) and option not in FORMATS[name].options:
            able = ", ".join(other for other, known in FORMATS.items() if option in known.options)
            raise RefusedError(f"{option} does not apply to {name}: leave it out, or write {able}")
    return name
