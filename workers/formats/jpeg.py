"""JPEG, through Pillow, which unlike imagecodecs reports a truncated file."""

import zlib
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import IO, Any, ClassVar

import numpy as np
from PIL import Image as Pillow
from PIL import JpegImagePlugin

from haloband.planner.image import Array
from haloband.planner.options import Options
from haloband.workers.formats.gdal.names import SideFiles
from haloband.workers.formats.photos import PhotoTarget, open_photo, with_sides
from haloband.workers.formats.places import Blob, Place
from haloband.workers.formats.stored import Index, Stored
from haloband.workers.formats.target import Request

MODES = {"L": ("gray", 1), "RGB": ("rgb", 3), "CMYK": ("cmyk", 4)}
QUALITY = 95
IMAGE_END, ZLIB_START = b"\xff\xd9", b"\x78"


def open_image(place: Place, options: Options, stack: ExitStack, beside: SideFiles) -> Stored:
    blob = stack.enter_context(closing(place.open()))
    photo = JpegImagePlugin.JpegImageFile(blob.stream)

    def decode() -> Array:
        blob.stream.seek(0)
        return np.asarray(JpegImagePlugin.JpegImageFile(blob.stream))

    stored = open_photo(blob, photo, *MODES[photo.mode], np.dtype(np.uint8), decode)
    # Pillow's own pixels, the blocks that it exports, and those joined.
    mask = _appended_mask(blob, stored.shape)
    stored = replace(stored, codec="jpeg", copies=3.4, mask=mask, revision=int(bool(mask)))
    return with_sides(stored, place, options, stack, beside)


def _appended_mask(blob: Blob, shape: tuple[int, ...]) -> Callable[[Index], Array] | None:
    """GDAL follows the image with a deflated bit for each pixel, and then the image's size."""
    end = int.from_bytes(next(blob.read([(blob.size - 4, 4)])), "little")
    if not 2 < end < blob.size - 4 or next(blob.read([(end - 2, 3)])) != IMAGE_END + ZLIB_START:
        return None
    count = shape[0] * shape[1]

    def missing(index: Index) -> Array:
        packed = next(blob.read([(end, blob.size - 4 - end)]))
        bits = np.frombuffer(zlib.decompressobj().decompress(packed, -(-count // 8)), np.uint8)
        valid = np.unpackbits(bits, bitorder="little")[:count]
        holes: Array = valid.reshape(*shape[:2], *[1] * len(shape[2:]))[index[:2]] == 0
        return holes

    return missing


class JpegTarget(PhotoTarget):
    largest: ClassVar[int] = 65500
    copies: ClassVar[float] = 2.5

    def __init__(self, request: Request) -> None:
        super().__init__(request, list(MODES.values()))
        request.require_dtype(["uint8", "bool"])
        codec, quality = request.codec({"jpeg": range(1, 101), "none": range(0)})
        self._quality = 100 if codec == "none" else quality or QUALITY

    def encode(self, pixels: Array) -> Array:
        return pixels * np.uint8(255) if pixels.dtype == bool else pixels

    def save(self, pixels: Array, file: IO[bytes]) -> None:
        image, meaning = self.request.image, self.request.meaning
        mode = next(name for name, (_, count) in MODES.items() if count == image.channels)
        size = (image.width, image.height)
        photo = Pillow.frombuffer(mode, size, pixels.view(np.uint8), "raw", mode, 0, 1)
        extras: dict[str, Any] = {"icc_profile": meaning.profile}
        if meaning.dpi and max(meaning.dpi) < 1 << 16:
            extras["dpi"] = meaning.dpi[::-1]
        photo.save(file, "jpeg", quality=self._quality, subsampling=0, **extras)


make_target = JpegTarget
