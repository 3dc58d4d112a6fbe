"""Jobs on warm Ray actors, beside the same jobs on threads.

python -m benchmarks.cluster [actors] [slow] [killed] [batch] [scaling]
"""

import argparse
import contextlib
import itertools
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np

import haloband as hb
from benchmarks.files import measure, scene
from haloband.planner.options import parse_options
from haloband.planner.scaling import cluster_seconds
from haloband.workers import runner
from haloband.workers.executors import executor_for

TURNS = 3
RAY = {"cluster": "local"}


def network():
    """Seventeen layers of 64 channels, as in DnCNN."""
    random, widths = np.random.default_rng(0), [1, *[64] * 16, 1]
    weights = (
        random.standard_normal((o, i, 3, 3), "f4") / (2 * i**0.5)
        for i, o in itertools.pairwise(widths)
    )
    layers = [{"op": "conv2d", "weight": w, "padding": 1, "activation": "relu"} for w in weights]
    return hb.Pipeline(layers)


def source(name, rows, columns):
    if not Path(name).exists():
        np.save("plain.npy", scene((0, rows), (0, columns)))
        hb.run("plain.npy", name, [], dtype="same")
        Path("plain.npy").unlink()
    return name


def file_job(name, shape, pipeline, **fixed):
    def job(**options):
        target = f"out{Path(name).suffix}"
        report = hb.run(source(name, *shape), target, pipeline, **fixed, **options)
        shutil.rmtree(target) if Path(target).is_dir() else Path(target).unlink()
        return report.seconds

    job.plan = lambda **options: hb.plan(source(name, *shape), pipeline, **fixed, **options)
    return job


def array_job(shape, pipeline):
    image = scene((0, shape[0]), (0, shape[1]))

    def job(**options):
        started = time.perf_counter()
        pipeline(image, **options)
        return time.perf_counter() - started

    job.plan = lambda **options: hb.plan(image, pipeline, **options)
    return job


JOBS = {
    "tiff": lambda: file_job("a.tif", (16384, 20480), ["gaussian:sigma=2"], dtype="same"),
    "zarr": lambda: file_job("a.zarr", (24576, 24576), ["gaussian:sigma=2"], dtype="same"),
    "network": lambda: file_job("a.npy", (2048, 1024), network()),
    "array": lambda: array_job((2048, 1024), network()),
}


def in_turn(works):
    """The median time of each, after a run that warms it."""
    times = [[work() for work in works] for _ in range(TURNS + 1)][1:]
    return [statistics.median(each) for each in zip(*times, strict=True)]


def actors(names):
    """The cost of actors, their scaling, and how far the cost model is from both."""
    executor_for("local").start(2)
    for name in names or JOBS:
        job = JOBS[name]()
        ways = [{"workers": 1}, {"workers": 2}, {"workers": 1, **RAY}, {"workers": 2, **RAY}]
        alone, threads, one, two = in_turn([partial(job, **way) for way in ways])
        print(
            f"{name}: 2 threads {threads:.2f} s, 2 actors {two:.2f} s ({two / threads - 1:+.1%}); "
            f"1 actor {one:.2f} s ({one / two:.2f}x), "
            f"1 thread {alone:.2f} s ({alone / threads:.2f}x)"
        )
        for count, measured in ((1, one), (2, two)):
            predicted = efficiency(job.plan(workers=count), job.plan(workers=1), alone)
            print(
                f"  efficiency of {count}: {alone / count / measured:.1%}, "
                f"predicted {predicted:.1%}"
            )


def efficiency(plan, single, alone):
    """Of `plan` on actors, if one thread takes `alone` seconds for the plan `single`."""
    return alone / plan.workers / cluster_seconds(plan, alone * work_of(plan) / work_of(single))


def work_of(plan):
    return plan.seconds * plan.workers


def processes():
    cluster = executor_for("local")
    cluster.start(2)
    return [actor.hello.result().process for actor in cluster.pool().actors()]


@contextlib.contextmanager
def quarter_speed(process):
    stop = threading.Event()

    def throttle():
        while not stop.is_set():
            os.kill(process, signal.SIGSTOP)
            time.sleep(0.03)
            os.kill(process, signal.SIGCONT)
            time.sleep(0.01)

    thread = threading.Thread(target=throttle)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def slow(names):
    """Ideally, one and a quarter actors do the work."""
    process = processes()[0]
    for name in names or ("tiff", "network"):
        job = JOBS[name]()

        def hindered(job=job):
            with quarter_speed(process):
                return job(workers=2, **RAY)

        even, uneven = in_turn([partial(job, workers=2, **RAY), hindered])
        ideal = 2 * even / 1.25
        print(
            f"{name}, one actor at a quarter speed: {uneven:.2f} s, {uneven / ideal:.2f}x the ideal"
        )


