"""Which kind of TIFF a result becomes, and the header that says so."""

import io
import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from tifffile import COMPRESSION, FILETYPE, TiffFile, TiffPage, TiffWriter

from haloband.planner.image import Image
from haloband.workers.formats.meaning import COLORS, Meaning
from haloband.workers.formats.stored import microscopy_axes, shape_in
from haloband.workers.formats.target import Request
from haloband.workers.formats.tiff import dialects, tags

CODECS = {
    "deflate": (COMPRESSION.ADOBE_DEFLATE, range(1, 13)),
    "zstd": (COMPRESSION.ZSTD, range(1, 23)),
    "lzw": (COMPRESSION.LZW, range(0)),
    "lzma": (COMPRESSION.LZMA, range(1, 10)),
    "packbits": (COMPRESSION.PACKBITS, range(0)),
    "none": (COMPRESSION.NONE, range(0)),
}
IMAGEJ_CODECS = ("deflate", "lzw", "packbits", "none")
IMAGEJ_TYPES = ("uint8", "uint16", "int16", "float32")
OME_TYPES = (*IMAGEJ_TYPES, "bool", "int8", "uint32", "int32", "float64", "complex64", "complex128")
PHOTOMETRICS = {"gray": "minisblack", "rgb": "rgb", "ycbcr": "ycbcr", "cmyk": "separated"}
TILE = (256, 256)
STRIP_BYTES = 256 << 10
MAX_SAMPLES = 65535
COG_NOTE = (
    b"LAYOUT=IFDS_BEFORE_DATA\nBLOCK_ORDER=ROW_MAJOR\nBLOCK_LEADER=SIZE_AS_UINT4\n"
    b"BLOCK_TRAILER=LAST_4_BYTES_REPEATED\nKNOWN_INCOMPATIBLE_EDITION=NO\n "
)
"""What GDAL looks for, before the first page, to call a file cloud-optimised."""


