"""Counting the digits of samples that are on a GPU."""

import threading
from collections.abc import Sequence

import numpy as np
import torch

from haloband.planner.gpu.memory import HISTOGRAMS
from haloband.planner.image import Array
from haloband.planner.layers.statistics import BINS, DIGIT
from haloband.workers.gpu.card import NUMPY_TYPES, card_of
from haloband.workers.gpu.kernels import Launches
from haloband.workers.gpu.leaves.code import INT32, INT64, Call, Code, Value

SAMPLES, WARPS = 1024, 4
"""Of a program."""
_turn = threading.Lock()
"""Plans count one table, however many threads there are."""


def histograms(samples: torch.Tensor, prefixes: Array, settled: int) -> Array:
    """What the CPU's `histogram` leaf gives."""
    card, counts = card_of(samples.device), np.empty((*prefixes.shape, BINS), np.int64)
    with _turn, card.current():
        table = card.empty((HISTOGRAMS // prefixes.shape[2], *counts.shape[2:]), INT64)
        for plane in np.ndindex(prefixes.shape[:2]):
            call = _counting(samples[plane], prefixes[plane].tolist(), settled, table.zero_())
            Launches(card, [call])((), card.stream())
            torch.from_numpy(counts[plane]).copy_(table.sum(0))
        del table
    return counts


def _counting(
    plane: torch.Tensor, sought: Sequence[int], settled: int, table: torch.Tensor
) -> Call:
    """Programs take turns with the copies of `table`, since adding to one word is slow."""
    code, dtype = Code(), NUMPY_TYPES[plane.dtype]

    def number(name: object, value: int) -> Value:
        return code.number(name, value, INT64)

    index = code.program().to(INT64) * SAMPLES + code.lanes(SAMPLES)
    x, y = index.digit(number("width", plane.shape[1]))
    at = y * number("row", plane.stride(0)) + x * number("column", plane.stride(1))
    there = y < number("height", len(plane))
    values = code.pointer(plane.data_ptr(), dtype, dtype.itemsize).plus(at).load(there)
    bits, width = values.reinterpreted(), 8 * dtype.itemsize
    key = bits.binary("^", bits >> width - 1 | -(1 << width - 1))
    place = (key >> width - settled - DIGIT & (1 << DIGIT) - 1).to(INT32)
    if settled:
        prefix, which = (key >> width - settled & (1 << settled) - 1).to(INT64), place.like(-1)
        for turn, each in reversed(list(enumerate(sought))):
            which = which.unless(prefix.compare("==", number(("prefix", turn), each)), turn)
        place, there = place + which * BINS, there & (which >= 0) & ~values.is_nan()
    else:
        place = place.unless(values.is_nan(), BINS - 1)
    own = code.program() % len(table) * table.stride(0)
    word = code.pointer(table.data_ptr(), INT64).plus(own + place)
    code.do(f"tl.atomic_add({word}, {code.full(1, INT64)}, {there}, 'relaxed')")
    return code.call("histogram", -(-plane.numel() // SAMPLES), WARPS)
