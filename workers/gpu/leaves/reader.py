"""Reading a node at a place: from memory, or by working it out from what it is made of."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from haloband.planner.gpu.schedule import Launch
from haloband.planner.graph import Node
from haloband.planner.image import Array
from haloband.planner.layers.channels import Reduce, Shuffle
from haloband.planner.layers.pooling import Maximum
from haloband.planner.layers.resampling import Resample
from haloband.planner.ops import Conv, Fourier, Pad, Pointwise, Rescale, Stencil, Window
from haloband.planner.ranges import AXES, COLUMNS, ROWS, Axis, Span, fold
from haloband.workers.functions import FUNCTIONS, maximum, rescale
from haloband.workers.gpu.leaves.code import INT32, Code, Value, Variable
from haloband.workers.gpu.leaves.site import Site
from haloband.workers.gpu.leaves.view import Place

UNROLLED_TAPS = 16


class Reader:
    """Writes the code of one launch."""

    def __init__(self, site: Site, launch: Launch) -> None:
        self.site, self.launch, self.code = site, launch, Code()
        self.rows, self.columns = site.spans[launch.target]

    def finish(self, place: Place) -> Callable[[], None]:
        """Works out the launch's node. Gives the step that stores it, which may come later."""
        value = self.read(self.launch.node, place)
        view, channel = self.site.target(self.launch), self.launch.channel
        if self.launch.target is not self.launch.node:
            place = _in_channel(place, place.channel + channel)
        return lambda: view.store(place, value)

    def bind(self, node: Node, place: Place, value: Value) -> None:
        """Says what a leaf has found `node` to be."""
        self.code.remembered((node, place, node.dtype), lambda: value)

    def read(self, node: Node, place: Place, dtype: np.dtype[Any] | None = None) -> Value:
        """In `dtype`, if not in the node's own type."""
        kind = node.dtype if dtype is None else dtype

        def value() -> Value:
            if node not in self.launch.inlined:
                view = self.site.views[node]
                return view.load(place, kind if view.dtype == kind else node.dtype).to(kind)
            if isinstance(node.op, Pad):
                return self._padded(node, node.op, place, kind)
            if kind != node.dtype:
                return self.read(node, place).to(kind)
            return _FORMULAS[type(node.op)](self, node, node.op, place)

        return self.code.remembered((node, place, kind), value)

    def zero_if_masked(self, node: Node) -> bool:
        while node in self.launch.inlined and isinstance(node.op, Pad) and node.op.value == 0:
            node = node.inputs[0]
        return node not in self.launch.inlined and self.site.views[node].marker is None

    def behind(self, node: Node, axis: Axis) -> tuple[Node, int, Span]:
        """The tensor behind any padding, where in `node` it starts, and the range that it fills."""
        shift, there = 0, self.site.spans[node][axis]
        while node in self.launch.inlined:
            shift += node.op.before[axis] if isinstance(node.op, Pad) else 0
            node = node.inputs[0]
            start, stop = self.site.spans[node][axis].overlap(Span(0, node.size[axis]))
            there = there.overlap(Span(start + shift, stop + shift))
        return node, shift, there

    def start(self, axis: Axis) -> Value:
        """The first row or column that the launch writes."""
        return self.code.number(("start", axis), (self.rows, self.columns)[axis].start)

    def stop(self, node: Node, axis: Axis) -> Value:
        """The end of the rows or columns that the strip needs of `node`."""
        return self.code.number((node, "stop", axis), self.site.spans[node][axis].stop)

    def by_channel(self, node: Node, key: Any, values: Array, channel: Value) -> Value:
        """One constant, or one for each channel."""
        if values.size == 1:
            return self.code.number((node, key), values.item(), node.dtype)
        table = self.site.table(self.code, node, key, lambda: values.astype(node.dtype))
        return table.plus(channel).load(channel < values.size)

    def window(
        self, node: Node, op: Window, place: Place, dtype: np.dtype[Any] | None = None
    ) -> Value:
        """Tap by tap, row by row. A long sum is a loop over a table of taps."""
        code, source, kind = self.code, node.inputs[0], node.dtype if dtype is None else dtype
        weights = op.weights.reshape(len(op.weights), -1)
        skips = isinstance(op, Fourier) or (isinstance(op, Stencil) and op.skips_zeros)
        taps = np.flatnonzero(weights[0]) if skips else np.arange(weights.shape[1])
        height, width = op.weights.shape[-2:]

        def take(total: Value, tap: Any, weight: Callable[[], Value]) -> Value:
            y = place.y * op.stride[ROWS] + tap // width % height * op.dilation[ROWS]
            x = place.x * op.stride[COLUMNS] + tap % width * op.dilation[COLUMNS]
            moved = place._replace(y=y, x=x, run=place.run if width * op.stride[1] == 1 else None)
            if isinstance(op, Conv):
                group = place.channel // (len(weights) // op.groups)
                channel = group * int(op.weights.shape[1]) + tap // (height * width)
                moved = _in_channel(moved, channel)
            samples = self.read(source, moved).to(kind)
            return (
                maximum(total, samples) if isinstance(op, Maximum) else samples.fma(weight(), total)
            )

        total = code.full(-math.inf if isinstance(op, Maximum) else 0, kind)
        if len(taps) <= UNROLLED_TAPS and kind == node.dtype:
            for tap in taps.tolist():
                total = take(
                    total,
                    tap,
                    partial(self.by_channel, node, tap, weights[:, tap], place.channel),
                )
            return total
        offsets = self.site.table(code, node, "taps", lambda: taps.astype(INT32))
        table = self.site.table(code, node, "weights", lambda: weights[:, taps].T.astype(kind))
        own = place.channel if len(weights) > 1 else code.full(0, INT32)
        running = Variable(_spread(total, place))
        with code.loop(code.number((node, "taps"), len(taps)), loop_unroll_factor=4) as number:
            weight = table.plus(number * len(weights) + own)
            running.value = take(
                running.value, offsets.plus(number).load(), lambda: weight.load(own < len(weights))
            )
        return running.value

    def _pointwise(self, node: Node, op: Pointwise | Rescale, place: Place) -> Value:
        alone = _in_channel(place, self.code.full(0, INT32))
        inputs = [
            self.read(source, place if source.channels == node.channels else alone).to(node.dtype)
            for source in node.inputs
        ]
        if isinstance(op, Rescale):
            return rescale(
                self.by_channel(node, "total", self.site.total(op), place.channel), *inputs
            )
        arguments = (
            inputs[each]
            if isinstance(each, int)
            else self.by_channel(node, number, each, place.channel)
            for number, each in enumerate(op.arguments)
        )
        value: Value = FUNCTIONS[op.function](*arguments)
        return value

    def _padded(self, node: Node, op: Pad, place: Place, dtype: np.dtype[Any]) -> Value:
        source, index, run = node.inputs[0], [place.y, place.x], place.run
        within = None
        for axis in AXES:
            border = None if axis in place.inside else op.reach(axis, 0).border
            if border in (None, "constant"):
                index[axis] -= op.before[axis]
            else:
                index[axis] = self._folded(node, op, axis, index[axis])
            if border == "constant":
                fits = self._below(index[axis], (source, "size", axis), source.size[axis])
                within = within & fits if within else fits
            if axis == COLUMNS and run:
                run = None if border else run._replace(first=run.first - op.before[1] * run.depth)
        mask = place.mask & within if within else place.mask
        value = self.read(source, place._replace(y=index[0], x=index[1], mask=mask, run=run), dtype)
        if not within or self.zero_if_masked(node):
            return value
        return value.where(
            within, self.code.number((node, "value"), op.value, node.dtype).to(dtype)
        )

    def _folded(self, node: Node, op: Pad, axis: Axis, index: Value) -> Value:
        """A table has the row or column that stands for each. Testing for the ends is slower."""
        span = self.site.spans[node][axis]

        def folded() -> Array:
            wanted = np.arange(span.start, span.start + max(span.size, 1)) - op.before[axis]
            return fold(wanted, node.inputs[0].size[axis], op.border).astype(INT32)

        at = index - self.code.number((node, "start", axis), span.start)
        entry = self.site.table(self.code, node, (axis, span), folded).plus(at)
        return entry.load(self._below(at, (node, "span", axis), span.size))

    def _below(self, index: Value, key: Any, limit: int) -> Value:
        return (index >= 0) & (index < self.code.number(key, limit))

    def _resampled(self, node: Node, op: Resample, place: Place) -> Value:
        code, site, source = self.code, self.site, node.inputs[0]
        outputs, inputs, at = node.size[op.axis], source.size[op.axis], (place.y, place.x)[op.axis]

        def table(part: int, dtype: np.dtype[Any]) -> Value:
            return site.table(
                code, node, part, lambda: op.table(outputs, inputs)[part].astype(dtype)
            )

        fits, total = self._below(at, (node, "size", op.axis), outputs), None
        for tap in range(op.taps):
            index = table(0, INT32).plus(at * op.taps + tap).load(fits)
            moved = place._replace(x=index, run=None) if op.axis else place._replace(y=index)
            samples = self.read(source, moved)
            if op.taps == 1:
                return samples
            weight = table(1, node.dtype).plus(at * op.taps + tap).load(fits)
            total = samples.fma(weight, total) if total else samples * weight
        assert total
        return total

    def _shuffled(self, node: Node, op: Shuffle, place: Place) -> Value:
        channels, rows, columns = op.table.shape
        # Masked lanes may lie before the image, and must not make a channel negative.
        (down, y), (across, x) = (
            (at.at_least(0) if size > 1 else at).digit(size)
            for at, size in ((place.y, rows), (place.x, columns))
        )
        first = int(op.table.flat[0])
        steps = [int(np.diff(op.table, axis=axis).max(initial=0)) for axis in range(3)]
        if np.array_equal(op.table, first + np.tensordot(steps, np.indices(op.table.shape), 1)):
            channel = place.channel * steps[0] + first
            for index, step in zip((down, across), steps[1:], strict=True):
                channel = channel + index * step if step else channel
        else:
            table = self.site.table(self.code, node, "table", lambda: op.table.astype(INT32))
            at = (place.channel * rows + down) * columns + across
            channel = table.plus(at).load((at >= 0) & (at < channels * rows * columns))
        moved = place._replace(y=y, x=x, run=place.run if columns == 1 else None)
        return self.read(node.inputs[0], _in_channel(moved, channel))

    def _reduced(self, node: Node, op: Reduce, place: Place) -> Value:
        code, source = self.code, node.inputs[0]
        first = self.read(source, _in_channel(place, code.full(0, INT32)))
        total, label = (Variable(_spread(each, place)) for each in (first, first.like(0)))
        with code.loop(op.inputs - 1, loop_unroll_factor=4) as number:
            samples, best = self.read(source, _in_channel(place, number + 1)), total.value
            better = samples.compare(">=" if op.function == "last argmax" else ">", best)
            label.value = (number + 1).to(node.dtype).where(better, label.value)
            total.value = best + samples if op.function == "sum" else maximum(best, samples)
        found = total.value
        return found.where(found.is_nan(), label.value) if "arg" in op.function else found


_FORMULAS: dict[type, Callable[..., Value]] = {
    Pointwise: Reader._pointwise,
    Rescale: Reader._pointwise,
    Stencil: Reader.window,
    Maximum: Reader.window,
    Conv: Reader.window,
    Resample: Reader._resampled,
    Shuffle: Reader._shuffled,
    Reduce: Reader._reduced,
}


def _in_channel(place: Place, channel: Value) -> Place:
    return place._replace(
        channel=channel, run=place.run if place.run and place.run.depth == 1 else None
    )


def _spread(value: Value, place: Place) -> Value:
    """`value` in the shape of the whole tile, as a loop must carry it."""
    return value.code.let(f"tl.broadcast({value}, {place.mask})[0]", value.dtype)
