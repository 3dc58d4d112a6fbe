"""JPEG, through Pillow, which unlike imagecodecs reports a truncated file."""

from contextlib import ExitStack, closing
from dataclasses import replace
from typing import IO, Any, ClassVar

import numpy as np
from PIL import Image as Pillow
from PIL import JpegImagePlugin

from haloband.planner.image import Array
from haloband.planner.options import Options
from haloband.workers.formats.photos import PhotoTarget, open_photo
from haloband.workers.formats.places import Place
from haloband.workers.formats.stored import Stored
from haloband.workers.formats.target import Request

MODES = {"L": ("gray", 1), "RGB": ("rgb", 3), "CMYK": ("cmyk", 4)}
QUALITY = 95


def open_image(place: Place, options: Options, stack: ExitStack) -> Stored:
    blob = stack.enter_context(closing(place.open()))
    photo = JpegImagePlugin.JpegImageFile(blob.stream)

    def decode() -> Array:
        blob.stream.seek(0)
        return np.asarray(JpegImagePlugin.JpegImageFile(blob.stream))

    stored = open_photo(blob, photo, *MODES[photo.mode], np.dtype(np.uint8), decode)
    # Pillow's own pixels, the blocks that it exports, and those joined.
    return replace(stored, codec="jpeg", copies=3.4)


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
