"""Reading FITS. Plain images are read in place, and astropy decodes the rarer codecs."""

import gzip
import math
import threading
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import numpy as np
from astropy.io import fits

from haloband.planner.image import Array
from haloband.planner.options import Options
from haloband.workers.formats.fits.header import descriptive, leniently
from haloband.workers.formats.fits.tiles import RECORD, open_rice
from haloband.workers.formats.meaning import Meaning
from haloband.workers.formats.places import Blob, Place
from haloband.workers.formats.raw import open_raw
from haloband.workers.formats.stored import Index, Stored, choose, distinct, shape_of

TYPES = {8: "u1", 16: ">i2", 32: ">i4", 64: ">i8", -32: ">f4", -64: ">f8"}
AXES = {"STOK": "P", "TIME": "T", "UTC": "T", "MJD": "T"}
SPECTRAL = ("FREQ", "ENER", "WAVN", "VRAD", "WAVE", "VOPT", "ZOPT", "AWAV", "VELO", "BETA", "FELO")
DEFLATE_RATIO = 1032
ROLE_CARD = "HBAXES"
"""Names the axes of a result, which FITS itself cannot."""


def open_image(place: Place, options: Options, stack: ExitStack) -> Stored:
    blob = stack.enter_context(closing(place.open()))
    zipped = next(blob.read([(0, 2)])) == b"\x1f\x8b"
    stream = (
        stack.enter_context(gzip.GzipFile(fileobj=blob.stream, mode="rb"))
        if zipped
        else blob.stream
    )
    with leniently():
        hdus = stack.enter_context(
            fits.open(stream, memmap=False, do_not_scale_image_data=True, uint=False)
        )
        images = [at for at, hdu in enumerate(hdus) if hdu.is_image and len(hdu.shape) > 1]
        wanted = options.hdu.upper() if isinstance(options.hdu, str) else options.hdu
        if wanted is None and not images:
            raise ValueError("it holds no image")
        number = images[0] if wanted is None else choose("hdu", wanted, [hdu.name for hdu in hdus])
        if number not in images:
            raise ValueError(f"HDU {number} holds no image: set hdu to one of {images}")
        hdu = hdus[number]
        header = hdu.header
        stored = _samples(blob, hdu, zipped=zipped)
        # A result has one header, so it also takes the cards that describe the whole file.
        inherits = number and not hdus[0].shape
        stored = replace(
            stored,
            axes=_axes(header, len(hdu.shape)),
            name=f"hdu {number} {hdu.name}".rstrip(),
            contents=tuple(f"hdu {at}: {hdus[at].shape} {hdus[at].name}".rstrip() for at in images),
            others=len(hdus) > 1 + bool(inherits),
            meaning=Meaning(header=descriptive(header, hdus[0].header if inherits else None)),
            nodata=header.get("BLANK") if stored.dtype.kind in "iu" else None,
            nan_is_missing=True,
        )
        return _scaled(stored, header.get("BSCALE", 1), header.get("BZERO", 0))


def _samples(blob: Blob, hdu: Any, *, zipped: bool) -> Stored:
    shape, dtype = tuple(map(int, hdu.shape)), np.dtype(TYPES[hdu.header["BITPIX"]])
    where, tiled = hdu.fileinfo(), isinstance(hdu, fits.CompImageHDU)
    if not zipped and not tiled:
        return open_raw(blob, where["datLoc"], shape, dtype)
    if not zipped:
        blob.require(where["datLoc"] + where["datSpan"] - RECORD + 1)
        if rice := open_rice(blob, hdu, dtype):
            return rice
    elif not tiled and math.prod(shape) * dtype.itemsize > DEFLATE_RATIO * blob.size:
        raise ValueError(f"{blob.size} bytes cannot hold its shape of {shape}, so it is corrupt")
    chunks = (1,) * (len(shape) - 2) + shape[-2:] if zipped else tuple(map(int, hdu.tile_shape))
    # astropy reads through one file position.
    turn = threading.Lock()

    def read(index: Index) -> Array:
        with turn:
            return np.array(hdu.section[index], dtype).reshape(shape_of(index))

    return Stored(
        shape,
        dtype,
        read,
        chunks,
        copies=3,
        scratch=blob.overhead + 16 * math.prod(chunks) * (not zipped),
        rate=1e8,
        codec=hdu.compression_type.lower() if tiled else "gzip",
    )


def _axes(header: fits.Header, count: int) -> str:
    """An axis that does not say what it is may be depth, so it is called Z."""
    named = str(header.get(ROLE_CARD, ""))
    if len(named) == count and named.endswith("YX"):
        return named
    kinds = (str(header.get(f"CTYPE{axis}", ""))[:4].upper() for axis in range(count, 2, -1))
    return distinct("".join("E" if k in SPECTRAL else AXES.get(k, "Z") for k in kinds) + "YX")


def offset_of(dtype: np.dtype[Any]) -> int:
    """The BZERO by which FITS holds integers of the other signedness than `dtype`'s."""
    return (1 if dtype.kind == "i" else -1) << 8 * dtype.itemsize - 1


def flip_sign(pixels: Array) -> Array:
    """Adds `offset_of` their type, in place."""
    order, size = pixels.dtype.byteorder, pixels.itemsize
    bits = pixels.view(f"{order}u{size}")
    bits ^= 1 << 8 * size - 1
    return bits.view(f"{order}i{size}") if pixels.dtype.kind == "u" else bits


def _scaled(stored: Stored, factor: float, offset: float) -> Stored:
    dtype = stored.dtype
    if (factor, offset) == (1, 0):
        return stored
    if factor != 1 or dtype.kind == "f" or offset != offset_of(dtype):
        return replace(stored, scaling=([factor], [offset]))
    return replace(
        stored,
        dtype=flip_sign(np.empty(0, dtype)).dtype,
        read=lambda index: flip_sign(stored.read(index)),
        nodata=None if stored.nodata is None else stored.nodata + offset_of(dtype),
    )
