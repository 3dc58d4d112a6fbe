"""What a model costs besides its arithmetic: the first result, and memory on a large file.

python -m benchmarks.models start MODEL.onnx...
python -m benchmarks.models memory MODEL.onnx...
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import haloband as hb

SIDE = 16384
FIRST_RESULT = """
import sys, numpy, haloband
pipeline = haloband.Pipeline.load(sys.argv[1])
pipeline(numpy.ones((1, pipeline.steps[0].channels(), 64, 64), "float32"))
"""


def start(model: str, folder: Path) -> None:
    """Whole processes, from start to a result on 64², with an empty cache and then a full one."""
    seconds = []
    for _ in range(2):
        began = time.perf_counter()
        environment = os.environ | {"HALOBAND_CACHE_DIR": str(folder)}
        subprocess.run([sys.executable, "-c", FIRST_RESULT, model], env=environment, check=True)
        seconds.append(time.perf_counter() - began)
    print(f"{Path(model).name}: cold {seconds[0]:.1f} s, warm {seconds[1]:.2f} s")


def memory(model: str, folder: Path) -> None:
    shape = (1, hb.Pipeline.load(model).steps[0].channels(), SIDE, SIDE)
    np.save(folder / "in.npy", np.random.default_rng(0).integers(0, 256, shape, np.uint8))
    command = ["run", folder / "in.npy", folder / "out.npy", "standardize", model, "--json"]
    report = json.loads(
        subprocess.check_output([Path(sys.executable).parent / "haloband", *command])
    )
    process = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(
        f"{Path(model).name} on {SIDE}²: {report['seconds']:.0f} s, "
        f"{report['peak_memory'] >> 20} MiB for each of {report['workers']} workers, "
        f"{process >> 10} MiB in all"
    )


if __name__ == "__main__":
    for path in sys.argv[2:]:
        with tempfile.TemporaryDirectory() as scratch:
            {"start": start, "memory": memory}[sys.argv[1]](path, Path(scratch))
