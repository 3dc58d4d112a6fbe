"""Single layers, planar in and out, beside the fastest inference engine.

python -m benchmarks.layers [--only PATTERN] [--direct]
"""

import argparse
import re
from functools import partial

import numpy as np

import haloband as hb
from benchmarks import limits, peers
from benchmarks.harness import Table
from benchmarks.peers import torch
from haloband.planner.layers import winograd

# Input channels, output channels, kernel, side, and then stride, dilation and groups.
LAYERS = [
    (32, 32, 3, 256),
    (32, 32, 3, 1001),
    (64, 64, 3, 56),
    (64, 64, 3, 512),
    (48, 96, 3, 333),
    (128, 128, 3, 256),
    (256, 256, 3, 56),
    (512, 512, 3, 56),
    (32, 32, 5, 300),
    (64, 64, 5, 256),
    (32, 64, 7, 256),
    (1, 1, 9, 2048),
    (1, 64, 9, 512),
    (3, 64, 3, 1024),
    (3, 3, 5, 2048),
    (16, 16, 3, 1024),
    (64, 3, 3, 1024),
    (32, 1, 5, 1024),
    (64, 64, 1, 512),
    (32, 192, 1, 256),
    (256, 64, 1, 56),
    (512, 512, 1, 112),
    (3, 64, 7, 1024, 2),
    (3, 32, 3, 2048, 2),
    (64, 128, 3, 256, 2),
    (64, 64, 3, 256, 1, 2),
    (32, 32, 3, 512, 1, 4),
    (128, 128, 3, 128, 1, 1, 4),
    (64, 64, 3, 1024, 1, 1, 64),
    (96, 96, 3, 512, 2, 1, 96),
    (256, 256, 7, 112, 1, 1, 256),
    (512, 512, 3, 56, 1, 1, 512),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern that names of cases must match")
    parser.add_argument("--direct", action="store_true", help="time direct convolution only")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each call of a case")
    arguments = parser.parse_args()
    if arguments.direct:
        winograd.POINTS.clear()
    print(peers.versions())
    flops, rate = limits.describe()
    table = Table(arguments.seconds)
    for inputs, outputs, size, side, *rest in LAYERS:
        shape = dict(zip(("stride", "dilation", "groups"), [*rest, 1, 1, 1], strict=False))
        extras = "".join(f" {name} {value}" for name, value in shape.items() if value > 1)
        name = f"{inputs}>{outputs} {size}x{size} at {side}{extras}"
        if not re.search(arguments.only, name):
            continue
        shape["padding"] = size // 2 * shape["dilation"]
        module = torch.nn.Conv2d(inputs, outputs, size, **shape)
        weight, bias = module.weight.numpy(), module.bias.numpy()
        x = np.random.default_rng(0).standard_normal((1, inputs, side, side), np.float32)
        pipeline = hb.Pipeline([{"op": "conv2d", "weight": weight, "bias": bias, **shape}])
        pixels = ((side - 1) // shape["stride"] + 1) ** 2
        done, moved = 2 * weight.size * pixels, x.nbytes + 4 * outputs * pixels

        def share(seconds: float, done: int = done, moved: int = moved) -> str:
            return f"{done / seconds / flops:5.0%} of FMA, {moved / seconds / rate:4.0%} of copy"

        table.compare(
            name, partial(pipeline, x), peers.engines(peers.exported(module, x), x, module), share
        )
    table.summary()


if __name__ == "__main__":
    main()
