"""Before and after, side by side."""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import haloband as hb

SIZE = {"Y": 420, "X": 600}
GAP = 8


def middle(path: Path, shrink: int = 1, channels: str | None = None) -> np.ndarray:
    """The middle of any image that haloband reads, as floats. Holes are NaN."""
    whole, region = hb.plan(path, []).to_dict(), []
    for axis, most in SIZE.items():
        length, wanted = whole["shape"][whole["axes"].index(axis)], most // shrink
        start = max(length - wanted, 0) // 2
        region.append((start, min(start + wanted, length)))
    with tempfile.TemporaryDirectory() as folder:
        part = Path(folder) / "part.npy"
        hb.run(path, part, [], region=region, channels=channels, dtype="float32")
        return np.load(part).squeeze()


def save_pair(path: Path, before: np.ndarray, after: np.ndarray) -> None:
    """Each is rows, columns and three colours, from 0 to 255."""
    gap = np.full((len(before), GAP, 3), 255)
    pair = np.hstack([before, gap, after]).clip(0, 255).round().astype(np.uint8)
    Image.fromarray(pair).save(path, quality=85, subsampling=0)
