"""The caller's arrays on a cluster. Unlike a file's, their pixels go through the object store."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import ray

from haloband.planner.image import Array, Box, Image
from haloband.planner.ranges import Span
from haloband.workers.formats.arrays import ArrayImage

BLOCK_BYTES = 64 << 20


@dataclass(frozen=True)
class StoredArray:
    """A source held as blocks of rows, so that a node fetches only those that it reads."""

    image: Image
    rows: int
    """Of a full block."""
    blocks: list[Any]

    @classmethod
    def of(cls, source: ArrayImage) -> Self:
        image = source.image
        rows = max(1, BLOCK_BYTES * image.height // image.nbytes)
        parts = np.split(source.array, range(rows, image.height, rows), image.axes.index("Y"))
        return cls(image, rows, [ray.put(np.ascontiguousarray(part)) for part in parts])

    def reader(self) -> Self:
        return self

    def read(self, box: Box) -> Array:
        first, parts = box.rows.start // self.rows, []
        blocks = ray.get(self.blocks[first : (box.rows.stop - 1) // self.rows + 1])
        for number, block in enumerate(blocks, first):
            held = Image(block.shape, self.image.axes, block.dtype)
            rows = Span(*(edge - number * self.rows for edge in box.rows))
            part = box._replace(rows=rows.overlap(Span(0, held.height)))
            parts.append(ArrayImage(held, block).read(part))
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=2)

    def close(self) -> None: ...


@dataclass(frozen=True)
class ReturnedArray:
    """A target whose receipts are the pixels themselves, for the driver to put in place."""

    image: Image

    def writer(self) -> Self:
        return self

    def buffer(self, box: Box) -> Array:
        frames, rows, columns = (span.size for span in box)
        channels, dtype = self.image.channels, self.image.dtype
        if self.image.interleaved:
            return np.empty((frames, rows, columns, channels), dtype).transpose(0, 3, 1, 2)
        return np.empty((frames, channels, rows, columns), dtype)

    def write(self, box: Box, pixels: Array) -> Array:
        return pixels

    def sync(self) -> None: ...

    def close(self) -> None: ...
