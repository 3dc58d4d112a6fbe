"""PNG thumbnails of images of any size, in bounded memory."""

import itertools
import math
from contextlib import ExitStack, closing

import numpy as np
from imagecodecs import PNG, png_encode
from PIL import Image as Pillow

from haloband.planner.errors import RefusedError
from haloband.planner.image import Array, Box
from haloband.planner.options import Options
from haloband.planner.ranges import Span, ceil_to
from haloband.planner.recipe import marker
from haloband.workers.formats.faults import explained
from haloband.workers.formats.places import Place
from haloband.workers.formats.source import StoredSource, open_stored
from haloband.workers.formats.table import identify

SIDE = 768
"""Of the longer side, at most."""
SAMPLES = 2
"""Samples along each axis that are averaged into a pixel."""
BOX_BYTES = 16 << 20
LEAST_BYTES = 1 << 20
"""Rows this near each other are read together, which is quicker than a read for each."""
TAILS = (0.5, 99.5)
"""The percentiles that become black and white."""
RANKED = 1 << 17
"""Samples that they are taken from, at most."""


def thumbnail(source: StoredSource, *, eight_bit: bool = False) -> bytes:
    """The first frame, in grey or by its first three channels. Missing samples are transparent.

    Unless they are 8-bit, values are stretched to fill the range.
    """
    image, alpha = source.image, source.meaning.alpha
    colors = [channel for channel in range(image.channels) if channel != alpha]
    colors = colors[:3] if len(colors) >= 3 else colors[:1]
    samples = _sample(source, colors + ([] if alpha is None else [alpha]))
    eight_bit = eight_bit or source.own_dtype == np.uint8
    shades = samples[: len(colors)]
    known = np.isfinite(shades)
    _stretch(shades, *_window(shades.ravel() if known.all() else shades[known], eight_bit))
    if source.meaning.color == "cmyk":
        np.subtract(255, shades, out=shades)
    opacity = 255 * known.any(axis=0).astype(np.uint8)
    if alpha is not None:
        given = samples[-1]
        _stretch(given, 0, 255 if eight_bit else np.nanmax(given, initial=1))
        opacity = np.minimum(opacity, given.astype(np.uint8))
    planes = [*map(Pillow.fromarray, [*shades.astype(np.uint8), opacity])]
    picture = Pillow.merge("RGBA" if len(colors) == 3 else "LA", planes)
    picture.thumbnail((SIDE, SIDE), Pillow.Resampling.BOX)
    quick = {"filter": PNG.FILTER.UP, "strategy": PNG.STRATEGY.RLE}
    return bytes(png_encode(np.asarray(picture), level=1, **quick))


def own_axes(place: Place) -> str | None:
    """Those that a file names. A format may have reordered a result's, or added some."""
    with explained(RefusedError, "read", place), ExitStack() as stack:
        return open_stored(identify(place), place, Options(), stack).axes


def _stretch(values: Array, low: float, high: float) -> None:
    """To whole numbers from 0 to 255, in place. Halving keeps the widest range from overflowing."""
    with np.errstate(all="ignore"):
        values /= 2
        values -= low / 2
        values *= values.dtype.type(255 / (np.float64(high) / 2 - low / 2))
    # Unlike `clip`, `fmax` turns NaN into its bound.
    np.rint(np.fmin(np.fmax(values, 0, out=values), 255, out=values), out=values)


def _window(values: Array, eight_bit: bool) -> tuple[float, float]:
    if not values.size:
        return 0, 1
    least, most = float(values.min()), float(values.max())
    # Eight-bit values that are all this dark are labels.
    if eight_bit and least >= 0 and most > 32:
        return 0, 255
    some = np.random.default_rng(0).choice(values, RANKED) if values.size > RANKED else values
    low, high = map(float, np.percentile(some, TAILS, method="nearest"))
    return (low, high) if low < high else (least, most) if least < most else (least - 1, most + 1)


def _sample(source: StoredSource, channels: list[int]) -> Array:
    """A grid of samples as (channels, rows, columns), with NaN for those that are missing."""
    image, (tall, wide) = source.image, source.storage.chunk
    shrink = max(1, max(image.height, image.width) / (SAMPLES * SIDE))
    rows, columns = (
        ((np.arange(count := math.ceil(length / shrink)) + 0.5) * length / count).astype(int)
        for length in (image.height, image.width)
    )
    pixel = image.channels * image.dtype.itemsize
    height = ceil_to(max(1, LEAST_BYTES // (image.width * pixel)), tall)
    width = ceil_to(max(1, BOX_BYTES // (height * pixel)), wide)
    dtype = np.float32 if image.dtype.itemsize <= 2 else np.float64
    samples, nodata = np.empty((len(channels), len(rows), len(columns)), dtype), marker(image)
    with closing(source.reader()) as reader:
        for down, across in itertools.product(_runs(rows, height), _runs(columns, width)):
            ys, xs = rows[down], columns[across]
            spans = (Span(int(at[0]), int(at[-1]) + 1) for at in (ys, xs))
            pixels = reader.read(Box(Span(0, 1), *spans))[0]
            for plane, channel in zip(samples[:, down, across], channels, strict=True):
                picked = pixels[channel][ys - ys[0]].take(xs - xs[0], axis=1)
                plane[...] = np.abs(picked) if picked.dtype.kind == "c" else picked
                if nodata is not None:
                    plane[picked == nodata] = np.nan
    return samples


def _runs(positions: Array, size: int) -> list[slice]:
    """The runs of `positions` that lie in one block of `size`."""
    edges = [0, *(np.flatnonzero(np.diff(positions // size)) + 1).tolist(), len(positions)]
    return list(itertools.starmap(slice, itertools.pairwise(edges)))
