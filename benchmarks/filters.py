"""Filters beside the fastest OpenCV call that gives the same type of result.

python -m benchmarks.filters [--only PATTERN] [--out]
"""

import argparse
import re
from collections.abc import Iterator
from functools import partial

import cv2
import numpy as np

import haloband as hb
from benchmarks import limits
from benchmarks.harness import Table, Work

IMAGES = [
    ((1000, 1000), "float32", "float32"),
    ((2048, 2048), "float32", "float32"),
    ((3001, 4099), "float32", "float32"),
    ((10000, 10000), "float32", "float32"),
    ((1501, 1499, 3), "float32", "float32"),
    ((1000, 1000, 3), "uint8", "uint8"),
    ((4096, 4096), "uint8", "uint8"),
    ((2999, 2003, 3), "uint8", "float32"),
    ((5003, 4001), "uint16", "uint16"),
    ((2048, 2048), "uint16", "float32"),
    ((2000, 3000, 3), "uint16", "uint16"),
]
DEPTHS = {"uint8": cv2.CV_8U, "uint16": cv2.CV_16U, "float32": cv2.CV_32F}
BORDER = {"borderType": cv2.BORDER_REFLECT}
Case = tuple[str, Work, dict[str, Work], float]


def cases(image: np.ndarray, dtype: str, out: np.ndarray | None) -> Iterator[Case]:
    """A name, our call, the peer's calls, and the multiply-adds of a sample done directly."""
    random, depth = np.random.default_rng(1), DEPTHS[dtype]
    ours = {"dtype": dtype, "out": out}
    theirs = BORDER | {"dst": None if out is None else np.empty_like(out)}
    for size in (3, 5, 7, 9, 11, 15, 31, 63, 127):
        kernel = random.random((size, size), np.float32)
        kernel /= kernel.sum()
        peers = {"filter2D": partial(cv2.filter2D, image, depth, kernel, **theirs)}
        yield f"dense {size}", partial(hb.correlate, image, kernel, **ours), peers, size * size
    for sigma in (0.8, 2, 5, 12, 30):
        size = 2 * int(4 * sigma + 0.5) + 1
        bell = cv2.getGaussianKernel(size, sigma, cv2.CV_32F)
        peers = {"sepFilter2D": partial(cv2.sepFilter2D, image, depth, bell, bell, **theirs)}
        if image.dtype == dtype:
            peers["GaussianBlur"] = partial(cv2.GaussianBlur, image, (size, size), sigma, **theirs)
        yield (
            f"gaussian {sigma}",
            partial(hb.gaussian_filter, image, sigma, **ours),
            peers,
            2 * size,
        )
    for size in (3, 9, 25, 101):
        peers = {"boxFilter": partial(cv2.boxFilter, image, depth, (size, size), **theirs)}
        yield f"box {size}", partial(hb.uniform_filter, image, size, **ours), peers, 0
    if dtype != "float32":
        return

    def gradient(source: np.ndarray) -> np.ndarray:
        x, y = (cv2.Sobel(source, depth, dx, 1 - dx, **BORDER) for dx in (1, 0))
        return cv2.magnitude(x, y, x)

    def chain() -> np.ndarray:
        bell = cv2.getGaussianKernel(13, 1.5, cv2.CV_32F)
        edges = gradient(cv2.sepFilter2D(image, depth, bell, bell, **BORDER))
        return cv2.boxFilter(edges, depth, (5, 5), **theirs)

    def pipeline(*steps: str) -> Work:
        return partial(hb.Pipeline(steps), image, **ours)

    across = partial(cv2.Sobel, image, depth, 1, 0, **theirs)
    yield "sobel x", pipeline("sobel:axis=x"), {"Sobel": across}, 6
    yield "sobel", pipeline("sobel"), {"Sobel": partial(gradient, image)}, 12
    yield "chain", pipeline("gaussian:sigma=1.5", "sobel", "box:size=5"), {"three calls": chain}, 48


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern that names of cases must match")
    parser.add_argument("--out", action="store_true", help="both sides fill an existing array")
    parser.add_argument("--seconds", type=float, default=0.25, help="for each call of a case")
    arguments = parser.parse_args()
    print(f"OpenCV {cv2.__version__}")
    flops, rate = limits.describe()
    table = Table(arguments.seconds)
    for shape, source, dtype in IMAGES:
        image = np.empty(shape, source)
        out, filled = np.empty(shape, dtype) if arguments.out else None, False
        moved = image.size * (image.itemsize + np.dtype(dtype).itemsize)
        for name, ours, peers, work in cases(image, dtype, out):
            name = f"{name}, {'x'.join(map(str, shape))} {source}>{dtype}"
            if not re.search(arguments.only, name):
                continue
            if not filled:
                image[...], filled = (
                    np.random.default_rng(0).integers(0, 256, shape, np.uint8),
                    True,
                )

            def share(
                seconds: float, done: float = 2 * work * image.size, moved: int = moved
            ) -> str:
                return (
                    f"{done / seconds / flops:6.0%} of FMA, {moved / seconds / rate:4.0%} of copy"
                )

            table.compare(name, ours, peers, share)
    table.summary()


if __name__ == "__main__":
    main()
