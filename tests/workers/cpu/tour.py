"""Jobs that between them use every leaf, in a process of their own. Prints the unit and the leaves.

With `--neon` the leaves are compiled for aarch64, and not run.
"""

import sys

import llvmlite.binding as llvm
import numpy as np

import haloband as hb
from haloband.workers.cpu import cache
from haloband.workers.cpu.abi import Variant
from haloband.workers.cpu.unit import host_unit
from tests import cases, reference

ELF_MACHINE, AARCH64 = 18, 183


class Collector:
    """Stands in for the loader. Every leaf it is given does nothing."""

    def __init__(self):
        self.idle = cache.LEAF(lambda *_: None)

    def add_object_file(self, code): ...

    def finalize_object(self): ...

    def get_function_address(self, name):
        assert (cache.folder("leaves") / name).read_bytes()[32 + ELF_MACHINE] == AARCH64
        return cache.ctypes.cast(self.idle, cache.ctypes.c_void_p).value


def jobs():
    random = np.random.default_rng(0)
    x = random.standard_normal((1, 16, 40, 300), np.float32)

    def case(steps, expected, image=x, scale=None, **options):
        return cases.Case(hb.Pipeline(steps), image, {"axes": "NCYX", **options}, expected, scale)

    def layer(weight, **arguments):
        return case(
            [{"op": "conv2d", "weight": weight, **arguments}],
            reference.conv2d(x, weight, **arguments),
        )

    yield from map(cases.filter_case, range(4))
    yield cases.filter_case(1000, holes=True)
    for kernel in (random.random((21, 21)), np.ones((20, 20)), random.random((3, 3))):
        image = (x[:, :2] * 9).astype(">i2")
        yield case(
            [{"op": "correlate", "kernel": kernel}], reference.correlate(image, kernel), image
        )
    for shape in ((1, 1999), (1999, 1)):
        kernel, image = np.ones(shape), x[:, :1]
        yield case(
            [{"op": "correlate", "kernel": kernel}],
            reference.correlate(image, kernel),
            image,
            np.full(image.shape, 1e3),
        )
    yield case(
        ["abs"], np.abs(x), np.asfortranarray(x[0].transpose(1, 2, 0)).transpose(2, 0, 1)[None]
    )
    wide = x.astype(float)
    mean, spread = wide.mean((2, 3), keepdims=True), wide.std((2, 3), keepdims=True)
    yield case(["standardize"], (wide - mean) / spread)
    large = random.random((1, 1, 45, 12000), np.float32)
    low, high = np.percentile(large.astype(float), [1, 99])
    yield case(["standardize:percentiles=[1,99]"], (large - low) / (high - low), large)
    yield layer(random.standard_normal((32, 16, 3, 3)))
    yield layer(random.standard_normal((3, 16, 2, 3)))
    yield layer(random.standard_normal((16, 16, 2, 2)), stride=(2, 2))
    first, second = random.standard_normal((32, 16, 3, 3)), random.standard_normal((32, 1, 3, 3))
    steps = [{"op": "conv2d", "weight": first}, {"op": "conv2d", "weight": second, "groups": 32}]
    yield case(steps, reference.conv2d(reference.conv2d(x, first), second, groups=32))
    yield case(["softmax"], np.exp(x.astype(float)) / np.exp(x.astype(float)).sum(1, keepdims=True))
    plane = np.where(x[:, :1] > 2, np.nan, x[:, :1])
    doubling = {"op": "conv_transpose2d", "weight": np.ones((1, 1, 2, 2)), "stride": 2}
    yield case([doubling], plane.repeat(2, 2).repeat(2, 3), plane, nodata=np.nan)


if __name__ == "__main__":
    if "--neon" not in sys.argv:
        for job in jobs():
            job.check(workers=2)
    else:
        llvm.get_process_triple = lambda: "aarch64-unknown-linux-gnu"
        loader = Collector()
        cache._engine = lambda: loader
        for job in jobs():
            job.run(workers=2)
    # These feed a GPU, and have tests of their own.
    for leaf in ("play", "launch", "relay", "rally"):
        cache.leaf_address(Variant(leaf))
    print(host_unit().name, *sorted({variant.leaf for variant in cache._addresses}))
