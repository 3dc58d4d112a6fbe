"""Whole networks beside the fastest inference engine, planar in and out.

python -m benchmarks.networks [MODELS_FOLDER] [--only PATTERN]

The folder's .onnx files are timed besides the three networks that are built here.
"""

import argparse
import re
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import haloband as hb
from benchmarks import limits, peers
from benchmarks.harness import Table
from benchmarks.peers import onnx, torch

nn = torch.nn


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def built() -> Iterator[tuple[str, int, nn.Module]]:
    """Names, input channels and networks with random weights."""

    def conv(inputs: int, outputs: int, size: int, groups: int = 1) -> nn.Conv2d:
        layer = nn.Conv2d(inputs, outputs, size, padding=size // 2, groups=groups)
        nn.init.kaiming_normal_(layer.weight)
        return layer

    torch.manual_seed(0)
    middle = [part for _ in range(15) for part in (conv(64, 64, 3), nn.BatchNorm2d(64), nn.ReLU())]
    yield "dncnn", 1, Residual(conv(1, 64, 3), nn.ReLU(), *middle, conv(64, 1, 3))
    yield (
        "srcnn",
        1,
        nn.Sequential(conv(1, 64, 9), nn.ReLU(), conv(64, 32, 5), nn.ReLU(), conv(32, 1, 5)),
    )
    expand, depthwise = conv(24, 144, 1), conv(144, 144, 3, 144)
    yield (
        "mobilenet block",
        24,
        Residual(expand, nn.ReLU6(), depthwise, nn.ReLU6(), conv(144, 24, 1)),
    )


def models(folder: Path | None, scratch: Path) -> Iterator[tuple[str, Path, nn.Module | None]]:
    for path in sorted(folder.glob("*.onnx")) if folder else ():
        yield path.stem, path, None
    for name, channels, module in built():
        path = scratch / f"{name}.onnx"
        onnx.save(peers.exported(module, np.zeros((1, channels, 64, 64), np.float32)), path)
        yield name, path, module


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--only", default="", help="a pattern that names of cases must match")
    parser.add_argument("--sides", type=int, nargs="+", default=[512, 1024, 2048])
    parser.add_argument("--seconds", type=float, default=1.0, help="for each call of a case")
    arguments = parser.parse_args()
    print(peers.versions())
    limits.describe()
    table = Table(arguments.seconds)
    with tempfile.TemporaryDirectory() as scratch:
        for name, path, module in models(arguments.folder, Path(scratch)):
            pipeline = hb.Pipeline.load(path)
            for side in arguments.sides:
                if re.search(arguments.only, case := f"{name} at {side}"):
                    shape = (1, pipeline.steps[0].channels(), side, side)
                    x = np.random.default_rng(0).random(shape, np.float32)
                    table.compare(
                        case, partial(pipeline, x), peers.engines(onnx.load(path), x, module)
                    )
    table.summary()


if __name__ == "__main__":
    main()
