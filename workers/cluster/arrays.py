"""The caller's arrays on a cluster. Unlike a file's, their pixels go through the object store."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import ray

from haloband.planner.image import Array, Box, Image
from haloband.planner.ranges import Span
from haloband.workers.cluster.parcels import Packed
from haloband.workers.formats.protocol import Source

BLOCK_BYTES = 64 << 20


@dataclass(frozen=True)
class StoredArray:
    """A source held as blocks of rows, so that a node fetches only those that it reads."""

    run: int
    """Frames in a block."""
    rows: int
    """In a full block."""
    blocks: list[list[Any]]

    @classmethod
    def of(cls, source: Source) -> Self:
        """The driver reads it: an HDF5 dataset, for one, cannot be sent to another process."""
        image = source.image
        run, columns = image.batch[-1], Span(0, image.width)
        rows = max(1, BLOCK_BYTES * image.height * image.frames // (run * image.nbytes))
        with closing(source.reader()) as reader:
            blocks = [
                [
                    ray.put(Packed.of(reader.read(Box(frames, span, columns))))
                    for span in Span(0, image.height).cuts(rows)
                ]
                for frames in Span(0, image.frames).cuts(run)
            ]
        return cls(run, rows, blocks)

    def reader(self) -> Self:
        return self

    def read(self, box: Box) -> Array:
        outer, first = box.frames.start // self.run, box.rows.start // self.rows
        blocks = ray.get(self.blocks[outer][first : (box.rows.stop - 1) // self.rows + 1])
        frames, parts = box.frames.slice(outer * self.run), []
        for number, block in enumerate(blocks, first):
            held = Span(number * self.rows, (number + 1) * self.rows)
            rows = held.overlap(box.rows).slice(held.start)
            parts.append(block.pixels[frames, :, rows, box.columns.slice()])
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

    def write(self, box: Box, pixels: Array) -> Packed:
        return Packed.of(pixels)

    def sync(self) -> None: ...

    def close(self) -> None: ...
