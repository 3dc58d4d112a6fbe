"""Segments the nuclei in a microscope image with a U-Net, into pyramidal OME-Zarr."""

import argparse
from pathlib import Path

import numpy as np
import tifffile
from showing import middle, save_pair

import haloband as hb

AREA = 3600
"""Pixels of an invented slide for each nucleus."""
REACH = 24


def segment(source: Path, target: Path, model: Path | None, channel: str) -> hb.Report:
    """The model gives a logit for each pixel. With none, what is bright after a blur is marked."""
    scores = {"op": "onnx", "model": model} if model else "gaussian:sigma=1.5"
    steps = ["standardize", scores, "sigmoid", "threshold:value=0.5"]
    options = {"channels": channel, "format": "ome-zarr", "pyramid": True, "overwrite": True}
    return hb.run(source, target, steps, **options)


def invent(path: Path, size: int) -> Path:
    """Stained nuclei at 0.65 µm a pixel: grainy ellipses, out of focus, with photon noise."""
    random, side = np.random.default_rng(3), 2 * REACH
    stain = np.zeros((size + side, size + side), np.float32)
    y, x = np.mgrid[-REACH:REACH, -REACH:REACH]
    for top, left in random.integers(0, size, (size * size // AREA, 2)):
        turned = (x + 1j * y) * np.exp(1j * random.uniform(0, np.pi))
        inside = np.hypot(turned.real / random.uniform(13, 20), turned.imag / 12) < 1
        if not (place := stain[top : top + side, left : left + side])[inside].any():
            place[inside] = random.uniform(350, 900)
    stain = stain[REACH:-REACH, REACH:-REACH]
    grain = 1 + hb.gaussian_filter(random.standard_normal(stain.shape, np.float32), 1.5)
    photons = random.poisson(120 + hb.gaussian_filter(stain * grain.clip(0), 1.2))
    notes = {"PhysicalSizeY": 0.65, "PhysicalSizeX": 0.65, "Channel": {"Name": "DAPI"}}
    tifffile.imwrite(path, photons.astype("uint16"), tile=(512, 512), metadata=notes, ome=True)
    return path


def draw(path: Path, stain: np.ndarray, mask: np.ndarray) -> None:
    low, high = np.percentile(stain, [1, 99.9])
    plain = ((stain - low) / (high - low))[..., None] * (150, 200, 320)
    outline = np.abs(hb.uniform_filter(mask, 3) - 0.5) < 0.4
    save_pair(path, plain, np.where(outline[..., None], (255, 190, 40), plain))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path)
    parser.add_argument("--source", type=Path, help="without it, slide.ome.tif is invented")
    parser.add_argument("--size", type=int, default=3000, help="of the invented slide")
    parser.add_argument("--channel", default="0", help="of the nuclear stain: a number or a name")
    parser.add_argument("--model", type=Path, help="an ONNX U-Net; without it, a blur")
    parser.add_argument("--picture", type=Path, help="where to draw the middle, before and after")
    given = parser.parse_args()
    source = given.source or invent(given.target.with_name("slide.ome.tif"), given.size)
    report = segment(source, given.target, given.model, given.channel)
    print(f"{given.target}: {report.shape} {report.dtype} in {report.seconds:.2f} s")
    if given.picture:
        draw(given.picture, middle(source, channels=given.channel), middle(given.target))


if __name__ == "__main__":
    main()
