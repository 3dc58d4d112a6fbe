"""A series of pages as an array."""

from contextlib import ExitStack
from typing import Any, cast

from tifffile import TiffFile, TiffPageSeries

from haloband.planner.image import Image
from haloband.planner.recipe import marker
from haloband.workers.formats.places import Blob
from haloband.workers.formats.raw import open_raw
from haloband.workers.formats.stored import Stored, distinct
from haloband.workers.formats.tiff.plain import open_pages
from haloband.workers.formats.tiff.segments import Page


def open_file(blob: Blob, name: str, stack: ExitStack) -> TiffFile:
    # These settings keep tifffile from opening other files that this one names.
    flags: dict[str, Any] = {"_multifile": False, "is_mmstack": False, "is_ndtiff": False}
    return stack.enter_context(TiffFile(blob.stream, name=name, **flags))


def open_series(blob: Blob, series: TiffPageSeries, nodata: float | None = None) -> Stored:
    """Segments that were never written hold `nodata`."""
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
    return open_pages(blob, cast(list[Page], pages), shape, fill)


def axes_of(series: TiffPageSeries) -> str:
    axes = series.axes.upper()
    if "S" in axes and ("C" not in axes or series.shape[axes.index("S")] > 1):
        axes = axes.replace("C", "Q").replace("S", "C")
    return distinct(axes)
