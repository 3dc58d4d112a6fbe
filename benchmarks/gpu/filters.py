"""Filters on float32 images that are on the card, beside CuPy and cuDNN.

python -m benchmarks.gpu.filters [--sides 4096 8192 16384]

A peer that is over three times slower than the best one on the first side is not timed on others.
Peers that pad with zeros, which is less work than reflecting, are compared away from the edges.
"""

import argparse
from collections.abc import Iterator
from functools import partial

import cupy
import numpy as np
import torch
from cupyx.scipy import ndimage, signal
from torch.nn.functional import conv2d

import haloband as hb
from benchmarks.gpu import timing
from benchmarks.harness import Work
from haloband.planner.kernels import gaussian_weights

DENSE = (3, 5, 7, 9, 15, 31, 63)
SIGMAS = (1, 2, 3, 5, 10)


def cudnn(x: torch.Tensor, *kernels: np.ndarray) -> Work:
    weights = [torch.tensor(k, dtype=torch.float32, device="cuda")[None, None] for k in kernels]

    def work() -> torch.Tensor:
        # Trying every algorithm takes minutes for a large kernel, where none comes near the FFT.
        torch.backends.cudnn.benchmark = kernels[0].size <= 81
        y = x[None, None]
        for weight in weights:
            y = conv2d(y, weight, padding="same")
        return y[0, 0]

    return work


def cases(x: torch.Tensor) -> Iterator[tuple[str, Work, dict[str, Work]]]:
    image = cupy.from_dlpack(x)

    def fourier(kernel: np.ndarray) -> Work:
        return partial(signal.fftconvolve, image, cupy.asarray(kernel[::-1, ::-1], "f4"), "same")

    for size in DENSE:
        kernel = np.random.default_rng(size).random((size, size), np.float32)
        peers = {
            "CuPy": partial(ndimage.correlate, image, cupy.asarray(kernel)),
            "CuPy FFT": fourier(kernel),
            "cuDNN": cudnn(x, kernel),
        }
        yield f"dense {size}", partial(hb.correlate, x, kernel, device="cuda"), peers
    for sigma in SIGMAS:
        bell = gaussian_weights(sigma, 0, 4.0)
        peers = {
            "CuPy": partial(ndimage.gaussian_filter, image, sigma),
            "CuPy FFT": fourier(np.outer(bell, bell)),
            "cuDNN": cudnn(x, bell[None], bell[:, None]),
        }
        yield f"Gaussian {sigma}", partial(hb.gaussian_filter, x, sigma, device="cuda"), peers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", type=int, nargs="+", default=[4096, 8192, 16384])
    timing.describe()
    torch.backends.cudnn.allow_tf32 = False
    ratios, beaten = {}, set()
    for side in parser.parse_args().sides:
        x = torch.rand(side, side, device="cuda")
        for name, ours, every in cases(x):
            peers = {peer: work for peer, work in every.items() if (name, peer) not in beaten}
            inner = np.s_[64:512, 64:-64]
            for peer, work in peers.items():
                if timing.error(ours()[inner], torch.from_dlpack(work())[inner]) > 1e-5:
                    raise SystemExit(f"{name} differs from {peer}")
            times = timing.best_times({"haloband": ours, "copy": x.clone, **peers})
            mine, copy = times.pop("haloband"), times.pop("copy")
            fastest = min(times, key=times.__getitem__)
            beaten |= {(name, peer) for peer in times if times[peer] > 3 * times[fastest]}
            ratios[name, side] = times[fastest] / mine
            print(
                f"{name:12} {side:6}² {mine * 1e3:8.3f} ms {mine / copy:5.2f} copies   "
                f"{fastest:9} {times[fastest] * 1e3:8.3f} ms {ratios[name, side]:6.2f}x",
                flush=True,
            )
    worst = min(ratios, key=ratios.__getitem__)
    mean = timing.geometric_mean(ratios.values())
    print(f"{len(ratios)} cases: geometric mean {mean:.2f}x, least {ratios[worst]:.2f}x {worst}")


if __name__ == "__main__":
    main()
