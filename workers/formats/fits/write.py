"""Writing FITS: one image, in place. Compression comes afterwards."""

import itertools
from dataclasses import replace
from typing import IO

import numpy as np
from astropy.io import fits

from haloband.planner.image import Array
from haloband.workers.formats.fits import tiles
from haloband.workers.formats.fits.header import leniently, parse
from haloband.workers.formats.fits.read import ROLE_CARD, flip_sign, offset_of
from haloband.workers.formats.raw import BLOCK_BYTES, RawTarget
from haloband.workers.formats.stored import Index, Stored
from haloband.workers.formats.target import Request

INTEGERS = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("u", "")]
CODECS = {"none": "", "rice": tiles.RICE, "gzip": tiles.GZIP}


class FitsTarget(RawTarget):
    block = tiles.RECORD

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        image = request.image
        request.require_dtype(["float32", "float64", *INTEGERS, "bool"])
        self.axes = "".join(name for name in image.axes if name not in "YX") + "YX"
        dtype = np.dtype(np.uint8) if image.dtype == bool else image.dtype
        self._shifted = dtype.kind == ("i" if dtype.itemsize == 1 else "u")
        rice = dtype.kind != "f" and dtype.itemsize < 8
        order = ["rice" if rice else "gzip"] if request.place.name.lower().endswith(".fz") else []
        codec, _ = request.codec(dict.fromkeys([*order, *CODECS], range(0)))
        if codec == "rice" and not rice:
            raise request.refusal(f"rice would round {dtype} samples; set compression to gzip")
        self._codec = CODECS[codec]
        if self._codec:
            self.is_draft = True
            row = image.width * dtype.itemsize
            resident = 8 * max(BLOCK_BYTES, row) + 48 * (image.nbytes // row)
            self.storage = replace(self.storage, resident=resident)
        header = fits.Header(
            {"SIMPLE": True, "BITPIX": dtype.itemsize * (-8 if dtype.kind == "f" else 8)}
        )
        header["NAXIS"] = len(self.axes)
        header.update({f"NAXIS{n}": size for n, size in enumerate(self.shape()[::-1], 1)})
        zero = -offset_of(dtype) if self._shifted else 0
        if zero:
            header.update(BSCALE=1, BZERO=zero)
        if image.nodata is not None and dtype.kind != "f":
            header["BLANK"] = int(image.nodata) - zero
        with leniently():
            header.extend(
                parse(request.meaning.header or ""), strip=False, useblanks=False, end=True
            )
            header.remove(ROLE_CARD, ignore_missing=True)
            if len(self.axes) > 2:
                header[ROLE_CARD] = (self.axes, "Axes, slowest first")
            self.header = header.tostring().encode("ascii", "replace")

    def encode(self, pixels: Array) -> Array:
        if self._shifted:
            pixels = flip_sign(pixels)
        return pixels.byteswap(inplace=True) if np.little_endian else pixels

    def save(self, draft: Stored, file: IO[bytes]) -> None:
        width = self.request.image.width

        def encode(index: Index) -> list[bytes]:
            return tiles.packed_rows(draft.read(index).reshape(-1, width), self._codec)

        blocks = self.encoded(encode, max(BLOCK_BYTES // (width * draft.dtype.itemsize), 1))
        with leniently():
            header = fits.Header.fromstring(self.header)
            tiles.write_tiled(file, header, self._codec, itertools.chain.from_iterable(blocks))
