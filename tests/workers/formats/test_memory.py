"""The measured peak stays under the plan's prediction, and does not grow with the image."""

import json
import subprocess
import sys

import numpy as np
import pytest
import tifffile
import zarr
from astropy.io import fits
from PIL import Image

from tests.workers.formats.helpers import noise

MEASURE = """
import json, sys
import haloband as hb

source, target, options = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
steps = ["gaussian:sigma=2"]
hb.run(source.replace("large", "small"), target, steps, overwrite=True, **options)
plan = hb.plan(source, steps, target=target, **options)
report = hb.run(source, target, steps, overwrite=True, **options)
print(report.peak_memory, plan.peak_memory, int("numba" in sys.modules))
"""
WRITERS = {
    "npy": np.save,
    "tiled.tif": lambda path, a: tifffile.imwrite(path, a, tile=(512, 512), compression="zstd"),
    "striped.tif": lambda path, a: tifffile.imwrite(path, a, rowsperstrip=4, compression="zstd"),
    "strip.tif": lambda path, a: tifffile.imwrite(path, a, rowsperstrip=len(a), compression="zstd"),
    "zarr": lambda path, a: zarr.create_array(path, data=a, chunks=(1024, 1024)),
    "sharded.zarr": lambda path, a: zarr.create_array(
        path, data=a, chunks=(256, 256), shards=(2048, 2048)
    ),
    "fits": fits.writeto,
    "jpg": lambda path, a: Image.fromarray((a >> 3).astype("u1")).save(path),
}


@pytest.mark.parametrize(
    ("source", "target", "options"),
    [
        ("npy", "out.npy", {"memory": "12MiB"}),
        ("tiled.tif", "out.tif", {"dtype": "same", "pyramid": True}),
        ("striped.tif", "out.zarr", {}),
        ("strip.tif", "out.fits", {"workers": 1}),
        ("zarr", "out.zarr", {"memory": "48MiB"}),
        ("sharded.zarr", "out.zarr", {"dtype": "same", "shards": 1024}),
        ("fits", "out.png", {"workers": 1}),
        ("jpg", "out.jpg", {"workers": 1}),
    ],
)
def test_the_peak_is_under_the_prediction(source, target, options, tmp_path):
    """In a new process, whose allocator has no memory to spare. A small job loads the code."""
    block = noise((256, 512), "uint16")
    WRITERS[source](tmp_path / f"small.{source}", block)
    WRITERS[source](tmp_path / f"large.{source}", np.tile(block, (16, 20)))
    arguments = [f"large.{source}", target, json.dumps({"workers": 2} | options)]
    command = [sys.executable, "-c", MEASURE, *arguments]
    measured, predicted, compiled = map(int, subprocess.check_output(command, cwd=tmp_path).split())
    if compiled:
        # Compiling takes memory that no plan counts. The leaves are now in the cache.
        measured, predicted, _ = map(int, subprocess.check_output(command, cwd=tmp_path).split())
    assert predicted / 5 < measured <= predicted
