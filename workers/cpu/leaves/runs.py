"""What both stencil leaves share: taps in runs, so that each vector loaded feeds several sums.

`variant.shape` ends with the lengths of run that occur, longest first. For each, `call.table` holds
a count and that many pairs of a first row and column. `call.weights` holds the taps in the same
order, `call.count` for each channel. Zero taps are simply in no run.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from haloband.workers.cpu.abi import ROWS
from haloband.workers.cpu.leaves.sweep import Tile
from haloband.workers.cpu.leaves.vector import Scalar, Vector


class Run(NamedTuple):
    tile: Tile
    length: int
    line: Scalar
    """The input row of its first tap, for the tile's first row."""
    offset: Scalar
    """Bytes along that row, for the tile's first sample."""
    weights: Scalar

    def tap(self, index: int) -> Vector:
        emit = self.tile.call.emit
        return emit.broadcast(self.weights + index * emit.dtype.itemsize)

    def load(self, rows: Scalar | int, lanes: int) -> Vector:
        """The vector that lies so many rows and lanes from the first."""
        call, source = self.tile.call, self.tile.call.views[1]
        pitch = source.lane_pitch if source.access.stride else source.column_pitch * call.stride_x
        return source.load(
            source.row(self.line + rows) + self.offset + pitch * lanes, self.tile.mask, pitch
        )


def runs(tile: Tile, lengths: Sequence[int]) -> Iterator[Run]:
    """Yields once for each length, inside a loop over the runs of that length."""
    call, emit = tile.call, tile.call.emit
    size, plane = emit.dtype.itemsize, emit.read(call.header.field("plane")) + tile.channel
    table, weights = call.table, call.weights + plane * call.count * size
    for length in lengths:
        count = emit.read(table)
        with emit.loop(0, count) as run:
            line, column = emit.read(table + run * 16 + 8), emit.read(table + run * 16 + 16)
            offset = call.views[1].offset(tile.x * call.stride_x + column, tile.channel)
            yield Run(
                tile, length, tile.y * call.stride_y + line, offset, weights + run * (length * size)
            )
        table, weights = table + count * 16 + 8, weights + count * (length * size)


def prefetch(tile: Tile, rows: int) -> None:
    """Asks main memory for the rows that will be read or written next."""
    call = tile.call
    newest = (tile.y + rows - 1) * call.stride_y + (call.kernel_y - 1) * call.dilation_y
    for index, view in enumerate(call.views):
        if view.access.prefetched and view.access.stride and not view.access.streams:
            # A copy is made of several rows at once, so its source is needed sooner.
            line = newest + 1 + (ROWS - rows) * (index > 1) if index else tile.y + rows
            offset = view.offset(tile.x * call.stride_x if index else tile.x, tile.channel)
            size = tile.vectors * call.emit.lanes * view.access.stride * view.dtype.itemsize
            for row in range(rows):
                for along in range(0, size, 64):
                    call.emit.prefetch(view.row(line + row) + offset + along)
