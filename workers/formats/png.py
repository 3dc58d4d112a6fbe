"""PNG. Pillow reads the header; it would narrow 16-bit colour, so imagecodecs has the pixels."""

import logging
import os
import struct
import zlib
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import IO, ClassVar

import imagecodecs
import numpy as np
from isal import isal_zlib
from PIL import PngImagePlugin

from haloband.planner.image import Array
from haloband.planner.options import Options
from haloband.workers.formats.gdal.names import SideFiles
from haloband.workers.formats.photos import PhotoTarget, open_photo, with_sides
from haloband.workers.formats.places import Blob, Place
from haloband.workers.formats.raw import BLOCK_BYTES
from haloband.workers.formats.stored import Index, Stored
from haloband.workers.formats.target import Request

SIGNATURE = b"\x89PNG\r\n\x1a\n"
ZLIB_START, LAST_BLOCK = b"\x78\x01", b"\x03\x00"
"""A stream's header, and an empty block that ends it."""
DEPTH = 24
"""Where the bit depth and the colour type are."""
MINUS_ROW_ABOVE = 2
"""The filter that PNG calls Up."""
GRAY, RGB, PALETTE = 0, 2, 3
CHANNELS = {GRAY: 1, RGB: 3, 4: 2, 6: 4}
INCH = 0.0254

# libpng remarks on files that it reads well, such as every interlaced one.
logging.getLogger("imagecodecs").addHandler(logging.NullHandler())


