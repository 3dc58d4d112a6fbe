"""What PNG and JPEG share: one frame, decoded whole and encoded last."""

import math
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from PIL import Image as Pillow

from haloband.planner.image import Array
from haloband.planner.options import Options
from haloband.workers.formats.gdal.names import SideFiles, side_files
from haloband.workers.formats.gdal.sides import Sides
from haloband.workers.formats.meaning import Meaning
from haloband.workers.formats.places import Blob, Place
from haloband.workers.formats.raw import RawTarget
from haloband.workers.formats.stored import Stored
from haloband.workers.formats.target import Request

ORIENTATION = 0x0112
BEST_RATIO = 8 * 1032
"""Pixels for each byte of a file: Deflate's limit at one bit a pixel, which JPEG cannot reach."""


def open_photo(
    blob: Blob,
    photo: Pillow.Image,
    color: str,
    channels: int,
    dtype: np.dtype[Any],
    decode: Callable[[], Array],
) -> Stored:
    """`photo` has read the header, and `decode` gives its pixels."""
    shape = (photo.height, photo.width, channels)[: 2 + (channels > 1)]
    if photo.height * photo.width > BEST_RATIO * blob.size:
        raise ValueError(f"{blob.size} bytes cannot hold its shape of {shape}, so it is corrupt")
    exif = Pillow.Exif()
    exif.load(photo.info.get("exif", b""))
    orientation = exif.get(ORIENTATION, 1)
    across, down = map(float, photo.info.get("dpi", (0, 0)))
    meaning = Meaning(
        dpi=(down, across) if down > 0 and across > 0 else None,
        color=color,
        alpha=channels - 1 if color != "cmyk" and channels in (2, 4) else None,
        profile=photo.info.get("icc_profile"),
    )
    return Stored(
        shape,
        dtype,
        lambda index: decode().reshape(shape)[index],
        shape,
        "YXC"[: len(shape)],
        scratch=2 * blob.size,
        rate=2e8,
        meaning=meaning,
        orientation=orientation if orientation in range(1, 9) else 1,
    )


def with_sides(
    stored: Stored, place: Place, options: Options, stack: ExitStack, beside: SideFiles
) -> Stored:
    """`stored` with what its side files say."""
    sides, axes = Sides(beside), stored.axes or ""
    items, geo = sides.notes.items, sides.placed(None)
    channels = math.prod(stored.shape[2:])
    meaning = replace(stored.meaning, geo=geo, placed_beside=place.address if geo else None)
    stored = replace(
        stored,
        meaning=meaning if stored.palette is not None else items.meaning(meaning, channels),
        scaling=items.scaling(channels),
        # A place on the ground refers to rows as they are stored.
        orientation=1 if geo else stored.orientation,
    )
    if options.nodata == "none":
        return stored
    return items.marked(sides.masked(stored, axes, stack), axes)


class PhotoTarget(RawTarget):
    """Strips gather uncompressed, and are encoded when the last has come."""

    largest: ClassVar[int]
    is_draft = True

    def __init__(self, request: Request, colors: Collection[tuple[str, int]]) -> None:
        super().__init__(request)
        image = request.image
        if image.frames > 1:
            raise request.refusal(
                f"it holds one frame and the result has {image.frames}; write TIFF"
            )
        color = request.meaning.color
        if color in (None, "gray"):
            color = "gray" if image.channels < 3 else "rgb"
        if (color, image.channels) not in colors:
            kinds = ", ".join(f"{count} of {name}" for name, count in colors)
            raise request.refusal(
                f"the result has {image.channels} channels and it holds {kinds}; "
                "pick some with channels, or write TIFF"
            )
        if max(image.height, image.width) > self.largest:
            raise request.refusal(f"it holds up to {self.largest} pixels a side; write TIFF")
        if request.meaning.placed_beside == request.place.address:
            lasting = side_files(request.place)
            lasting.pop("aux.xml", None)
            if request.meaning.geo != Sides(lasting).placed(None):
                raise request.refusal(
                    "the image would lose its place on the ground; write elsewhere, or TIFF"
                )
        self.axes = "YXC" if image.channels > 1 else "YX"
        self.row_bytes = image.nbytes // image.height
