"""NumPy's own format. A file behaves exactly as its array does."""

import io
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
from numpy.lib import format as npy

from haloband.planner.image import Image
from haloband.planner.options import Options
from haloband.workers.formats.places import Place
from haloband.workers.formats.raw import RawTarget, open_raw
from haloband.workers.formats.stored import Stored
from haloband.workers.formats.target import Request


def open_image(place: Place, options: Options, stack: ExitStack) -> Stored:
    blob = stack.enter_context(closing(place.open()))
    first = npy.read_magic(blob.stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
    shape, fortran, dtype = read_header(blob.stream)
    if min(shape, default=0) < 0:
        raise ValueError(f"it claims shape {shape}, so it is corrupt")
    if dtype.hasobject:
        raise ValueError("it holds Python objects: save an array of numbers")
    if not fortran:
        return open_raw(blob, blob.stream.tell(), shape, dtype)
    turned = open_raw(blob, blob.stream.tell(), shape[::-1], dtype)
    return replace(
        turned,
        shape=shape,
        chunks=turned.chunks[::-1],
        # Leaves read rows fastest when they are contiguous.
        read=lambda index: np.ascontiguousarray(turned.read(index[::-1]).T),
        copies=2,
    )


def header_for(image: Image) -> bytes:
    header = io.BytesIO()
    fields = {"descr": image.dtype.str, "fortran_order": False, "shape": image.shape}
    npy.write_array_header_1_0(header, fields)
    return header.getvalue()


def make_target(request: Request) -> RawTarget:
    request.codec({"none": range(0)})
    target = RawTarget(request)
    target.header = header_for(request.image)
    return target
