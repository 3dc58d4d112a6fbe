"""Fourier tiles as `leaves.transform` wants them: their passes, layout and spectra."""

import math
from typing import Any

import numpy as np

from haloband.planner.image import Array
from haloband.planner.ops import Fourier
from haloband.workers.cpu import abi
from haloband.workers.cpu.buffers import aligned
from haloband.workers.cpu.cache import leaf_address, leaf_function
from haloband.workers.cpu.unit import host_unit


class Tiles:
    """The tiles of one operation, in one type."""

    def __init__(self, op: Fourier, dtype: np.dtype[Any]) -> None:
        self.dtype, self.lanes = dtype, host_unit().lanes(dtype)
        self.rows, self.columns = op.transform
        self._variant = abi.Variant("transform", dtype.str)
        self._tables: list[Array] = []
        kernel = op.weights[0]
        self.layout = np.zeros((), abi.TILE)
        fields = {
            "rows": self.rows,
            "columns": self.columns,
            "output_rows": op.outputs(0),
            "output_columns": op.outputs(1),
            # One spare point keeps panels off the same cache sets.
            "pitch": (self.rows + 1) * 2 * host_unit().width,
            "down": self._passes(self.rows),
            "across": self._passes(self.columns),
            "transform": leaf_address(self._variant),
            "signed": kernel.min() < 0,
            "area": 2 * self.rows * self.columns,
            "gain": np.abs(kernel).sum(),
            "norm": np.linalg.norm(kernel),
        }
        for name, value in fields.items():
            self.layout[name] = value
        self.count = 2 * self.columns * (self.rows + 1 + self.lanes)
        """Samples in a work area: the panels, and one line of the transposed tile."""

    def samples(self, work: Array) -> Array:
        """A work area as (tile, row, panel, lane)."""
        panels = work[: 2 * self.columns * (self.rows + 1)].reshape(
            -1, self.rows + 1, 2, self.lanes
        )
        return panels.transpose(2, 1, 0, 3)[:, :-1]

    def spectrum(self, kernel: Array) -> Array:
        """What a tile's frequencies are multiplied by, in the order that they lie in."""
        lanes, down = self.lanes, _order(self.rows)
        across = np.fft.ifft(kernel, self.columns)
        packed = aligned(2 * self.rows * self.columns, self.dtype).reshape(
            -1, self.columns, 2, lanes
        )
        order = _order(self.columns)
        for start in range(0, self.columns, 128):
            gains = np.fft.ifft(across[:, order[start : start + 128]], self.rows, axis=0)[down]
            gains = gains.reshape(len(packed), lanes, -1).transpose(0, 2, 1)
            packed[:, start : start + 128, 0], packed[:, start : start + 128, 1] = (
                gains.real,
                gains.imag,
            )
        return packed

    def correlate(self, pair: Array, spectrum: Array) -> Array:
        """The valid part of the correlation of two tiles."""
        work = aligned(self.count, self.dtype)
        samples = self.samples(work)
        samples[...] = pair.reshape(samples.shape)
        leaf_function(self._variant)(
            work.ctypes.data, self.layout.ctypes.data, spectrum.ctypes.data, 0
        )
        rows, columns = int(self.layout["output_rows"]), int(self.layout["output_columns"])
        return samples[:, :rows, : math.ceil(columns / self.lanes)].reshape(2, rows, -1)[
            ..., :columns
        ]

    def _passes(self, length: int) -> int:
        records = []
        for radix in _radices(length)[:-1]:
            angles = np.outer(np.arange(length // radix), np.arange(radix)) * (-2 * np.pi / length)
            self._tables.append(np.stack([np.cos(angles), np.sin(angles)], -1).astype(self.dtype))
            length //= radix
            records += [radix, length, self._tables[-1].ctypes.data]
        self._tables.append(np.array([len(records) // 3, *records], np.int64))
        return int(self._tables[-1].ctypes.data)


def _radices(length: int) -> list[int]:
    """As few passes as possible, the innermost last."""
    radices = [abi.INNERMOST]
    while (rest := length // math.prod(radices)) > 1:
        fitting = [r for r in abi.RADICES if rest % r == 0 and rest // r != 2]
        radices.insert(0, max(fitting))
    return radices


def _order(length: int) -> Array:
    """The frequency that each place holds after the forward passes."""
    return np.arange(length).reshape(_radices(length)[::-1]).transpose().ravel()