def open_image(place: Place, options: Options, stack: ExitStack, beside: SideFiles) -> Stored:
    blob = stack.enter_context(closing(place.open()))
    photo = PngImagePlugin.PngImageFile(blob.stream)
    if photo.n_frames > 1:
        raise ValueError("it is animated: save its frames as a TIFF stack")
    depth, kind = next(blob.read([(DEPTH, 2)]))
    blob.stream.seek(-min(blob.size, 1 << 16), os.SEEK_END)
    if b"IEND" not in blob.stream.read():
        raise ValueError("it has no end marker, so it is truncated or corrupt")
    if kind == PALETTE:
        return with_sides(_indexed(blob, photo), place, options, stack, beside)
    key = photo.info.get("transparency")
    # The decoder adds alpha for a transparent value. In grey, that value is the file's nodata.
    keyed = key is not None and kind == GRAY
    channels = CHANNELS[kind] + (key is not None and kind == RGB)
    dtype = np.dtype(np.uint16 if depth == 16 else np.uint8)

    def decode() -> Array:
        pixels: Array = imagecodecs.png_decode(next(blob.read([(0, blob.size)])))
        return np.ascontiguousarray(pixels[..., 0]) if keyed else pixels

    stored = open_photo(blob, photo, "rgb" if channels > 2 else "gray", channels, dtype, decode)
    nodata = min(key, 2**depth - 1) if keyed and key is not None else None
    stored = replace(stored, codec="deflate", nodata=nodata, copies=1 + 2 * keyed)
    stored = with_sides(stored, place, options, stack, beside)
    # The decoder also stretches greys of under 8 bits to 255.
    stretch = max(255 // (2**depth - 1), 1)
    return replace(stored, nodata=stored.nodata and stored.nodata * stretch)


def _indexed(blob: Blob, photo: PngImagePlugin.PngImageFile) -> Stored:
    """Numbers and their palette, since a side file's nodata is one of the numbers."""

    def decode() -> Array:
        blob.stream.seek(0)
        return np.asarray(PngImagePlugin.PngImageFile(blob.stream))

    assert photo.palette
    colors = np.frombuffer(bytes(photo.palette.palette), np.uint8).reshape(-1, 3)
    palette = np.full((256, 4), (0, 0, 0, 255), np.uint8)
    palette[: len(colors), :3] = colors
    key = photo.info.get("transparency")
    if isinstance(key, bytes):
        palette[: len(key), 3] = list(key)
    elif key is not None:
        palette[key, 3] = 0
    stored = open_photo(blob, photo, "rgb", 1, np.dtype(np.uint8), decode)
    return replace(
        stored,
        codec="deflate",
        copies=3,
        palette=palette[:, :3].copy() if key is None else palette,
        meaning=replace(stored.meaning, alpha=None if key is None else 3),
    )


class PngTarget(PhotoTarget):
    largest: ClassVar[int] = 1_000_000

    def __init__(self, request: Request) -> None:
        super().__init__(request, [("gray", 1), ("gray", 2), ("rgb", 3), ("rgb", 4)])
        request.require_dtype(["uint8", "uint16", *["bool"] * (request.image.channels == 1)])
        codec, level = request.codec({"deflate": range(1, 10), "none": range(0)})
        self._level = 0 if codec == "none" else level
        self._rows = max(BLOCK_BYTES // self.row_bytes, 1)
        block = (min(self._rows, request.image.height) + 1) * self.row_bytes
        self.storage = replace(self.storage, resident=10 * block)

    def encode(self, pixels: Array) -> Array:
        """PNG's colours are never premultiplied, and with alpha it has no transparent value."""
        meaning, nodata = self.request.meaning, self.request.image.nodata
        if self.request.image.channels not in (2, 4):
            return pixels
        colors, alpha = pixels[..., :-1], pixels[..., -1:]
        if nodata is not None:
            alpha[(pixels == nodata).all(axis=-1)] = 0
        if meaning.premultiplied and meaning.alpha is not None:
            most = np.iinfo(pixels.dtype).max
            for row, opacity in zip(colors, alpha, strict=True):
                row[:] = np.minimum(np.rint(row * (most / np.maximum(opacity, 1))), most)
        return pixels

    def save(self, draft: Stored, file: IO[bytes]) -> None:
        """Each block of rows is deflated alone, and ends on a byte so that the next can follow."""
        image = self.request.image
        depth = 1 if image.dtype == bool else 8 * image.dtype.itemsize
        kind = next(kind for kind, count in CHANNELS.items() if count == image.channels)
        header = struct.pack(">IIBB3x", image.width, image.height, depth, kind)
        file.write(SIGNATURE)
        for name, content in ((b"IHDR", header), *self._chunks().items()):
            PngImagePlugin.putchunk(file, name, content)
        start, checksum = ZLIB_START, zlib.adler32(b"")
        for lines, deflated in self.encoded(partial(self._deflated, draft), self._rows):
            PngImagePlugin.putchunk(file, b"IDAT", start, deflated)
            start, checksum = b"", isal_zlib.adler32(lines.data, checksum)
        PngImagePlugin.putchunk(file, b"IDAT", LAST_BLOCK, checksum.to_bytes(4))
        PngImagePlugin.putchunk(file, b"IEND")

    def _deflated(self, draft: Stored, index: Index) -> tuple[Array, bytes]:
        """Filtered rows, and their bytes. libpng tries five filters, for a file no smaller."""
        top, bottom = index[0].start, index[0].stop
        rows = _packed(draft.read((slice(max(top - 1, 0), bottom), *index[1:])))
        lines = np.empty((bottom - top, 1 + rows.shape[1]), np.uint8)
        lines[:, 0], lines[0, 1:] = MINUS_ROW_ABOVE, rows[0]
        np.subtract(rows[1:], rows[:-1], out=lines[0 if top else 1 :, 1:])
        library, level = (isal_zlib, 1) if self._level is None else (zlib, self._level)
        deflater = library.compressobj(level, wbits=-zlib.MAX_WBITS)
        return lines, deflater.compress(lines.data) + deflater.flush(zlib.Z_FULL_FLUSH)

    def _chunks(self) -> dict[bytes, bytes]:
        image, meaning, chunks = self.request.image, self.request.meaning, {}
        if meaning.profile:
            chunks[b"iCCP"] = b"ICC profile\0\0" + zlib.compress(meaning.profile)
        if meaning.dpi:
            down, across = (min(round(dpi / INCH), 2**31 - 1) for dpi in meaning.dpi)
            chunks[b"pHYs"] = struct.pack(">IIB", across, down, 1)
        if image.nodata is not None and image.channels in (1, 3):
            chunks[b"tRNS"] = struct.pack(">H", int(image.nodata)) * image.channels
        return chunks


def _packed(pixels: Array) -> Array:
    """The bytes of each row."""
    rows = pixels.reshape(len(pixels), -1)
    if rows.dtype == bool:
        return np.packbits(rows, axis=1)
    return rows.astype(rows.dtype.newbyteorder(">"), copy=False).view(np.uint8)


make_target = PngTarget
