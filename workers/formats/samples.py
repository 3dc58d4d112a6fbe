"""From samples as a file stores them to what they stand for. Each function wraps a reader."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from haloband.planner.image import Array, Image
from haloband.planner.recipe import marker
from haloband.workers.formats.stored import Index, Stored, choose, swap

NAN = float("nan")


def interpret(stored: Stored, channels: Sequence[int | str] | None) -> Stored:
    """`stored`, whose axes are known, with all that it declares applied."""
    if stored.white is not None:
        stored = _inverted(stored, stored.white)
    if stored.palette is not None:
        stored = _colored(stored, stored.palette)
    if stored.scaling or stored.mask:
        stored = _physical(stored)
    if stored.orientation != 1:
        stored = _upright(stored)
    return _selected(stored, channels) if channels else stored


def _axis(stored: Stored, name: str) -> int:
    return (stored.axes or "").find(name)


def _marker(stored: Stored) -> float | None:
    return marker(Image((1, 1), "YX", stored.dtype, stored.nodata))


def _inverted(stored: Stored, white: int) -> Stored:
    def read(index: Index) -> Array:
        pixels = stored.read(index)
        return ~pixels if pixels.dtype == bool else white - pixels

    missing = _marker(stored)
    nodata = None if missing is None or missing > white else white - missing
    return replace(stored, read=read, nodata=nodata, copies=stored.copies + 1)


def _colored(stored: Stored, palette: Array) -> Stored:
    """Adds a last axis of colours."""
    missing, mask, count = _marker(stored), stored.mask, palette.shape[1]
    if missing is not None and missing < len(palette):
        palette = palette.astype(np.float32)
        palette[int(missing)] = NAN

    def read(index: Index) -> Array:
        values = stored.read(index[:-1])
        colors: Array = palette[values.view(np.uint8) if values.dtype == bool else values]
        return colors[..., index[-1]]

    return replace(
        stored,
        shape=(*stored.shape, count),
        axes=f"{stored.axes}C",
        dtype=palette.dtype,
        read=read,
        mask=mask and (lambda index: mask(index[:-1])[..., None]),
        chunks=(*stored.chunks, count),
        copies=1 + stored.copies / count,
        nodata=NAN if palette.dtype.kind == "f" else None,
    )


def _physical(stored: Stored) -> Stored:
    """Floats, scaled, with NaN where a sample is missing."""
    dtype = np.result_type(stored.dtype, np.float32)
    missing, axis = _marker(stored), _axis(stored, "C")

    def by_channel(values: Sequence[float], index: Index) -> Any:
        if len(values) == 1:
            return np.float64(values[0])
        return np.reshape(values[index[axis]], swap((1,) * len(index), axis, -1))

    def read(index: Index) -> Array:
        pixels = stored.read(index)
        if stored.scaling:
            factor, offset = (by_channel(values, index) for values in stored.scaling)
            # In float64, since an offset may cancel most of a sample.
            values = pixels * factor
            values += offset
            result: Array = values.astype(dtype, copy=False)
        else:
            result = pixels.astype(dtype)
        if missing is not None:
            result[pixels == missing] = NAN
        if stored.mask:
            np.copyto(result, NAN, where=stored.mask(index))
        return result

    holes = stored.mask or stored.nodata is not None
    extra = stored.copies * stored.dtype.itemsize + 2 + 8 * bool(stored.scaling)
    return replace(
        stored,
        dtype=dtype,
        read=read,
        nodata=NAN if holes else None,
        copies=1 + extra / dtype.itemsize,
    )


def _upright(stored: Stored) -> Stored:
    y, x = _axis(stored, "Y"), _axis(stored, "X")
    flipped = {2: [x], 3: [y, x], 4: [y], 6: [y], 7: [y, x], 8: [x]}.get(stored.orientation, [])
    turned = stored.orientation > 4

    def turn(values: tuple[Any, ...]) -> tuple[Any, ...]:
        return swap(swap(values, y, values[x]), x, values[y]) if turned else values

    def read(index: Index) -> Array:
        index = turn(index)
        for axis in flipped:
            length, span = stored.shape[axis], index[axis]
            index = swap(index, axis, slice(length - span.stop, length - span.start))
        pixels = np.flip(stored.read(index), tuple(flipped))
        # Leaves read rows fastest when they are contiguous.
        return np.ascontiguousarray(pixels.swapaxes(y, x) if turned else pixels)

    meaning = stored.meaning
    if turned:
        scales = {{"Y": "X", "X": "Y"}.get(k, k): v for k, v in meaning.scales.items()}
        meaning = replace(meaning, scales=scales, dpi=meaning.dpi and meaning.dpi[::-1])
    return replace(
        stored,
        shape=turn(stored.shape),
        chunks=turn(stored.chunks),
        read=read,
        meaning=meaning,
        copies=max(stored.copies, 2),
    )


def _selected(stored: Stored, wanted: Sequence[int | str]) -> Stored:
    axis = _axis(stored, "C")
    count = stored.shape[axis] if axis >= 0 else 1
    names = [channel.name or "" for channel in stored.meaning.channels] or [""] * count
    chosen = [choose("channel", each, names) for each in wanted]
    if chosen == list(range(count)):
        return stored
    if axis < 0:
        grey = replace(
            stored,
            shape=(*stored.shape, 1),
            chunks=(*stored.chunks, 1),
            axes=f"{stored.axes}C",
            read=lambda index: stored.read(index[:-1])[..., None],
            meaning=replace(stored.meaning, color=None, profile=None),
        )
        return _selected(grey, wanted)
    low, high = min(chosen), max(chosen) + 1
    apart = stored.chunks[axis] == 1

    def read(index: Index) -> Array:
        numbers = chosen[index[axis]]
        if apart:
            planes = [stored.read(swap(index, axis, slice(n, n + 1))) for n in numbers]
            return np.concatenate(planes, axis)
        pixels = stored.read(swap(index, axis, slice(low, high)))
        return pixels.take(np.subtract(numbers, low), axis)

    return replace(
        stored,
        shape=swap(stored.shape, axis, len(chosen)),
        read=read,
        meaning=stored.meaning.selected(chosen),
        copies=1 + stored.copies * (1 if apart else count / len(chosen)),
    )
