"""Every step on images of unusual shapes, layouts and types, beside its fastest rival.

python -m benchmarks.shapes [--only PATTERN]
"""

import argparse
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np

import haloband as hb
from benchmarks import limits, rivals
from benchmarks.harness import Table


class Picture(NamedTuple):
    shape: tuple[int, ...]
    axes: str = "YX"
    source: str = "float32"
    result: str = "float32"
    view: Callable[[np.ndarray], np.ndarray] = np.asarray


PICTURES = {
    "small": Picture((499, 701)),
    "prime": Picture((2003, 3001)),
    "tenfold": Picture((6007, 10007)),
    "wide": Picture((37, 160_001)),
    "tall": Picture((160_001, 37)),
    "one row": Picture((1, 2_000_003)),
    "one column": Picture((500_009, 1)),
    "many planes": Picture((211, 167, 173), "CYX"),
    "many channels": Picture((311, 317, 61), "YXC"),
    "many frames": Picture((7001, 28, 28), "NYX"),
    "many RGB frames": Picture((503, 61, 67, 3), "NYXC", "uint8", "uint8"),
    "photograph": Picture((1511, 2011, 3), "YXC", "uint8", "uint8"),
    "RGBA to float": Picture((1201, 1301, 4), "YXC", "uint8"),
    "uint16": Picture((2003, 3001), source="uint16", result="uint16"),
    "int16 to float": Picture((2003, 3001), source="int16"),
    "float64": Picture((1511, 2011), source="float64", result="float64"),
    "big-endian": Picture((2003, 3001), source=">f4"),
    "Fortran order": Picture((3001, 2003), view=np.transpose),
    "one of three channels": Picture((2003, 3001, 3), view=lambda array: array[..., 1]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern that names of cases must match")
    parser.add_argument("--seconds", type=float, default=0.1, help="for each call of a case")
    arguments = parser.parse_args()
    print(f"OpenCV {cv2.__version__}, PyTorch {rivals.torch.__version__}, NumPy {np.__version__}")
    limits.describe()
    table = Table(arguments.seconds)
    for title, (shape, axes, source, result, view) in PICTURES.items():
        dtype, image = np.dtype(result), None
        features = rivals.filters(np.dtype(source), dtype)
        if dtype.kind == "f":
            features |= rivals.others(dtype, shape[axes.index("C")] if "C" in axes else 1)
        for feature, (step, calls) in features.items():
            if not re.search(arguments.only, name := f"{feature}, {title}"):
                continue
            if image is None:
                image = view((np.random.default_rng(0).random(shape, "f4") * 256).astype(source))
            options = {"axes": axes, "dtype": None if dtype.kind == "f" else dtype}
            peers = {peer: partial(call, image, axes) for peer, call in calls.items()}
            table.compare(
                name, partial(hb.Pipeline([step]), image, **options), peers, tolerance=1e-3
            )
    table.summary()


if __name__ == "__main__":
    main()
