"""Draws an example picture: a noisy relief map of an invented coast.

python examples/picture.py picture.png
"""

import sys
from pathlib import Path

import imagecodecs
import numpy as np

HEIGHTS = [0.0, 0.44, 0.45, 0.47, 0.62, 0.8, 1.0]
COLOURS = [
    (8, 30, 80),
    (40, 120, 170),
    (225, 210, 160),
    (90, 150, 70),
    (40, 95, 50),
    (130, 110, 90),
    (250, 250, 250),
]


def land(random: np.random.Generator, height: int, width: int) -> np.ndarray:
    """Heights from 0 to 1."""
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
    spectrum = np.fft.rfft2(random.standard_normal((height, width))) / (frequency + 0.002) ** 2.1
    heights = np.fft.irfft2(spectrum, (height, width))
    return (heights - heights.min()) / np.ptp(heights)


def tinted(heights: np.ndarray) -> np.ndarray:
    return np.stack([np.interp(heights, HEIGHTS, c) for c in zip(*COLOURS, strict=True)], -1)


def picture(height: int = 1200, width: int = 1800) -> np.ndarray:
    random = np.random.default_rng(7)
    colour = tinted(land(random, height, width))
    return np.clip(colour + random.normal(0, 12, colour.shape), 0, 255).astype(np.uint8)


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(imagecodecs.png_encode(picture()))
