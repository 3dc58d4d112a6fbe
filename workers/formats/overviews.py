"""Each level of a pyramid as the source of the next."""

import math
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from haloband.planner.image import Array
from haloband.workers.formats.source import StoredSource, describe
from haloband.workers.formats.stored import Index, Stored, from_box, long_axes, to_box
from haloband.workers.formats.target import FileTarget

READ_RATE = 6e8


def level_source(target: FileTarget) -> StoredSource:
    """What `target` will have written, which can be read once the next level is prepared."""
    image = target.levels[target.level]
    steps = dict(zip("YX", target.storage.chunk, strict=True))
    steps |= dict.fromkeys(long_axes(image)[-1:], target.storage.depth)
    chunks = tuple(steps.get(name, 1) for name in image.axes)
    outline = Stored(
        image.shape,
        image.dtype,
        _unopened,
        chunks,
        image.axes,
        scratch=4 * math.prod(chunks) * image.channels * image.dtype.itemsize,
        rate=READ_RATE,
        nodata=image.nodata,
    )
    return describe(
        outline, partial(_open, target, outline), str(target.request.place), image.dtype
    )


def _unopened(index: Index) -> Array:
    raise NotImplementedError


def _open(target: FileTarget, outline: Stored, stack: ExitStack) -> Stored:
    """In the result's axis order, which need not be the file's."""
    stored, axes = target.reopen(stack), target.request.image.axes

    def read(index: Index) -> Array:
        spans = dict(zip(axes, index, strict=True))
        pixels = stored.read(tuple(spans[name] for name in target.axes))
        return from_box(to_box(pixels, target.axes), axes, spans)

    return replace(outline, read=read)
