"""Counting the digits of samples that are on a GPU."""

import numpy as np
import torch

from haloband.planner.image import Array
from haloband.planner.layers.statistics import DIGIT


def histograms(samples: torch.Tensor, prefixes: Array, settled: int) -> Array:
    """What the CPU's `histogram` leaf gives."""
    counts = np.zeros((*prefixes.shape, (1 << DIGIT) + 1), np.int64)
    width = 8 * samples.itemsize
    for plane in np.ndindex(prefixes.shape[:2]):
        values, sought = samples[plane].ravel(), prefixes[plane].tolist()
        holes = values != values
        bits = values[~holes].view(getattr(torch, f"int{width}"))
        keys = bits ^ ((bits >> (width - 1)) | -(1 << width - 1))
        counts[plane][0, -1] = 0 if settled else int(holes.sum())
        for prefix in set(sought):
            chosen = keys
            if settled:
                chosen = keys[(keys >> (width - settled)) & ((1 << settled) - 1) == prefix]
            digits = (chosen >> (width - settled - DIGIT)) & ((1 << DIGIT) - 1)
            found = torch.bincount(digits, minlength=1 << DIGIT)
            counts[plane][sought.index(prefix), :-1] = found.cpu().numpy()
    return counts
