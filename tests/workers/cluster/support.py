"""Jobs with many strips, and scripted faults for them."""

import os
import signal
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import psutil
import tifffile
import zarr

import haloband as hb
from haloband.planner.options import parse_options
from haloband.workers import runner
from haloband.workers.executors import executor_for

ROOT = Path(__file__).parents[3]
HALOBAND = [sys.executable, "-m", "haloband.cli"]
BLUR = hb.Pipeline(["gaussian:sigma=2"])
SHAPE = (1536, 200)
STRIPS = 48
LAYOUTS = {"npy": {}, "tif": {"chunks": (32, 64)}, "zarr": {"chunks": (32, 64)}}
"""Options under which `STRIPS` bands of `SHAPE` are a strip each."""


def _layer(inputs, outputs):
    weight = np.random.default_rng(inputs + outputs).standard_normal((outputs, inputs, 3, 3)) / 8
    return {"op": "conv2d", "weight": weight.tolist(), "padding": 1, "activation": "tanh"}


STAGED = (
    ["gaussian:sigma=9", "standardize:percentiles=[2,98]", "sobel"],
    [_layer(1, 8), _layer(8, 8), "standardize", _layer(8, 8), "standardize", _layer(8, 1)],
)
"""Pipelines whose actors hold the results of stages, with whole-image statistics between them."""


def make_image(path, seed=0, shape=SHAPE):
    image = np.random.default_rng(seed).standard_normal(shape, np.float32)
    np.save(path, image)
    return image


def read(path):
    readers = {".npy": np.load, ".tif": tifffile.imread, ".zarr": lambda p: zarr.open_array(p)[:]}
    return readers[Path(path).suffix](path)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def wait_until(condition, seconds=60):
    limit = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < limit, "timed out"
        time.sleep(0.05)
    return found


def is_running(process):
    try:
        return psutil.Process(process).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def actors(cluster):
    """The greetings of this process's actors that have started."""
    started = (actor.hello for actor in executor_for(cluster).pool().actors())
    return [hello.result() for hello in started if hello.done() and not hello.exception()]


def fail():
    raise OSError("the disk hiccuped")


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def hang():
    time.sleep(3600)


@dataclass
class Scripted:
    """A source that does `fault` the first `times` that any process reads `row`."""

    source: object
    fault: object
    times: int
    row: int
    tally: Path

    def __getattr__(self, name):
        return getattr(object.__getattribute__(self, "source"), name)

    def reader(self):
        return replace(self, source=self.source.reader())

    def read(self, box):
        if box.rows.start <= self.row < box.rows.stop:
            with self.tally.open("ab") as file:
                file.write(b".")
            if self.tally.stat().st_size <= self.times:
                self.fault()
        return self.source.read(box)


def prepare(source, target, pipeline=BLUR, **options):
    return runner.prepare(source, target, pipeline.steps, parse_options(options))


def scripted(job, fault, times, tally):
    """`job`, with a fault in the middle of a strip that is well inside the first worker's share."""
    from ray import cloudpickle

    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    first, *rest = job.passes
    row = (STRIPS // 4) * (SHAPE[0] // STRIPS) + 16
    source = Scripted(first.source, fault, times, row, tally)
    return replace(job, passes=(first._replace(source=source), *rest))
