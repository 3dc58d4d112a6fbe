"""Other steps, types and shapes on the card, beside CuPy or PyTorch at float32.

python -m benchmarks.gpu.shapes [--only PATTERN]
"""

import argparse
import re
from collections.abc import Callable
from functools import partial

import cupy
import torch
from cupyx.scipy import ndimage, signal
from torch.nn import functional

import haloband as hb
from benchmarks.gpu import timing
from benchmarks.harness import Work


def step(
    text: str, shape: tuple[int, ...], axes: str, peer: Callable, dtype: str = "float32", **options
) -> tuple[Work, Work]:
    """`peer` takes and gives a CuPy array."""
    image = (cupy.random.random(shape, cupy.float32) * 255).astype(dtype)
    ours = partial(
        hb.Pipeline([text]), torch.from_dlpack(image), axes=axes, device="cuda", **options
    )
    return ours, partial(peer, image)


def blur(sigma: object) -> Callable:
    return lambda image: ndimage.gaussian_filter(image, sigma, output=cupy.float32)


def blur_with_holes(image: cupy.ndarray) -> cupy.ndarray:
    valid = image != 0
    return cupy.where(valid, blur(2)(image) / blur(2)(valid.astype(cupy.float32)), cupy.nan)


def by_torch(function: Callable) -> Callable:
    return lambda image: function(torch.from_dlpack(image))


def layer(shape: tuple[int, ...], outputs: int, size: int, **arguments) -> tuple[Work, Work]:
    x = torch.randn(shape, device="cuda")
    weight = torch.randn(outputs, shape[1] // arguments.get("groups", 1), size, size)
    arguments |= {"padding": size // 2 * arguments.get("dilation", 1)}
    pipeline = hb.Pipeline([{"op": "conv2d", "weight": weight.numpy(), **arguments}])
    return partial(pipeline, x, device="cuda"), partial(
        functional.conv2d, x, weight.cuda(), **arguments
    )


def starry(size: int) -> tuple[Work, Work]:
    """Every tile is summed directly. CuPy spreads each star's rounding over the whole image."""
    image, kernel = cupy.random.random(SQUARE, "f4"), cupy.random.random((size, size), "f4")
    image[::50, ::50] = 1e9
    pipeline = hb.Pipeline([{"op": "convolve", "kernel": kernel.get(), "mode": "constant"}])
    ours = partial(pipeline, torch.from_dlpack(image), device="cuda")
    return ours, partial(signal.fftconvolve, image, kernel, "same")


def between_percentiles(image: cupy.ndarray) -> cupy.ndarray:
    low, high = cupy.percentile(image, [1, 99]).astype("f4")
    return (image - low) / (high - low)


SQUARE = (8192, 8192)
CASES: dict[str, Callable[[], tuple[Work, Work]]] = {
    "Gaussian 2, 10007²": partial(step, "gaussian:sigma=2", (10007, 10007), "YX", blur(2)),
    "Gaussian 2, RGB uint8": partial(
        step, "gaussian:sigma=2", (4000, 6000, 3), "YXC", blur((2, 2, 0)), "uint8"
    ),
    "Gaussian 8, RGB uint8": partial(
        step, "gaussian:sigma=8", (4000, 6000, 3), "YXC", blur((8, 8, 0)), "uint8"
    ),
    "Gaussian 2, 100 channels last": partial(
        step, "gaussian:sigma=2", (1000, 1000, 100), "YXC", blur((2, 2, 0))
    ),
    "Gaussian 2, 20000 frames of 48²": partial(
        step, "gaussian:sigma=2", (20000, 48, 48), "NYX", blur((0, 2, 2))
    ),
    "Gaussian 2, float64": partial(
        step, "gaussian:sigma=2", SQUARE, "YX", lambda x: ndimage.gaussian_filter(x, 2), "float64"
    ),
    "Gaussian 2, nodata": partial(
        step, "gaussian:sigma=2", SQUARE, "YX", blur_with_holes, "uint8", nodata=0
    ),
    "Gaussian 40": partial(step, "gaussian:sigma=40", SQUARE, "YX", blur(40)),
    "box 101": partial(
        step, "box:size=101", SQUARE, "YX", lambda x: ndimage.uniform_filter(x, 101)
    ),
    "box 501": partial(
        step, "box:size=501", SQUARE, "YX", lambda x: ndimage.uniform_filter(x, 501)
    ),
    "Sobel": partial(
        step, "sobel", SQUARE, "YX", lambda x: cupy.hypot(ndimage.sobel(x, 0), ndimage.sobel(x, 1))
    ),
    "standardize, 64 channels": partial(
        step, "standardize", (1, 64, 1024, 1024), "NCYX", by_torch(functional.instance_norm)
    ),
    "softmax, 21 channels": partial(
        step, "softmax", (1, 21, 2048, 2048), "NCYX", by_torch(lambda x: x.softmax(1))
    ),
    "max pool 3, stride 2": partial(
        step,
        "max_pool:kernel_size=3,stride=2",
        (1, 64, 1024, 1024),
        "NCYX",
        by_torch(lambda x: functional.max_pool2d(x, 3, 2)),
    ),
    "3x3, 64 to 64, 2048²": partial(layer, (1, 64, 2048, 2048), 64, 3),
    "3x3, 64 to 3, 2048²": partial(layer, (1, 64, 2048, 2048), 3, 3),
    "7x7 stride 2, 3 to 64, 2048²": partial(layer, (1, 3, 2048, 2048), 64, 7, stride=2),
    "3x3 dilated, 96 to 96, 1000²": partial(layer, (1, 96, 1000, 1000), 96, 3, dilation=4),
    "1x1, 256 to 64, 1024²": partial(layer, (1, 256, 1024, 1024), 64, 1),
    "3x3, 512 to 512, 64 of 28²": partial(layer, (64, 512, 28, 28), 512, 3),
    "depthwise 3x3, 64, 1024²": partial(layer, (1, 64, 1024, 1024), 64, 3, groups=64),
    "depthwise 7x7, 384, 64 of 28²": partial(layer, (64, 384, 28, 28), 384, 7, groups=384),
    "dense 31, a star in every tile": partial(starry, 31),
    "dense 63, a star in every tile": partial(starry, 63),
    "percentiles": partial(
        step, "standardize:percentiles=[1,99]", SQUARE, "YX", between_percentiles
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern that names of cases must match")
    pattern = parser.parse_args().only
    timing.describe()
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    for name in filter(partial(re.search, pattern), CASES):
        ours, peer = CASES[name]()
        if timing.error(ours().nan_to_num(), torch.from_dlpack(peer()).nan_to_num()) > 3e-5:
            raise SystemExit(f"{name}: the results differ")
        mine, theirs = timing.best_times({"haloband": ours, "peer": peer}).values()
        print(
            f"{name:34} {mine * 1e3:8.3f} ms  peer {theirs * 1e3:8.3f} ms {theirs / mine:6.2f}x",
            flush=True,
        )


if __name__ == "__main__":
    main()
