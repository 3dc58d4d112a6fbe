"""One channel from `call.inputs` planar ones, by `variant.reduces`."""

from haloband.workers.cpu.abi import Variant
from haloband.workers.cpu.leaves.emitter import Leaf, Variable
from haloband.workers.cpu.leaves.sweep import Tile, sweep
from haloband.workers.cpu.unit import Unit
from haloband.workers.functions import maximum


def build(unit: Unit, variant: Variant) -> Leaf:
    return sweep(unit, variant, _tile, rows=1, vectors=2)


def _tile(tile: Tile) -> None:
    call, emit, source, how = (
        tile.call,
        tile.call.emit,
        tile.call.views[1],
        tile.call.variant.reduces,
    )
    offsets = range(0, tile.vectors * emit.lanes, emit.lanes)
    starts = [source.row(tile.y) + source.offset(tile.x + lanes, 0) for lanes in offsets]
    totals = [Variable(source.load(start, tile.mask)) for start in starts]
    labels = [Variable(emit.constant(0)) for _ in starts]
    with emit.loop(1, call.inputs) as channel:
        number = channel.cast("sitofp", emit.element).splat(emit.lanes)
        for start, total, label in zip(starts, totals, labels, strict=True):
            samples = source.load(start + source.channel_pitch * channel, tile.mask)
            label.value = number.where(
                samples.compare(">=" if how == "last argmax" else ">", total.value), label.value
            )
            total.value = total.value + samples if how == "sum" else maximum(total.value, samples)
    finish = tile.finish(tile.y)
    for lanes, total, label in zip(offsets, totals, labels, strict=True):
        result = (
            total.value.where(total.value.is_nan(), label.value) if "arg" in how else total.value
        )
        finish(result, lanes, tile.mask)
