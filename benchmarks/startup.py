"""How long haloband takes to start, as whole processes.

python -m benchmarks.startup [--turns N] [--no-cold]

A cold run has an empty cache of compiled leaves. Python's own bytecode is cached in every run.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile

import numpy as np
import onnx

import haloband as hb
from benchmarks.files import measure, scene
from tests.models import Net

HALOBAND = [sys.executable, "-m", "haloband.cli"]
SUFFIXES = ("png", "jpg", "tif", "npy", "zarr", "fits")
IMPORT, HELP, WARM, COLD = 0.3, 0.4, 1.0, 6.0
"""The targets, in seconds."""


def jobs():
    """Makes a 512² image in each format and a model of three layers. Gives the commands."""
    np.save("plain.npy", (scene((0, 512), (0, 512)) >> 4).astype("u1"))
    commands = {}
    for suffix in SUFFIXES:
        hb.run("plain.npy", f"in.{suffix}", [], dtype="same")
        commands[suffix] = [f"in.{suffix}", f"out.{suffix}", "gaussian:sigma=2"]
    net = Net(1, 1, "h", "w")
    hidden = net.Relu(net.conv(net.Relu(net.conv("x", 1, 16)), 16, 16))
    onnx.save(net.model(net.conv(hidden, 16, 1)), "net.onnx")
    commands["onnx"] = ["in.tif", "out.tif", "net.onnx"]
    return {name: [*HALOBAND, "run", *words, "--overwrite"] for name, words in commands.items()}


def show(name, times, target):
    seconds = statistics.median(times)
    print(f"{name:22} {seconds:5.2f} s  {'within' if seconds < target else 'OVER'} {target:g} s")


def warm(name, command, target, turns):
    show(name, [measure(command)[0] for _ in range(turns + 1)][1:], target)


def cold(name, command):
    with tempfile.TemporaryDirectory() as cache:
        show(name, [measure(command, HALOBAND_CACHE_DIR=cache)[0]], COLD)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--cold", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        warm("import haloband", [sys.executable, "-c", "import haloband"], IMPORT, arguments.turns)
        warm("haloband --help", [*HALOBAND, "--help"], HELP, arguments.turns)
        for name, command in jobs().items():
            warm(f"run, {name}", command, WARM, arguments.turns)
            if arguments.cold and name in ("fits", "onnx", "png"):
                cold(f"run, {name}, cold", command)


if __name__ == "__main__":
    main()
