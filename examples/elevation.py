"""Smooths an elevation model with holes into a cloud-optimised GeoTIFF."""

import argparse
from pathlib import Path

import numpy as np
import tifffile
from picture import land, tinted
from showing import middle, save_pair

import haloband as hb

NODATA = -9999


def smooth(source: Path, target: Path, sigma: float) -> hb.Report:
    """Holes are left out of every mean, and filled as far as the kernel reaches: 4 sigma."""
    step = {"op": "gaussian", "sigma": sigma, "fill_holes": True}
    return hb.run(source, target, [step], format="cog", overwrite=True)


def invent(path: Path, size: int) -> Path:
    """Noisy hills at 30 m a pixel in UTM zone 33, with the voids that radar leaves."""
    random = np.random.default_rng(11)
    metres = 3000 * land(random, size, size) + random.normal(0, 6, (size, size))
    voids = hb.gaussian_filter(random.standard_normal((size, size)), 4)
    metres[voids > 2.1 * voids.std()] = NODATA
    tags = [
        (33550, "d", 3, (30, 30, 0)),  # the pixel's size
        (33922, "d", 6, (0, 0, 0, 400_000, 5_200_000, 0)),  # the corner's place
        (34735, "H", 12, (1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, 32633)),  # the projection
        (42113, "s", 0, str(NODATA)),
    ]
    tifffile.imwrite(path, metres.astype("int16"), tile=(256, 256), extratags=tags)
    return path


def relief(heights: np.ndarray, low: float, high: float) -> np.ndarray:
    """Tinted by height and lit from the north-west. Holes are white."""
    level = (heights - low) / (high - low)
    light = 0.95 + 45 * sum(np.gradient(level))
    colours = tinted(0.46 + 0.54 * level) * np.nan_to_num(light, nan=1).clip(0.3, 1.5)[..., None]
    return np.nan_to_num(colours, nan=255)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path)
    parser.add_argument("--source", type=Path, help="without it, terrain.tif is invented")
    parser.add_argument("--size", type=int, default=2000, help="of the invented terrain")
    parser.add_argument("--sigma", type=float, default=2.5, help="in pixels")
    parser.add_argument("--picture", type=Path, help="where to draw the middle, before and after")
    given = parser.parse_args()
    source = given.source or invent(given.target.with_name("terrain.tif"), given.size)
    report = smooth(source, given.target, given.sigma)
    print(f"{given.target}: {report.shape} {report.dtype} in {report.seconds:.2f} s")
    if given.picture:
        before, after = middle(source), middle(given.target)
        ends = np.nanmin(after), np.nanmax(after)
        save_pair(given.picture, relief(before, *ends), relief(after, *ends))


if __name__ == "__main__":
    main()
