"""Choosing how to correlate: stencil, separable, box sums or Fourier tiles.

The choice rests on the kernel and the whole image alone, so banding cannot change the bits.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np

from haloband.planner.boxes import BoxSum
from haloband.planner.devices import Device
from haloband.planner.gpu.chip import ChipFourier, fits_on_chip
from haloband.planner.graph import Node
from haloband.planner.image import Array
from haloband.planner.kernels import Kernel, drifts, low_rank
from haloband.planner.ops import (
    Fourier,
    Pair,
    Stencil,
    pad,
    pointwise,
    slide,
    slide_widely,
    transform_work,
)
from haloband.planner.ranges import AXES, Axis, ceil_to

PASS = 4.0
"""The cost of storing a row and loading it again, in multiply-adds a sample."""
MOST_TAPS = 640
"""A longer sum in float32 could miss the accuracy promised."""
SHORT_SUM = 7
"""A longer line of equal weights is summed as a box."""
BOX_ROWS = 192
"""The equal terms of a taller box would drift in float32."""
TRANSFORMS = np.array([16, *sorted(base << shift for base in (32, 48) for shift in range(11))])
GPU_TAPS = {"line": 161, "matrix": 529}
"""A GPU takes more taps than these faster by transforms, or by sums of sums."""
GPU_SUM = 32
"""The most terms in one of those sums."""
GPU_TERMS = 3
"""Each separable term of a sum may need passes of its own through a GPU's memory."""
GPU_TRANSFORMS = 16 << np.arange(13)
GPU_TRANSFORM_WORK = 450.0
"""Multiply-adds that take as long as one sample of a tile."""


@dataclass(frozen=True)
class Method:
    work: float
    """Multiply-adds an output sample."""
    apply: Callable[[Node], Node]
    """Correlates an image that is already padded."""

    def then(self, other: "Method") -> "Method":
        return Method(self.work + other.work, lambda node: other.apply(self.apply(node)))


class Job(NamedTuple):
    size: Pair
    """Of the whole result."""
    itemsize: int
    device: Device


def choose(kernel: Kernel, job: Job, *, holes: bool) -> Method:
    """The fastest method."""
    # Overviews are made with a 2x2 mean. As a stencil, it keeps the bits of their resume records.
    if kernel.is_flat and not job.device.gpu and max(kernel.shape) != 2:
        return _box(kernel.shape, kernel.weight(0, 0))
    if len(kernel.factors) == 2:
        methods = [_two_passes(kernel, job)]
        if max(kernel.shape) <= 7:
            methods.append(_one_pass(kernel.dense(), job))
        return min(methods, key=_work)
    matrix = kernel.factors[0]
    best = _one_pass(matrix, job)
    most = 0 if 1 in matrix.shape else max(1, int(best.work / (sum(matrix.shape) + 2 * PASS)))
    most = min(most, GPU_TERMS) if job.device.gpu else most
    terms = low_rank(matrix, most, 5e-7 if job.itemsize == 4 else 2e-15, signed=not holes)
    if terms:
        separable = reduce(_sum, (_two_passes(term, job) for term in terms))
        return min(best, separable, key=_work)
    return best


def _work(method: Method) -> float:
    return method.work


def _sum(left: Method, right: Method) -> Method:
    return Method(
        left.work + right.work, lambda node: pointwise("add", left.apply(node), right.apply(node))
    )


def _two_passes(kernel: Kernel, job: Job) -> Method:
    if 1 in kernel.shape:
        return _one_pass(kernel.dense(), job)
    # A GPU's thread can keep the rows that it has summed, but not see its neighbours' columns.
    first, second = reversed(kernel.factors) if job.device.gpu else kernel.factors
    if Kernel((first,)).is_flat:
        power, rest = _parted(first[0, 0])
        first, second = np.full_like(first, power), second * rest
    return _one_pass(first, job).then(_one_pass(second, job))


def _one_pass(matrix: Array, job: Job) -> Method:
    return min((_on_a_gpu if job.device.gpu else _on_a_cpu)(matrix, job), key=_work)


def _on_a_cpu(matrix: Array, job: Job) -> Iterator[Method]:
    taps, is_line = np.count_nonzero(matrix), 1 in matrix.shape
    if is_line and Kernel((matrix,)).is_flat:
        yield _stencil(matrix) if taps <= SHORT_SUM else _box(matrix.shape, matrix[0, 0])
        return
    if _sums_well(matrix, MOST_TAPS):
        yield _stencil(matrix)
    if taps > (MOST_TAPS if is_line else 81):
        yield _fourier(matrix, job)


