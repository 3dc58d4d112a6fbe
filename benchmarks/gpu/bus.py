"""A filter from host array to host array, beside the bus alone and beside CuPy.

python -m benchmarks.gpu.bus [--sides 2048 4096 8192 16384]

The bus moves the same bytes between pinned memory and the card: up and then down, and also both
ways at once, which no filter can beat.
"""

import argparse
from functools import partial
from itertools import product

import cupy
import numpy as np
import torch
from cupyx.scipy import ndimage

import haloband as hb
from benchmarks.gpu import timing
from benchmarks.harness import Work


def pinned_like(array: np.ndarray) -> np.ndarray:
    pinned = torch.empty(array.nbytes, dtype=torch.uint8, pin_memory=True).numpy()
    pinned = pinned.view(array.dtype).reshape(array.shape)
    pinned[...] = array
    return pinned


def works(image: np.ndarray) -> dict[str, Work]:
    here = [pinned_like(image) for _ in range(2)]
    source, target = (torch.from_numpy(each.view(np.uint8)) for each in here)
    there, streams = [source.cuda(), source.cuda()], [torch.cuda.Stream(), torch.cuda.Stream()]

    def bus(first: torch.cuda.Stream, second: torch.cuda.Stream) -> None:
        with first:
            there[0].copy_(source, non_blocking=True)
        with second:
            target.copy_(there[1], non_blocking=True)

    blur = partial(hb.gaussian_filter, sigma=2, dtype="same", device="cuda")
    dense = partial(hb.correlate, image, dtype="same", device="cuda", normalize=True)
    kernels = {size: np.random.default_rng(size).random((size, size)) for size in (3, 31)}
    return {
        "bus in turn": partial(bus, streams[0], streams[0]),
        "bus at once": partial(bus, *streams),
        "Gaussian 2": partial(blur, image),
        "Gaussian 2, fresh pages": lambda: blur(image, out=np.empty_like(image)),
        "Gaussian 2, pinned arrays": partial(blur, here[0], out=here[1]),
        "Gaussian 2 on the CPU": partial(blur, image, device="cpu"),
        "Gaussian 2 by CuPy": lambda: ndimage.gaussian_filter(cupy.asarray(image), 2).get(),
        "Gaussian 10": partial(blur, image, sigma=10),
        **{f"dense {size}": partial(dense, kernel) for size, kernel in kernels.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", type=int, nargs="+", default=[2048, 4096, 8192, 16384])
    timing.describe()
    for dtype, side in product(("float32", "uint16"), parser.parse_args().sides):
        image = np.random.default_rng(0).integers(0, 4096, (side, side), np.uint16).astype(dtype)
        times = timing.best_times(works(image))
        print(f"{side}² {dtype}")
        for name, seconds in times.items():
            turn, once = (times[f"bus {how}"] / seconds for how in ("in turn", "at once"))
            shares = f"{turn:4.0%} of the bus in turn, {once:4.0%} at once"
            print(f"  {name:26} {seconds * 1e3:7.2f} ms  {shares}", flush=True)


if __name__ == "__main__":
    main()
