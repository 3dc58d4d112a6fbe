"""GDAL's masks: pages that are zero where samples are missing, in the image's file or beside it."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

from tifffile import FILETYPE, TiffFile, TiffPage, TiffPageSeries

from haloband.planner.image import Array
from haloband.workers.formats.places import Blob, Place
from haloband.workers.formats.stored import Index, Stored
from haloband.workers.formats.tiff.log import watching_for_damage
from haloband.workers.formats.tiff.series import axes_of, open_file, open_series


def is_mask(series: TiffPageSeries) -> bool:
    return bool(series.keyframe.subfiletype & FILETYPE.MASK)


def masked_by_pages(
    stored: Stored, axes: str, file: TiffFile, blob: Blob, full: TiffPage
) -> Stored:
    """`stored` is a level of the image whose first page is `full`."""
    levels = [level for series in file.series if is_mask(series) for level in series.levels]
    if not any(level.shape == (full.imagelength, full.imagewidth) for level in levels):
        return stored
    return _masked(stored, axes, blob, levels)


def masked_by_file(stored: Stored, axes: str, place: Place, stack: ExitStack) -> Stored:
    blob = stack.enter_context(closing(place.open()))
    with watching_for_damage():
        file = open_file(blob, place.name, stack)
        return _masked(stored, axes, blob, [level for s in file.series for level in s.levels])


def _masked(stored: Stored, axes: str, blob: Blob, levels: Sequence[TiffPageSeries]) -> Stored:
    lengths = dict(zip(axes, stored.shape, strict=True))
    for level in levels:
        own = axes_of(level)
        if level.shape == tuple(map(lengths.get, own)):
            break
    else:
        raise ValueError(
            f"its mask has no level of {lengths['Y']}x{lengths['X']} pixels; "
            "set nodata to none to read without the mask"
        )
    valid, order = open_series(blob, level), [own.index(name) for name in axes if name in own]

    def missing(index: Index) -> Array:
        holes: Array = valid.read(tuple(index[axes.index(name)] for name in own)) == 0
        return holes.transpose(order)[tuple(slice(None) if name in own else None for name in axes)]

    return replace(stored, mask=missing, scratch=stored.scratch + valid.scratch)
