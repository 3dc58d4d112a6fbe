"""Choosing an image in a TIFF file, and saying how its samples are to be understood."""

from contextlib import ExitStack, closing
from dataclasses import replace
from fractions import Fraction

import numpy as np
from tifffile import PHOTOMETRIC, PLANARCONFIG, TiffPage, TiffPageSeries

from haloband.planner.image import Array
from haloband.planner.options import Options
from haloband.planner.signal import Grid
from haloband.workers.formats.gdal.items import Items
from haloband.workers.formats.gdal.names import SideFiles
from haloband.workers.formats.gdal.sides import Sides
from haloband.workers.formats.meaning import Meaning
from haloband.workers.formats.places import Blob, Place
from haloband.workers.formats.stored import Stored, choose
from haloband.workers.formats.tiff import dialects, tags
from haloband.workers.formats.tiff.log import watching_for_damage
from haloband.workers.formats.tiff.masks import is_mask, masked_by_pages
from haloband.workers.formats.tiff.segments import JPEG_CODECS
from haloband.workers.formats.tiff.series import axes_of, open_file, open_series


def open_image(place: Place, options: Options, stack: ExitStack, beside: SideFiles) -> Stored:
    blob = stack.enter_context(closing(place.open()))
    with watching_for_damage():
        file = open_file(blob, place.name, stack)
        images = [series for series in file.series if not is_mask(series)]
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
        chosen, sides = series.levels[level], Sides({} if number else beside)
        items = tags.read_items(series.keyframe) | sides.notes.items
        meaning = tags.read_meaning(series.keyframe)
        meaning = replace(meaning, geo=sides.placed(meaning.geo))
        stored, axes = _interpreted(blob, number, series, chosen, meaning, items), axes_of(chosen)
        if options.nodata != "none":
            stored = masked_by_pages(stored, axes, file, blob, series.keyframe)
            stored = items.marked(sides.masked(stored, axes, stack), axes)
    contents = (
        f"series {count} level {depth}: {each.shape} {each.dtype} {image.name}".rstrip()
        for count, image in enumerate(images)
        for depth, each in enumerate(image.levels)
    )
    name = f"series {number}, level {level}"
    return replace(stored, name=name, contents=tuple(contents), others=len(images) > 1)


def _interpreted(
    blob: Blob,
    number: int,
    full: TiffPageSeries,
    series: TiffPageSeries,
    meaning: Meaning,
    items: Items,
) -> Stored:
    first, key, axes = full.keyframe, series.keyframe, axes_of(series)
    channels = series.shape[axes.index("C")] if "C" in axes else 1
    nodata = tags.read_nodata(first)
    stored = open_series(blob, series, items.nodata(nodata, 1)[0])
    meaning = dialects.read_meaning(
        first.parent, number, items.meaning(meaning, channels), channels
    )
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
        alpha=channels - len(extras) + extras.index(kind) if kind else meaning.alpha,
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
        white=white,
        palette=palette,
        scaling=items.scaling(channels),
        # A place on the ground refers to rows as they are stored.
        orientation=int(orientation) if orientation in range(1, 9) and not meaning.geo else 1,
    )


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
