"""What filters cost beyond their arithmetic: holes, small calls, growth, and memory traffic.

python -m benchmarks.overheads
"""

import time
import tracemalloc
from functools import partial

import cv2
import numpy as np
from astropy import convolution

import haloband as hb
from benchmarks import limits
from benchmarks.harness import Work, best_times, check_agree

RANDOM = np.random.default_rng(0)


def warm_times(works: dict[str, Work]) -> dict[str, float]:
    for work in works.values():
        work()
    return best_times(works)


def beside_a_copy() -> None:
    image, kernel = RANDOM.random((8192, 8192), np.float32), RANDOM.random((3, 3))
    out = np.empty_like(image)
    works = {
        "filter": partial(hb.correlate, image, kernel, out=out),
        "copy": partial(limits.copy, image, out),
    }
    times = best_times(works, 0.6)
    print(
        f"3x3 on 8192² with out: {times['filter'] * 1e3:.1f} ms, "
        f"{times['filter'] / times['copy']:.2f}x a copy"
    )


def holes() -> None:
    clean = RANDOM.random((4096, 4096), np.float32)
    holed, out = (
        np.where(RANDOM.random(clean.shape) < 0.01, np.float32(np.nan), clean),
        np.empty_like(clean),
    )
    marked = np.nan_to_num(holed, nan=-9999)
    for sigma in (1, 3, 10):
        blur = partial(hb.gaussian_filter, sigma=sigma, out=out)
        times = warm_times(
            {
                "plain": partial(blur, clean),
                "no holes": partial(blur, clean, nodata=np.nan),
                "no holes, marker": partial(blur, clean, nodata=-9999),
                "1% holes": partial(blur, holed, nodata=np.nan),
                "1% holes, marker": partial(blur, marked, nodata=-9999),
            }
        )
        plain = times.pop("plain")
        shares = "; ".join(f"{name} {seconds / plain:.2f}x" for name, seconds in times.items())
        print(f"Gaussian σ {sigma} on 4096²: {plain * 1e3:.1f} ms; {shares}")
    part, kernel = holed[:1024, :1024].copy(), convolution.Gaussian2DKernel(3)
    ours = partial(hb.gaussian_filter, part, 3, mode="wrap", nodata=np.nan, fill_holes=True)
    peers = {
        f.__name__: partial(f, part, kernel, boundary="wrap")
        for f in (convolution.convolve, convolution.convolve_fft)
    }
    for name, peer in peers.items():
        check_agree(name, ours(), peer(), 1e-5)
    times = best_times({"haloband": ours, **peers})
    print(
        "Gaussian σ 3 on 1024² with holes:",
        ", ".join(f"{n} {s * 1e3:.1f} ms" for n, s in times.items()),
    )


def small_calls() -> None:
    image, kernel = RANDOM.random((64, 64), np.float32), RANDOM.random((3, 3), np.float32)
    for name, ours, theirs in (
        ("3x3", partial(hb.correlate, image, kernel), partial(cv2.filter2D, image, -1, kernel)),
        (
            "Gaussian σ 2",
            partial(hb.gaussian_filter, image, 2),
            partial(cv2.GaussianBlur, image, (17, 17), 2),
        ),
        ("box 5", partial(hb.uniform_filter, image, 5), partial(cv2.blur, image, (5, 5))),
    ):
        times = best_times({"ours": ours, "theirs": theirs})
        print(f"{name} on 64²: {times['ours'] * 1e6:.0f} µs, OpenCV {times['theirs'] * 1e6:.0f} µs")
    start = time.perf_counter()
    for rows in range(1, 41):
        hb.gaussian_filter(image[:rows], 2)
    print(f"the first call on a new shape: {(time.perf_counter() - start) / 40 * 1e3:.1f} ms")


def growth() -> None:
    found = []
    for side in (4000, 12650):
        image = RANDOM.random((side, side), np.float32)
        work = partial(hb.gaussian_filter, image, 2, out=np.empty_like(image))
        hb.gaussian_filter(image[:64], 2)
        tracemalloc.start()
        work()
        found.append((tracemalloc.get_traced_memory()[1],))
        tracemalloc.stop()
        found[-1] += (best_times({"": work}, 0.6)[""],)
    (small, quick), (large, slow) = found
    print(f"ten times the pixels: {slow / quick:.1f}x the time, {large / small:.1f}x the memory")


if __name__ == "__main__":
    limits.describe()
    beside_a_copy()
    holes()
    small_calls()
    growth()
