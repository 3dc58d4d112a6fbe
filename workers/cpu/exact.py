"""The exact path for Fourier tiles: those with samples that are not finite, or too unequal.

It works in float64, and gives each class of magnitude its own transform whose result is kept only
where that class is within the kernel's reach. So zeros stay zero, and nothing is felt from afar.
"""

import ctypes
import functools
import threading
from collections.abc import Iterator

import numpy as np

from haloband.planner.graph import FLOAT64
from haloband.planner.image import Array
from haloband.planner.ops import TRUSTED, Fourier
from haloband.workers.cpu import abi
from haloband.workers.cpu.cache import LEAF
from haloband.workers.cpu.tiles import Tiles

CLASS_RANGE = 1e-6
"""The faintest member of a class, over its brightest."""
FEW = 12
"""Up to this many samples are spread by hand rather than transformed."""
KEPT_BYTES = 16 << 20

failures = threading.local()
"""`error` is what this thread's last exact tile raised: it cannot pass through machine code."""


class ExactPath:
    def __init__(self, op: Fourier, tiles: Tiles) -> None:
        self._tiles, self._kernel = tiles, op.weights[0]
        self._op = Fourier(op.weights, transform=op.transform)
        self._spectra: dict[object, Array] = {}
        self.callback = LEAF(self._called)

    @functools.cached_property
    def _wide(self) -> Tiles:
        return Tiles(self._op, FLOAT64)

    def _called(self, work: int, arena: int, rows: int, columns: int) -> None:
        """Replaces the samples of a work area with results, of which so many are in the image."""
        try:
            tiles = self._tiles
            samples = tiles.samples(_array_at(work, tiles.count, tiles.dtype))
            pair = samples.astype(float, order="C").reshape(2, tiles.rows, tiles.columns)
            with np.errstate(all="ignore"):
                result = self._correlate(pair, rows, columns)
                pair[:, : result.shape[1], : result.shape[2]] = result
                samples[...] = pair.reshape(samples.shape)
            _array_at(arena, 1, abi.HEADER)["unfinished"] -= 1
        except BaseException as error:
            failures.error = error

    def _correlate(self, pair: Array, rows: int, columns: int) -> Array:
        finite = np.isfinite(pair)
        if finite.all():
            return self._finite(pair, rows, columns)
        result = self._finite(np.where(finite, pair, 0), rows, columns)
        for sign in (1, -1):
            infinite = pair == sign * np.inf
            if infinite.any():
                for name, taps in (("positive", self._kernel > 0), ("negative", self._kernel < 0)):
                    result[self._reached(infinite, taps, name)] += (
                        sign * np.inf * (1 if name == "positive" else -1)
                    )
        result[self._reached(np.isnan(pair), self._kernel != 0, "all")] = np.nan
        return result

    def _finite(self, pair: Array, rows: int, columns: int) -> Array:
        peak = max(pair.max(), -pair.min())
        result = self._sums(pair, self._kernel, "all")
        doubtful = ~(
            np.abs(result)
            >= TRUSTED[self._tiles.dtype.itemsize] * peak * self._tiles.layout["gain"]
        )
        doubtful[:, rows:] = doubtful[0, :, columns:] = False
        doubtful[1, :, max(columns - result.shape[2], 0) :] = False
        if doubtful.any():
            reached = self._reached(pair != 0, self._kernel != 0, "all")
            result[~reached] = 0
            if (doubtful & reached).any():
                result[...] = 0
                for number, weights in enumerate(_classes(self._kernel)):
                    for samples in _classes(pair):
                        reached = self._reached(samples != 0, weights != 0, number)
                        result += np.where(reached, self._sums(samples, weights, number), 0)
        return result

    def _reached(self, chosen: Array, taps: Array, name: object) -> Array:
        """The outputs that have one of `taps` on a `chosen` sample."""
        return self._sums(chosen, taps, ("reach", name)) > 0.5

    def _sums(self, pair: Array, kernel: Array, name: object) -> Array:
        if np.count_nonzero(pair) <= FEW:
            return _spread(pair, kernel)
        spectrum = self._spectra.get(name)
        if spectrum is None:
            spectrum = self._wide.spectrum(kernel)
            if (len(self._spectra) + 1) * spectrum.nbytes <= KEPT_BYTES:
                self._spectra[name] = spectrum
        return self._wide.correlate(pair, spectrum)


def _spread(pair: Array, kernel: Array) -> Array:
    (_, rows, columns), (height, width) = pair.shape, kernel.shape
    result = np.zeros((2, rows - height + 1, columns - width + 1))
    for half, y, x in zip(*np.unravel_index(np.flatnonzero(pair), pair.shape), strict=True):
        part = result[half, max(y - height + 1, 0) : y + 1, max(x - width + 1, 0) : x + 1]
        turned = kernel[min(y, height - 1) :: -1, min(x, width - 1) :: -1]
        part += pair[half, y, x] * turned[: part.shape[0], : part.shape[1]]
    return result


def _classes(values: Array) -> Iterator[Array]:
    """Arrays that add up to `values`, each holding one class of magnitude."""
    sizes = np.abs(values)
    while peak := sizes.max():
        members = sizes >= max(peak * CLASS_RANGE, 5e-324)
        yield np.where(members, values, 0)
        sizes[members] = 0


def _array_at(address: int, count: int, dtype: np.dtype[np.generic]) -> Array:
    return np.asarray((ctypes.c_uint8 * (count * dtype.itemsize)).from_address(address)).view(dtype)
