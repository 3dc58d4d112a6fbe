"""What is asked of each kind of statistic."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from haloband.planner.graph import Node
from haloband.planner.image import Array
from haloband.workers.cpu.abi import PLANES, Variant
from haloband.workers.cpu.cache import leaf_function


class Found(NamedTuple):
    """A statistic of one frame."""

    pixel: Array
    search: Any = None
    """What the next pass of a search needs."""


Statistics = dict[tuple[int, int], Found]
"""By stage and frame."""


@dataclass(frozen=True)
class Gatherer(ABC):
    """Gathers one statistic of a run of frames."""

    node: Node
    earlier: list[Found]
    """The pass before, for each frame; empty if there is none."""

    @abstractmethod
    def part(self, samples: Array) -> Array:
        """What a strip adds, by frame and then by channel."""

    @abstractmethod
    def combined(self, a: Array, b: Array) -> Array: ...

    @abstractmethod
    def concluded(self, whole: Array) -> list[Found]:
        """For each frame."""


def tallied(leaf: str, samples: Array, bins: tuple[int, ...], *arguments: int) -> Array:
    """The `bins` of each frame and channel, as `leaf` fills them."""
    planes = np.array((samples.ctypes.data, *samples.shape, *samples.strides), PLANES)
    tallies = np.zeros((*samples.shape[:2], *bins), np.int64)
    function = leaf_function(Variant(leaf, samples.dtype.str))
    function(planes.ctypes.data, tallies.ctypes.data, *arguments)
    return tallies
