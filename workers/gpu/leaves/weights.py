"""A layer's weights, packed for the tensor cores: in the order of the loop that reads them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from haloband.planner.gpu.schedule import WIDE
from haloband.planner.image import Array
from haloband.planner.ops import Conv
from haloband.planner.ranges import ceil_to

LOW = 2.0**11
"""The low part of a split number is stored this much larger, to stay in float16's range."""
NORM = 14
"""Each output's weights are scaled to a norm just under this power of two."""


@dataclass(frozen=True)
class Blocking:
    """What a layer's bits depend on. It rests on the layer alone, and is never tuned."""

    op: Conv
    half: bool

    @cached_property
    def inputs(self) -> int:
        return int(self.op.weights.shape[1])

    @cached_property
    def outputs(self) -> int:
        return len(self.op.weights) // self.op.groups

    @property
    def wide(self) -> bool:
        return self.inputs >= WIDE

    @cached_property
    def across(self) -> int:
        """Output channels of a tile."""
        sizes = (256, 128, 64, 32, 16)[(not self.half) + (not self.wide) :]
        return min(sizes, key=lambda size: -(-self.outputs // size) * (size + 40))

    @cached_property
    def down(self) -> int:
        """Kernel rows in one turn of the loop, which lets output rows share their loads."""
        rows = int(self.op.weights.shape[2])
        shares = self.op.stride[0] == self.op.dilation[0] == 1 and rows <= 5
        return rows if self.wide and shares and self.across <= 64 else 1

    @cached_property
    def deep(self) -> int:
        """Terms of one product."""
        terms = self.inputs if self.wide else int(self.op.weights[0].size)
        sizes = (64, 32, 16)[not (self.half and self.wide and self.down == 1) :]
        return min(sizes, key=lambda size: -(-terms // size) * (size + 6))

    @property
    def blocks(self) -> int:
        """Tiles across the outputs of one group."""
        return -(-self.outputs // self.across)

    @property
    def columns(self) -> int:
        return self.op.groups * self.blocks * self.across

    def _filled(self) -> Array:
        """(columns, inputs, y, x). Spare columns repeat real ones with other signs.

        They are never stored. They show how large the inputs are, even where real outputs cancel.
        """
        grouped = self.op.weights.astype(float).reshape(self.op.groups, self.outputs, -1)
        filled = grouped[:, np.arange(self.blocks * self.across) % self.outputs]
        spare = filled[:, self.outputs :]
        spare *= np.random.default_rng(0).choice([-1.0, 1.0], spare.shape[1:])
        return filled.reshape(self.columns, *self.op.weights.shape[1:])

    @cached_property
    def scales(self) -> Array:
        """By column: the power of two that its stored weights are to be multiplied by."""
        norms = np.linalg.norm(self._filled().reshape(self.columns, -1), axis=1)
        scales: Array = np.ldexp(1.0, np.clip(np.frexp(norms)[1] - NORM, -120, 120))
        return scales

    @property
    def gain(self) -> float:
        """The most that any output's weights add up to, signs aside."""
        return float(np.abs(self.op.weights).sum(axis=(1, 2, 3), dtype=float).max())

    def plain(self) -> Array:
        """Float32, as (turn, column, term)."""
        return self._in_turns(self._filled()).astype(np.float32)

    def split(self) -> Array:
        """Float16, as (turn, part, column, term). There is a low part unless `half` is set."""
        scaled = self._in_turns(self._filled() / self.scales[:, None, None, None])
        high = scaled.astype(np.float16)
        parts = [high] if self.half else [high, ((scaled - high) * LOW).astype(np.float16)]
        return np.stack(parts, axis=1)

    def _in_turns(self, weights: Array) -> Array:
        """Wide layers go by chunk of channels, kernel column and kernel row; others by tap."""
        if not self.wide:
            weights = weights.transpose(0, 2, 3, 1).reshape(self.columns, -1, 1, 1)
        _, terms, rows, columns = weights.shape
        padded = np.pad(weights, [(0, 0), (0, ceil_to(terms, self.deep) - terms), (0, 0), (0, 0)])
        chunks = padded.reshape(self.columns, -1, self.deep, rows, columns)
        return chunks.transpose(1, 4, 3, 0, 2).reshape(-1, self.columns, self.deep)