def killed(_):
    """Strips that are run twice when an actor, or the driver, is killed half-way."""
    name, steps = source("a.tif", 16384, 20480), hb.Pipeline(["gaussian:sigma=2"]).steps
    job = runner.prepare(name, "out.tif", steps, parse_options({"overwrite": True, **RAY}))
    victims, strips = processes()[:1], []

    def on_strip(strip, done):
        strips.append(strip)
        if done >= 0.5 and victims:
            os.kill(victims.pop(), signal.SIGKILL)

    print(f"an actor killed: {job.run(on_strip).retries} of {len(strips)} strips leased again")
    executor_for("local").stop()
    for flags in ([], ["--cluster", "local"]):
        command = [sys.executable, "-m", "haloband.cli", "run", name, "out.tif", "gaussian:sigma=2"]
        command += ["--overwrite", "--json", *flags]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as first:
            next(line for line in first.stderr if "50%" in line)
            first.kill()
        report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        kept = report["rows_resumed"] / report["shape"][0]
        print(f"the driver killed at 50%, on {'actors' if flags else 'threads'}: {kept:.1%} kept")


LOOP = """
import os, sys, haloband as hb
blur = hb.Pipeline(["gaussian:sigma=2"])
os.mkdir("out")
for name in os.listdir(sys.argv[1]):
    hb.run(f"{sys.argv[1]}/{name}", f"out/{name}", blur, dtype="same")
"""
OPENCV = """
import os, sys, cv2
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from benchmarks.files import synced
cv2.setNumThreads(1)
settings = {
    "jpg": [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444],
    "tif": [cv2.IMWRITE_TIFF_COMPRESSION, cv2.IMWRITE_TIFF_COMPRESSION_ADOBE_DEFLATE],
}
def job(name):
    image = cv2.imread(f"{sys.argv[1]}/{name}", cv2.IMREAD_UNCHANGED)
    image = cv2.GaussianBlur(image, (17, 17), 2, borderType=cv2.BORDER_REFLECT)
    cv2.imwrite(f"out/{name}", image, settings.get(sys.argv[1], []))
    synced(Path("out", name))
os.mkdir("out")
list(ThreadPoolExecutor(2).map(job, os.listdir(sys.argv[1])))
"""
FILES = 400


def batch(_):
    """Whole commands, so the batch on Ray includes starting Ray and its actors."""

    def timed(command):
        os.sync()
        seconds, _ = measure(command, PYTHONPATH=os.pathsep.join(sys.path))
        shutil.rmtree("out")
        return seconds

    np.save("plain.npy", np.dstack(np.split(scene((0, 3 * 480), (0, 640)) >> 4, 3)).astype("u1"))
    for kind in ("jpg", "png", "tif"):
        Path(kind).mkdir()
        hb.run("plain.npy", f"first.{kind}", [], dtype="same")
        for number in range(FILES):
            shutil.copy(f"first.{kind}", f"{kind}/{number}.{kind}")
        command = [sys.executable, "-m", "haloband.cli", "batch", f"{kind}/*", "out"]
        command += ["gaussian:sigma=2", "--dtype", "same"]
        commands = {
            "batch": command,
            "batch on Ray": [*command, "--cluster", "local"],
            "a loop of run": [sys.executable, "-c", LOOP, kind],
            "OpenCV on two threads": [sys.executable, "-c", OPENCV, kind],
        }
        times = ", ".join(f"{name} {timed(each):.2f} s" for name, each in commands.items())
        print(f"{FILES} {kind} files of 640x480 RGB: {times}", flush=True)


def scaling(_):
    """Plans for a Zarr store of a million by a million. Nothing is run."""
    import zarr

    image = {"shape": (10**6, 10**6), "chunks": (512, 512), "dtype": "u2"}
    zarr.create_array("huge.zarr", **image)
    for name, pipeline in (("gaussian", hb.Pipeline(["gaussian:sigma=2"])), ("network", network())):
        for rows in (10**6, 10**5):
            region = f"0:{rows},0:{rows}" if rows < 10**6 else None
            single = hb.plan("huge.zarr", pipeline, workers=1, region=region)
            line = f"{name} on {rows:,} squared:"
            for workers in (10, 100, 1000):
                started = time.perf_counter()
                plan = hb.plan("huge.zarr", pipeline, workers=workers, region=region, **RAY)
                seconds = time.perf_counter() - started
                line += f" {workers} workers {single.seconds / workers / plan.seconds:.1%}"
                line += f" ({plan.seconds:.0f} s);"
            print(f"{line} planned in {seconds * 1e3:.0f} ms")


def main():
    parts = {part.__name__: part for part in (batch, scaling, actors, slow, killed)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--job", action="append", choices=list(JOBS))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name in arguments.parts:
            parts[name](arguments.job)


if __name__ == "__main__":
    main()
