"""Choosing an image in a TIFF file, and saying how its samples are to be understood."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from fractions import Fraction
from typing import Any, cast

import numpy as np
from tifffile import FILETYPE, PHOTOMETRIC, PLANARCONFIG, TiffFile, TiffPage, TiffPageSeries

from haloband.planner.image import Array, Image
from haloband.planner.options import Options
from haloband.planner.recipe import marker
from haloband.planner.signal import Grid
from haloband.workers.formats.places import Blob, Place
from haloband.workers.formats.raw import open_raw
from haloband.workers.formats.stored import Index, Stored, choose, distinct
from haloband.workers.formats.tiff import dialects, tags
from haloband.workers.formats.tiff.log import watching_for_damage
from haloband.workers.formats.tiff.segments import JPEG_CODECS, Page, Segments


def open_image(place: Place, options: Options, stack: ExitStack) -> Stored:
    blob = stack.enter_context(closing(place.open()))
    with watching_for_damage():
        # These settings keep tifffile from opening other files that this one names.
        flags: dict[str, Any] = {"_multifile": False, "is_mmstack": False, "is_ndtiff": False}
        file = stack.enter_context(TiffFile(blob.stream, name=place.name, **flags))
        images = [series for series in file.series if not _is_mask(series)]
        if not images:
            raise ValueError("it holds no image")
        if options.series is None and dialects.names_other_files(file):
            raise ValueError(
                "it is one of several files that make up an OME-TIFF image: "
                "set series to 0 to read this file's own planes"
            )
        number = choose("series", options.series, [series.name for series in images])
        series = images[number]
        level = choose("level", options.level, [""] * len(series.levels))
        stored = _interpreted(file, blob, number, series, series.levels[level])
    contents = (
        f"series {count} level {depth}: {each.shape} {each.dtype} {image.name}".rstrip()
        for count, image in enumerate(images)
        for depth, each in enumerate(image.levels)
    )
    name = f"series {number}, level {level}"
    return replace(stored, name=name, contents=tuple(contents), others=len(images) > 1)


def _is_mask(series: TiffPageSeries) -> bool:
    return bool(series.keyframe.subfiletype & FILETYPE.MASK)


def _open_series(blob: Blob, series: TiffPageSeries, nodata: float | None = None) -> Stored:
    key, shape = series.keyframe, series.shape
    if series.transform is not None:
        raise ValueError(f"its {series.kind} samples are not supported: save it as plain TIFF")
    if series.dataoffset is not None and series.dtype != bool and not key.is_tiled:
        return open_raw(
            blob, series.dataoffset, shape, series.dtype.newbyteorder(key.parent.byteorder)
        )
    pages = list(series)
    if None in pages:
        raise ValueError("pages that its header lists are missing, so it is truncated or corrupt")
    fill = marker(Image((1, 1), "YX", series.dtype, nodata))
    if nodata != nodata and series.dtype.kind in "fc":
        fill = nodata
    return Segments(blob, cast(list[Page], pages), shape, fill).stored()


def _interpreted(
    file: TiffFile, blob: Blob, number: int, full: TiffPageSeries, series: TiffPageSeries
) -> Stored:
    first, key = full.keyframe, series.keyframe
    nodata = tags.read_nodata(first)
    stored = _open_series(blob, series, nodata)
    axes = _axes(series)
    channels = series.shape[axes.index("C")] if "C" in axes else 1
    meaning, scaling = tags.read_meaning(first, channels)
    meaning = dialects.read_meaning(file, number, meaning, channels)
    rows = Grid(spacing=Fraction(first.imagelength, key.imagelength))
    meaning = meaning.resampled(rows, Grid(spacing=Fraction(first.imagewidth, key.imagewidth)))
    # In microscopy a palette only tints intensities for display.
    palette = None if meaning.dialect else _palette(key)
    color = _color(key, palette)
    extras = [] if key.samplesperpixel != channels else list(key.extrasamples)
    kind = next((kind for kind in extras if kind in (1, 2)), None)
    meaning = replace(
        meaning,
        color=color,
        alpha=channels - len(extras) + extras.index(kind) if kind else None,
        premultiplied=kind == 1,
        channels=() if palette is not None else meaning.channels,
    )
    white = None
    if key.photometric == PHOTOMETRIC.MINISWHITE and 262 in key.tags:
        if stored.dtype.kind not in "bu" or kind:
            raise ValueError("min-is-white is only defined for unsigned samples without alpha")
        white = 2**key.bitspersample - 1
    orientation = first.tags.valueof(274)
    return replace(
        stored,
        axes=None if _is_unclear(series) else axes,
        meaning=meaning,
        nodata=nodata,
        nan_is_missing=meaning.geo is not None,
        mask=_mask(file, blob, series),
        white=white,
        palette=palette,
        scaling=scaling,
        # A place on the ground refers to rows as they are stored.
        orientation=int(orientation) if orientation in range(1, 9) and not meaning.geo else 1,
    )


def _axes(series: TiffPageSeries) -> str:
    axes = series.axes.upper()
    if "S" in axes and ("C" not in axes or series.shape[axes.index("S")] > 1):
        axes = axes.replace("C", "Q").replace("S", "C")
    return distinct(axes)


def _is_unclear(series: TiffPageSeries) -> bool:
    """tifffile saves an unnamed array of (rows, columns, channels) as pages that are rows."""
    unnamed = series.kind == "shaped" and series.axes.endswith("QYX")
    return unnamed and series.shape[-1] < min(series.shape[-3:-1])


def _palette(key: TiffPage) -> Array | None:
    if key.photometric != PHOTOMETRIC.PALETTE or key.colormap is None:
        return None
    if key.samplesperpixel > 1:
        raise ValueError("a palette with extra samples is not supported: save it as RGBA")
    colors = key.colormap.T
    # Entries are 8-bit colours scaled to 16 bits, except from writers that forgot to scale.
    return np.ascontiguousarray(colors >> 8 if colors.max() > 255 else colors, np.uint8)


def _color(key: TiffPage, palette: Array | None) -> str:
    kind = key.photometric
    if kind in (PHOTOMETRIC.CIELAB, PHOTOMETRIC.LOGL, PHOTOMETRIC.LOGLUV):
        raise ValueError(f"{PHOTOMETRIC(kind).name} colours are not supported: save it as RGB")
    if palette is not None:
        return "rgb"
    if kind == PHOTOMETRIC.YCBCR and key.samplesperpixel >= 3:
        converted = key.compression in JPEG_CODECS and key.planarconfig == PLANARCONFIG.CONTIG
        return "rgb" if converted else "ycbcr"
    if kind == PHOTOMETRIC.RGB and key.samplesperpixel >= 3:
        return "rgb"
    return "cmyk" if kind == PHOTOMETRIC.SEPARATED and key.samplesperpixel >= 4 else "gray"


def _mask(file: TiffFile, blob: Blob, series: TiffPageSeries) -> Callable[[Index], Array] | None:
    size = (series.keyframe.imagelength, series.keyframe.imagewidth)
    masks = (level for each in file.series if _is_mask(each) for level in each.levels)
    mask = next((level for level in masks if level.shape == size), None)
    if mask is None:
        return None
    read = _open_series(blob, mask).read

    def missing(index: Index) -> Array:
        valid = read(tuple(index[series.axes.index(name)] for name in "YX"))
        holes: Array = valid == 0
        return holes[tuple(slice(None) if name in "YX" else None for name in series.axes)]

    return missing
