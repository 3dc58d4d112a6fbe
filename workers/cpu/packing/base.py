"""What is asked of each operation's packer."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from haloband.planner.graph import Node
from haloband.planner.image import Array
from haloband.planner.ranges import ceil_to
from haloband.planner.stages import Stage
from haloband.workers.cpu.abi import Along, Variant
from haloband.workers.cpu.buffers import aligned


class Request(NamedTuple):
    """A task that needs a leaf."""

    node: Node
    interleaved: bool
    dense: bool
    """Whether every view is one unbroken run of interleaved samples."""
    large: bool
    """Whether its result could be streamed past the cache, which spares reading its old bytes."""
    variant: Callable[..., Variant]
    """Takes a leaf's name, what its lanes run along, and its shape."""

    @property
    def along_rows(self) -> Along:
        return "flat" if self.interleaved else "x"


class Packed(NamedTuple):
    """A leaf and what it needs."""

    variant: Variant
    fields: Mapping[str, int | Array] = {}
    """Of its call. An array stands for its address."""
    scratch: int = 0
    """Bytes, which are the leaf's own for one call."""
    scratch_rows: int = 0
    """Or so many rows, each longer than a row of its input's window by two vectors."""


class Packer:
    """Chooses an operation's leaf and packs its weights. This one serves a bare formula."""

    def interleaved(self, node: Node, inherited: bool, stage: Stage) -> bool:
        """The layout that the leaf reads and writes, given that of its input."""
        return inherited

    def runs_flat(self, op: Any) -> bool:
        """Whether it needs every interleaved view to be one unbroken run."""
        return False

    def converts(self, op: Any, interleaved: bool) -> bool:
        """Whether the leaf converts what it loads, and so could read a stage's input."""
        return False

    def in_place(self, op: Any) -> bool:
        """Whether reading such an input where it lies beats copying it to a ring."""
        return True

    def pack(self, op: Any, request: Request) -> Packed:
        along = "channels" if request.interleaved and not request.dense else request.along_rows
        variant = request.variant("pointwise", along)
        return Packed(streaming(variant) if request.large and along != "channels" else variant)


def streaming(variant: Variant) -> Variant:
    return variant._replace(views=(variant.views[0]._replace(streams=True), *variant.views[1:]))


def least_waste(count: int, sizes: range, lanes: int = 1) -> int:
    """The size whose blocks of so many `lanes` pad `count` least; the largest, if several do."""
    return min(sizes, key=lambda size: (ceil_to(count, size * lanes), -size))


def in_blocks(weights: Array, block: int, dtype: Any) -> Array:
    """(groups, outputs, ...) as (groups, blocks, ..., block), with zeros filling the last block."""
    groups, outputs, *rest = weights.shape
    blocks = -(-outputs // block)
    filled = np.pad(weights, [(0, 0), (0, blocks * block - outputs), *[(0, 0)] * len(rest)])
    packed = aligned(filled.size, dtype).reshape(groups, blocks, *rest, block)
    packed[...] = np.moveaxis(filled.reshape(groups, blocks, block, *rest), 2, -1)
    return packed
