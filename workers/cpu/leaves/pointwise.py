"""A formula on its own. Loading and storing a strip are the simplest cases."""

from haloband.workers.cpu.abi import Variant
from haloband.workers.cpu.leaves.emitter import Leaf
from haloband.workers.cpu.leaves.pixels import by_pixel
from haloband.workers.cpu.leaves.sweep import Tile, sweep
from haloband.workers.cpu.unit import Unit


def build(unit: Unit, variant: Variant) -> Leaf:
    if variant.along == "channels":
        return by_pixel(unit, variant, lambda call, y, x: lambda channel, mask: None)
    return sweep(unit, variant, _along_rows, rows=1, vectors=2)


def _along_rows(tile: Tile) -> None:
    finish = tile.finish(tile.y)
    for vector in range(tile.vectors):
        finish(None, vector * tile.call.emit.lanes, tile.mask)
