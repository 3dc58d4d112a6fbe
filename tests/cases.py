"""Seeded random jobs, shared by the property tests on threads and on Ray."""

from typing import NamedTuple

import numpy as np

import haloband as hb
from tests import reference


class Case(NamedTuple):
    pipeline: hb.Pipeline
    image: np.ndarray
    options: dict
    expected: np.ndarray
    scale: np.ndarray
    tolerance: float = 5e-6

    def run(self, **options):
        return self.pipeline(self.image, **self.options, **options)

    def band_counts(self):
        height = self.image.shape[self.options["axes"].index("Y")]
        return sorted({min(count, height) for count in (1, 2, 7, height)})

    def check(self, **options):
        """Accurate, and the same bits for any band count as for one band on one thread."""
        whole = self.run(bands=1, workers=1)
        reference.assert_accurate(whole, self.expected, self.scale, self.tolerance)
        for bands in self.band_counts():
            reference.assert_same_bits(self.run(bands=bands, **options), whole)


def pick(random, *choices):
    return choices[random.integers(len(choices))]


def image_size(random):
    return pick(random, 1, 3, 9, 22, 45), pick(random, 1, 5, 16, 37, 70, 201, 333) + int(
        random.integers(3)
    )


def arranged(random, planar, *others):
    """NCYX arrays in one of the layouts that users hold."""
    axes = pick(random, "NCYX", "NYXC")
    order = ["NCYX".index(name) for name in axes]
    return (
        axes,
        np.ascontiguousarray(planar.transpose(order)),
        *(a.transpose(order) for a in others),
    )


def random_kernel(random):
    shape = pick(
        random, (1, 1), (3, 3), (5, 5), (4, 4), (2, 7), (19, 4), (1, 37), (23, 1), (13, 12)
    )
    kind = pick(random, "dense", "dense", "sparse", "separable", "box", "positive")
    if kind == "separable":
        return np.outer(random.random(shape[0]), random.random(shape[1]))
    if kind == "box":
        return np.full(shape, 0.25)
    kernel = random.standard_normal(shape)
    if kind == "sparse":
        kernel[random.random(shape) < 0.5] = 0
    return np.abs(kernel) if kind == "positive" else kernel


def filter_case(seed, holes=False):
    """One to three filters in a chain."""
    random = np.random.default_rng(seed)
    planar = random.standard_normal(
        (pick(random, 1, 1, 2), pick(random, 1, 1, 3, 4, 11), *image_size(random))
    )
    planar = planar.astype(np.float32)
    if holes:
        planar[random.random(planar.shape) < pick(random, 0.0005, 0.02, 0.6)] = np.nan
    expected, scale, steps = planar, np.abs(planar), []
    for _ in range(pick(random, 1, 1, 2, 3)):
        kernel = random_kernel(random)
        fits = all(k <= n for k, n in zip(kernel.shape, expected.shape[2:], strict=True))
        step = {"mode": pick(random, *reference.MODES[: 5 + fits]), "cval": pick(random, 0.0, 1.5)}
        if holes and kernel.any():
            step["fill_holes"] = pick(random, False, True)
            expected = reference.correlate_with_holes(expected, kernel, **step)
            scale = reference.correlate_with_holes(scale, np.abs(kernel), **step)
        else:
            step["origin"] = [
                int(random.integers(-(n // 2), (n - 1) // 2 + 1)) for n in kernel.shape
            ]
            expected = reference.correlate(expected, kernel, **step)
            scale = reference.correlate(scale, np.abs(kernel), **step)
        steps.append({"op": "correlate", "kernel": kernel, **step})
    axes, image, expected, scale = arranged(random, planar, expected, scale)
    options = {"axes": axes}
    if holes:
        options["nodata"] = pick(random, np.nan, -9999.0)
        image = np.nan_to_num(image, nan=options["nodata"])
    return Case(hb.Pipeline(steps), image, options, expected, scale)


def conv_case(seed):
    random = np.random.default_rng(seed)
    groups = pick(random, 1, 1, 1, 2, 9, 24)
    inputs, outputs = (
        pick(random, (1, 1), (1, 1), (1, 2), (3, 8))
        if groups > 2
        else pick(random, (1, 1), (3, 32), (16, 3), (20, 21), (32, 64), (1, 16))
    )
    size = pick(random, (1, 1), (3, 3), (3, 3), (5, 5), (2, 4), (7, 1))
    arguments = {
        "stride": pick(random, (1, 1), (1, 1), (1, 1), (2, 2), (3, 1), (1, 5)),
        "dilation": pick(random, (1, 1), (1, 1), (1, 1), (2, 3)),
        "padding": random.integers(0, 4, (2, 2)).tolist(),
        "groups": groups,
        "padding_mode": pick(random, "zeros", *reference.TORCH_MODES),
    }
    extent = [(k - 1) * d + 1 for k, d in zip(size, arguments["dilation"], strict=True)]
    shape = np.maximum(image_size(random), extent)
    x = random.standard_normal((pick(random, 1, 2), inputs * groups, *shape), np.float32)
    weight = random.standard_normal((outputs * groups, inputs, *size), np.float32)
    bias = random.standard_normal(len(weight), np.float32)
    expected = np.maximum(reference.conv2d(x, weight, bias, **arguments), 0)
    scale = reference.conv2d(np.abs(x), np.abs(weight), np.abs(bias), **arguments)
    step = {"op": "conv2d", "weight": weight, "bias": bias, "activation": "relu", **arguments}
    axes, image, expected, scale = arranged(random, x, expected, scale)
    return Case(hb.Pipeline([step]), image, {"axes": axes}, expected, scale)
