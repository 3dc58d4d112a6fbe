"""JPEG. Pillow reads the header, and imagecodecs has the pixels."""

import functools
import struct
import zlib
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import IO, Any, ClassVar

import imagecodecs
import numpy as np
from PIL import JpegImagePlugin

from haloband.planner.image import Array
from haloband.planner.options import Options
from haloband.workers.formats.gdal.names import SideFiles
from haloband.workers.formats.photos import PhotoTarget, open_photo, with_sides
from haloband.workers.formats.places import Blob, Place
from haloband.workers.formats.raw import BLOCK_BYTES
from haloband.workers.formats.stored import Index, Stored
from haloband.workers.formats.target import Request

MODES = {"L": ("gray", 1), "RGB": ("rgb", 3), "CMYK": ("cmyk", 4)}
SPACES = {1: "GRAYSCALE", 3: "RGB", 4: "CMYK"}
"""By channels. Inks are stored inverted, as Adobe's programs store them."""
QUALITY = 95
IMAGE_START, IMAGE_END, ZLIB_START = b"\xff\xd8", b"\xff\xd9", b"\x78"
FRAME, RESTART, SCAN, INTERVAL, JFIF, ICC = 0xC0, 0xD0, 0xDA, 0xDD, 0xE0, 0xE2
SQUARE = 8
"""Pixels are coded in squares of this side."""
LONGEST_INTERVAL = 65535
"""Squares between restarts."""
PROFILE_PART = 65519


def open_image(place: Place, options: Options, stack: ExitStack, beside: SideFiles) -> Stored:
    blob = stack.enter_context(closing(place.open()))
    photo = JpegImagePlugin.JpegImageFile(blob.stream)
    first_scan = blob.stream.tell()

    def decode() -> Array:
        data = next(blob.read([(0, blob.size)]))
        # The decoder would fill what is missing with grey.
        if data.find(IMAGE_END, first_scan) < 0:
            raise ValueError("it has no end marker, so it is truncated or corrupt")
        pixels: Array = imagecodecs.jpeg8_decode(data, outcolorspace=SPACES[photo.layers])
        return np.invert(pixels, out=pixels) if photo.mode == "CMYK" else pixels

    stored = open_photo(blob, photo, *MODES[photo.mode], np.dtype(np.uint8), decode)
    mask = _appended_mask(blob, stored.shape)
    # The decoder holds two bytes of coefficients for each sample until a progressive image ends.
    copies = 3.1 if photo.info.get("progressive") else 1.1
    stored = replace(stored, codec="jpeg", copies=copies, mask=mask, revision=int(bool(mask)))
    return with_sides(stored, place, options, stack, beside)


def _appended_mask(blob: Blob, shape: tuple[int, ...]) -> Callable[[Index], Array] | None:
    """GDAL follows the image with a deflated bit for each pixel, and then the image's size."""
    end = int.from_bytes(next(blob.read([(blob.size - 4, 4)])), "little")
    if not 2 < end < blob.size - 4 or next(blob.read([(end - 2, 3)])) != IMAGE_END + ZLIB_START:
        return None
    height, width = shape[:2]

    @functools.cache
    def bits() -> Array:
        packed = next(blob.read([(end, blob.size - 4 - end)]))
        size = -(-height * width // 8)
        return np.frombuffer(zlib.decompressobj().decompress(packed, size), np.uint8)

    def missing(index: Index) -> Array:
        start, stop = index[0].start * width, index[0].stop * width
        valid = np.unpackbits(bits()[start // 8 : -(-stop // 8)], bitorder="little")
        rows = valid[start % 8 :][: stop - start].reshape(-1, width, *[1] * len(shape[2:]))
        holes: Array = rows[:, index[1]] == 0
        return holes

    return missing


class JpegTarget(PhotoTarget):
    largest: ClassVar[int] = 65500

    def __init__(self, request: Request) -> None:
        super().__init__(request, list(MODES.values()))
        request.require_dtype(["uint8", "bool"])
        codec, quality = request.codec({"jpeg": range(1, 101), "none": range(0)})
        self._quality = 100 if codec == "none" else quality or QUALITY
        most = LONGEST_INTERVAL // -(-request.image.width // SQUARE)
        self._rows = SQUARE * min(max(BLOCK_BYTES // (SQUARE * self.row_bytes), 1), most)
        block = min(self._rows, request.image.height) * self.row_bytes
        self.storage = replace(self.storage, resident=8 * block)

    def encode(self, pixels: Array) -> Array:
        return pixels * np.uint8(255) if pixels.dtype == bool else pixels

    def save(self, draft: Stored, file: IO[bytes]) -> None:
        """Each block of rows is encoded alone, and becomes one restart interval of the whole."""
        image = self.request.image
        space = SPACES[image.channels]
        settings: Any = {"level": self._quality, "subsampling": "444", "optimize": False}
        settings |= {"outcolorspace": space} if space == "CMYK" else {}

        def encode(index: Index) -> tuple[dict[int, list[bytes]], bytes]:
            pixels = draft.read(index).view(np.uint8)
            pixels = ~pixels if space == "CMYK" else pixels
            return _parsed(bytes(imagecodecs.jpeg8_encode(pixels, colorspace=space, **settings)))

        for number, (segments, scan) in enumerate(self.encoded(encode, self._rows)):
            restart = bytes([0xFF, RESTART + (number - 1) % 8])
            file.write(restart if number else self._header(segments))
            file.write(scan)
        file.write(IMAGE_END)

    def _header(self, segments: dict[int, list[bytes]]) -> bytes:
        """That of the first block, made to describe the whole image."""
        image, meaning = self.request.image, self.request.meaning
        (frame,), own = segments[FRAME], {JFIF: segments.pop(JFIF, [])}
        segments[FRAME] = [frame[:1] + image.height.to_bytes(2) + frame[3:]]
        if meaning.dpi and max(map(round, meaning.dpi)) < 1 << 16:
            down, across = (max(round(dpi), 1) for dpi in meaning.dpi)
            own[JFIF] = [struct.pack(">5s3B2H2x", b"JFIF", 1, 1, 1, across, down)]
        profile = meaning.profile or b""
        parts = [profile[at : at + PROFILE_PART] for at in range(0, len(profile), PROFILE_PART)]
        own[ICC] = [b"ICC_PROFILE\0%c%c%b" % (n, len(parts), p) for n, p in enumerate(parts, 1)]
        interval = self._rows // SQUARE * -(-image.width // SQUARE)
        last = {INTERVAL: [interval.to_bytes(2)], SCAN: segments.pop(SCAN)}
        return IMAGE_START + b"".join(
            struct.pack(">BBH", 0xFF, kind, len(content) + 2) + content
            for kind, contents in (own | segments | last).items()
            for content in contents
        )


def _parsed(data: bytes) -> tuple[dict[int, list[bytes]], bytes]:
    """The segments of a baseline image, by marker, and its coded samples."""
    segments: dict[int, list[bytes]] = {}
    at = len(IMAGE_START)
    while SCAN not in segments:
        _, kind, size = struct.unpack_from(">BBH", data, at)
        segments.setdefault(kind, []).append(data[at + 4 : at + 2 + size])
        at += 2 + size
    return segments, data[at : -len(IMAGE_END)]


make_target = JpegTarget