@dataclass(frozen=True)
class Layout:
    kind: str
    """`tiff`, `cog`, `ome-tiff` or `imagej`."""
    meaning: Meaning
    levels: Sequence[Image]
    axes: str
    color: str
    chunk: tuple[int, int]
    compression: COMPRESSION
    level: int | None
    predictor: int

    @property
    def interleaved(self) -> bool:
        return self.axes[-1] == "C"

    @property
    def planar(self) -> bool:
        """Whether channels are planes of one page. In microscopy, each is a page."""
        return self.levels[0].channels > 1 and not self.interleaved and self.kind in ("tiff", "cog")

    @property
    def chained(self) -> bool:
        """Whether overviews are later pages, where GDAL looks, rather than children of a page."""
        return self.kind in ("tiff", "cog") and self.levels[0].frames == 1

    @property
    def framed(self) -> bool:
        """Whether each tile has GDAL's leader and trailer."""
        return self.kind == "cog" and not self.planar

    def shape(self, level: int) -> tuple[int, ...]:
        return shape_in(self.levels[level], self.axes)

    def grid(self, level: int) -> tuple[int, ...]:
        """How many segments lie along each axis."""
        steps = {"Y": self.chunk[0], "X": self.chunk[1]}
        sizes = zip(self.axes.removesuffix("C"), self.shape(level), strict=False)
        return tuple(-(-size // steps.get(name, 1)) for name, size in sizes)

    def header(self, *, big: bool) -> bytes:
        """Every page, with no pixels."""
        buffer = io.BytesIO()
        with TiffWriter(buffer, bigtiff=big, byteorder="<", ome=False, shaped=False) as writer:
            if self.framed:
                size = b"GDAL_STRUCTURAL_METADATA_SIZE=%06d bytes\n" % len(COG_NOTE)
                writer.filehandle.write(size + COG_NOTE)
            for level in range(len(self.levels)):
                empty = itertools.repeat(b"", math.prod(self.grid(level)))
                writer.write(empty, **(self._page(level) | self._description(level)))
        return buffer.getvalue()

    def pages(self, file: TiffFile, level: int) -> list[TiffPage]:
        if self.chained:
            return [file.pages[level].aspage()]
        pages = [page.aspage() for page in file.pages]
        return [cast(Any, page.pages)[level - 1].aspage() for page in pages] if level else pages

    def _page(self, level: int) -> dict[str, Any]:
        image, meaning = self.levels[level], self.meaning
        samples = image.channels if self.interleaved or self.planar else 1
        alpha = 1 if meaning.premultiplied else 2
        extras = [alpha * (n == meaning.alpha) for n in range(COLORS[self.color], samples)]
        plane = [image.height, image.width]
        if samples > 1:
            plane.insert(2 * self.interleaved, samples)
        pages = image.frames * image.channels // samples
        children = 0 if level or self.chained else len(self.levels) - 1
        striped = self.kind == "imagej"
        return {
            "shape": (pages, *plane),
            "dtype": image.dtype,
            "photometric": PHOTOMETRICS[self.color],
            "planarconfig": None if samples == 1 else "separate" if self.planar else "contig",
            "extrasamples": extras or None,
            "tile": None if striped else self.chunk,
            "rowsperstrip": self.chunk[0] if striped else None,
            # tifffile takes empty segments only if they are compressed. The tag is set afterwards.
            "compression": COMPRESSION.ADOBE_DEFLATE,
            "predictor": self.predictor if self.predictor > 1 else None,
            "subfiletype": FILETYPE.REDUCEDIMAGE if level else None,
            "subifds": children or None,
            "software": "haloband",
            "metadata": None,
            "extratags": tags.nodata_tags(image.nodata),
        }

    def _description(self, level: int) -> dict[str, Any]:
        image, meaning, shape = self.levels[level], self.meaning, self.shape(level)
        found: dict[str, Any] = {}
        if self.kind == "tiff" and (
            not self.chained or (len(self.levels) == 1 and 1 in shape and len(shape) > 2)
        ):
            found["description"] = json.dumps({"shape": shape, "axes": self.axes})
        if level:
            return found
        extras = tags.meaning_tags(meaning) + tags.nodata_tags(image.nodata)
        dpi = dialects.dpi(meaning)
        if dpi and min(dpi) > 1e-6 and max(dpi) < 1 << 31:
            found |= {"resolution": dpi[::-1], "resolutionunit": "inch"}
        if self.kind in ("ome-tiff", "imagej"):
            names = microscopy_axes(image) | ({"C": "S"} if self.interleaved else {})
            axes = "".join(names[name] for name in self.axes)
            if self.kind == "ome-tiff":
                found["description"] = dialects.ome_description(meaning, image.dtype, axes, shape)
            else:
                found["description"], more = dialects.imagej_description(meaning, axes, shape)
                extras += more
                if {"X", "Y"} <= set(meaning.scales):
                    density = tuple(1 / meaning.scales[axis].size for axis in "XY")
                    found |= {"resolution": density, "resolutionunit": "none"}
        return found | {"extratags": extras, "iccprofile": meaning.profile}


def choose_layout(request: Request) -> Layout:
    image, meaning = request.image, request.meaning
    color = meaning.color or ("rgb" if image.interleaved and image.channels in (3, 4) else "gray")
    kind = request.format if request.format != "tiff" else _inherited_kind(request, color)
    codecs = IMAGEJ_CODECS if kind == "imagej" else CODECS
    codec, level = request.codec({name: CODECS[name][1] for name in codecs})
    if kind in ("tiff", "cog"):
        if kind == "cog" and image.frames > 1:
            raise request.refusal(
                f"it holds one frame and the result has {image.frames}; write TIFF"
            )
        if image.channels > MAX_SAMPLES:
            raise request.refusal(f"it holds up to {MAX_SAMPLES} channels; write Zarr")
        batch = "".join(name for name in image.axes if name not in "CYX")
        last = image.axes.find("C") > image.axes.index("X")
        axes = batch + ("YXC" if last else "CYX" if "C" in image.axes else "YX")
    else:
        request.require_dtype(IMAGEJ_TYPES if kind == "imagej" else OME_TYPES)
        names = microscopy_axes(image)
        if not names:
            raise request.refusal("it holds two axes beside C, Y and X; write TIFF or Zarr")
        packed = color == "rgb" and (kind != "imagej" or _is_imagej_rgb(image))
        color = "rgb" if packed else "gray"
        order = "TZYXC" if packed else "TZCYX"
        kept = [name for name in image.axes if name in names]
        if kind == "imagej" or packed or "".join(kept[-2:]) != "YX":
            kept.sort(key=lambda name: order.index(names[name]))
        axes = "".join(kept)
    if kind == "imagej":
        rows = STRIP_BYTES // (image.width * image.dtype.itemsize * image.channels)
        chunk = (min(max(rows, 1), image.height), image.width)
    else:
        chunk = request.chunk(TILE, multiple=16)
    predictor = 1
    if codec not in ("none", "packbits"):
        # ImageJ knows no predictor for floats, and libtiff none for wide integers.
        integers = image.dtype.kind in "iu" and image.dtype.itemsize <= 4
        predictor = 2 if integers else 3 if image.dtype.kind == "f" and kind != "imagej" else 1
    levels = request.levels(wanted=request.options.pyramid or kind == "cog")
    return Layout(kind, meaning, levels, axes, color, chunk, CODECS[codec][0], level, predictor)


def _is_imagej_rgb(image: Image) -> bool:
    return image.channels == 3 and image.dtype == np.uint8


def _inherited_kind(request: Request, color: str) -> str:
    """The source's convention where it can hold the result, and else the nearest that can."""
    image, options, dialect = request.image, request.options, request.meaning.dialect
    if not dialect or not microscopy_axes(image) or image.dtype.name not in OME_TYPES:
        return "tiff"
    codec = (options.compression or "deflate").partition(":")[0]
    plain = not options.pyramid and not options.chunks and codec in IMAGEJ_CODECS
    fits = image.dtype.name in IMAGEJ_TYPES and (color != "rgb" or _is_imagej_rgb(image))
    # ImageJ reads no BigTIFF.
    small = image.nbytes < 3 << 30
    return "imagej" if dialect == "imagej" and plain and fits and small else "ome-tiff"