def _on_a_gpu(matrix: Array, job: Job) -> Iterator[Method]:
    is_line = 1 in matrix.shape
    if _sums_well(matrix, GPU_TAPS["line" if is_line else "matrix"]):
        yield _stencil(matrix)
    elif is_line and Kernel((matrix,)).is_flat:
        power, rest = _parted(matrix[0, 0])
        yield _sums_of_sums(1 if matrix.shape[1] > 1 else 0, matrix.size, 1, power).then(
            _scaling(rest)
        )
    else:
        yield _fourier(matrix, job)
    if fits_on_chip(matrix.shape, job.itemsize) and not is_line:
        op = ChipFourier(matrix[None])
        covered = math.prod(ceil_to(job.size[axis], op.tile(axis)) for axis in AXES)
        yield Method(op.work() * covered / math.prod(job.size) + PASS, lambda node: slide(node, op))


def _sums_well(matrix: Array, most: int) -> bool:
    return int(np.count_nonzero(matrix)) <= most and (1 in matrix.shape or not drifts(matrix[None]))


def _stencil(matrix: Array) -> Method:
    op = Stencil(matrix[None], skips_zeros=True)
    return Method(op.work() + PASS, lambda node: slide(node, op))


def _parted(weight: float) -> tuple[float, float]:
    """A power of two to weigh terms by, and the factor for their sum.

    Sums of whole numbers then stay exact, and those of huge numbers finite.
    """
    fraction, exponent = math.frexp(weight)
    return math.ldexp(0.5, exponent), 2 * fraction


def _scaling(factor: float) -> Method:
    if factor == 1:
        return Method(0, lambda node: node)
    return Method(1, lambda node: pointwise("mul", node, factor))


def _along(axis: Axis, value: int, other: int) -> Pair:
    return (other, value) if axis else (value, other)


def _box(shape: tuple[int, ...], weight: float) -> Method:
    if max(shape) == 1:
        return _scaling(weight)
    power, rest = _parted(weight)
    op = BoxSum(np.broadcast_to(power, (1, *shape)))
    sliding = slide_widely if shape[0] > BOX_ROWS else slide
    return Method(op.work() + PASS, lambda node: sliding(node, op)).then(_scaling(rest))


@lru_cache(1024)
def _sums_of_sums(axis: Axis, count: int, gap: int, weight: float) -> Method:
    """A GPU's sum of `count` samples that lie `gap` apart, from short sums."""
    if count == 1:
        return Method(1, _scaling(weight).apply)
    if count <= GPU_SUM:
        weights = np.full((1, *_along(axis, count, 1)), weight)
        op = Stencil(weights, (1, 1), _along(axis, gap, 1), True)
        return Method((op.work() if gap == 1 else 1.5 * count) + PASS, lambda node: slide(node, op))

    def cropped(before: int, after: int) -> Method:
        edges = _along(axis, -before * gap, 0), _along(axis, -after * gap, 0)
        return Method(0, lambda node: pad(node, *edges, "constant"))

    def in_groups(size: int) -> Method:
        groups, rest = divmod(count, size)
        whole = _sums_of_sums(axis, size, gap, weight)
        whole = whole.then(_sums_of_sums(axis, groups, gap * size, 1.0))
        if not rest:
            return whole
        last = cropped(count - rest, 0).then(_sums_of_sums(axis, rest, gap, weight))
        return _sum(last, cropped(0, rest).then(whole))

    return min(map(in_groups, range(GPU_SUM // 2, GPU_SUM + 1)), key=_work)


def _fourier(matrix: Array, job: Job) -> Method:
    """Tiles of the size that covers the result soonest, kept small enough to bound memory."""
    size, _, device = job
    sizes, usual, margin = (GPU_TRANSFORMS, 512, 2.0) if device.gpu else (TRANSFORMS, 768, 1.3)
    lengths, counts = [], []
    for axis, extent in enumerate(matrix.shape):
        fitting = sizes[extent <= sizes]
        fitting = fitting[: np.searchsorted(fitting, max(usual, margin * extent)) + 1]
        lengths.append(fitting)
        counts.append(np.ceil(size[axis] / ((fitting - extent + 1) * (1 + axis))) * (1 + axis))
    rows, columns = lengths[0][:, None], lengths[1]
    each = GPU_TRANSFORM_WORK * rows * columns if device.gpu else transform_work(rows, columns)
    work = np.outer(*counts) * each
    row, column = np.unravel_index(work.argmin(), work.shape)
    op = Fourier(matrix[None], transform=(int(lengths[0][row]), int(lengths[1][column])))
    return Method(work[row, column] / (size[0] * size[1]) + PASS, lambda node: slide(node, op))
