"""Tile-compressed images: a table with a row for each tile, whose bytes lie in a heap after it.

astropy writes one only from a whole image in memory, and reads parts of one slowly.
"""

import math
from collections.abc import Iterable
from typing import IO, Any

import imagecodecs
import numpy as np
from astropy.io import fits

from haloband.planner.image import Array
from haloband.workers.formats import buffers
from haloband.workers.formats.places import Blob
from haloband.workers.formats.stored import Index, Stored, cells, shape_of

RICE, GZIP = "RICE_1", "GZIP_2"
RICE_BLOCK = 32
RECORD = 2880
"""Every part of a file is a multiple of this many bytes."""
POINTERS = {"1PB": ">i4", "PB": ">i4", "1QB": ">i8", "QB": ">i8"}
"""By a column's form, the type of a tile's size and of its offset in the heap."""
PACKED = "COMPRESSED_DATA"
RATE = 2e8


def open_rice(blob: Blob, hdu: Any, dtype: np.dtype[Any]) -> Stored | None:
    """None unless `hdu` is integers under Rice's code and nothing else, as most are."""
    where = hdu.fileinfo()
    text = next(blob.read([(where["hdrLoc"], where["datLoc"] - where["hdrLoc"])]))
    table = fits.Header.fromstring(text)
    named = {table.get(f"ZNAME{n}"): table.get(f"ZVAL{n}") for n in (1, 2)}
    pointer = POINTERS.get(table["TFORM1"].partition("(")[0])
    layout = hdu.compression_type, table["TFIELDS"], table["TTYPE1"], named.get("BYTEPIX", 4)
    if (
        dtype.kind == "f"
        or dtype.itemsize > 4
        or not pointer
        or layout != (RICE, 1, PACKED, dtype.itemsize)
    ):
        return None
    shape, tile = tuple(map(int, hdu.shape)), tuple(map(int, hdu.tile_shape))
    grid = [-(-length // size) for length, size in zip(shape, tile, strict=True)]
    row, start = 2 * np.dtype(pointer).itemsize, where["datLoc"]
    blob.require(start + row * math.prod(grid))
    heap = start + table.get("THEAP", row * math.prod(grid))
    block, native = named.get("BLOCKSIZE", RICE_BLOCK), dtype.newbyteorder("=")

    def read(index: Index) -> Array:
        out, touched = buffers.empty(shape_of(index), native), list(cells(index, tile))
        corners = np.array([cell for cell, _, _ in touched])
        numbers = np.ravel_multi_index(tuple(corners.T), grid).tolist()
        rows = b"".join(blob.read([(start + row * number, row) for number in numbers]))
        extents = [(heap + at, size) for size, at in np.frombuffer(rows, f"2{pointer}").tolist()]
        if min(min(extent) for extent in extents) <= 0 or max(map(sum, extents)) > blob.size:
            raise ValueError("its table of tiles is corrupt")
        sizes = np.minimum(tile, shape - corners * tile).tolist()
        for (_, inside, part), size, data in zip(touched, sizes, blob.read(extents), strict=True):
            pixels = imagecodecs.rcomp_decode(data, shape=size, dtype=native, nblock=block)
            out[part] = pixels[inside]
        return out

    scratch = blob.overhead + 3 * math.prod(tile) * dtype.itemsize
    return Stored(shape, native, read, tile, scratch=scratch, rate=RATE, codec=RICE.lower())


def packed_rows(rows: Array, codec: str) -> list[bytes]:
    """`rows` has the bytes of big-endian samples. Each becomes a tile."""
    size = rows.itemsize
    if codec == RICE:
        samples = rows.view(f">i{size}").astype(f"i{size}")
        return [bytes(imagecodecs.rcomp_encode(row, nblock=RICE_BLOCK)) for row in samples]
    shuffled = np.ascontiguousarray(rows.view(np.uint8).reshape(len(rows), -1, size).swapaxes(1, 2))
    return [bytes(imagecodecs.gzip_encode(row, level=1)) for row in shuffled]


def write_tiled(file: IO[bytes], image: fits.Header, codec: str, tiles: Iterable[bytes]) -> None:
    """`image` is the header that the image would have uncompressed, and `tiles` are its rows."""
    lengths = [image[f"NAXIS{n}"] for n in range(1, image["NAXIS"] + 1)]
    # Older programs read only the narrower pointers. No codec doubles its input.
    is_small = (math.prod(lengths) + 32 * math.prod(lengths[1:])) * abs(image["BITPIX"]) < 1 << 33
    form = "1PB" if is_small else "1QB"
    pointers = np.zeros((math.prod(lengths[1:]), 2), POINTERS[form])
    file.write(fits.PrimaryHDU().header.tostring().encode())
    start = file.tell()
    file.seek(start + len(_table_header(image, codec, form, pointers)) + pointers.nbytes)
    for number, tile in enumerate(tiles):
        pointers[number, 0] = file.write(tile)
    file.write(bytes(-file.tell() % RECORD))
    pointers[1:, 1] = np.cumsum(pointers[:-1, 0])
    file.seek(start)
    file.write(_table_header(image, codec, form, pointers) + pointers.tobytes())


def _table_header(image: fits.Header, codec: str, form: str, pointers: Array) -> bytes:
    axes, sizes = range(1, image["NAXIS"] + 1), pointers[:, 0]
    described = ["BITPIX", "NAXIS", *(f"NAXIS{n}" for n in axes)]
    cards = {
        "XTENSION": "BINTABLE",
        "BITPIX": 8,
        "NAXIS": 2,
        "NAXIS1": pointers[0].nbytes,
        "NAXIS2": len(pointers),
        "PCOUNT": int(sizes.sum()),
        "GCOUNT": 1,
        "TFIELDS": 1,
        "TTYPE1": PACKED,
        "TFORM1": f"{form}({sizes.max()})",
        "ZIMAGE": True,
        "ZTENSION": "IMAGE",
        **{f"Z{name}": image[name] for name in described},
        "ZPCOUNT": 0,
        "ZGCOUNT": 1,
        **{f"ZTILE{n}": image["NAXIS1"] if n == 1 else 1 for n in axes},
        "ZCMPTYPE": codec,
        "EXTNAME": "COMPRESSED_IMAGE",
    }
    if codec == RICE:
        cards |= {"ZNAME1": "BLOCKSIZE", "ZVAL1": RICE_BLOCK}
        cards |= {"ZNAME2": "BYTEPIX", "ZVAL2": image["BITPIX"] // 8}
    elif image["BITPIX"] < 0:
        cards["ZQUANTIZ"] = "NONE"
    header = fits.Header(cards)
    rest = [card for card in image.cards if card.keyword not in ("SIMPLE", *described, *cards)]
    header.extend(rest, strip=False, useblanks=False, end=True)
    return str(header.tostring()).encode("ascii", "replace")
