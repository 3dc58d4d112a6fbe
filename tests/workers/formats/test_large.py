"""Images of many gigabytes. `make test-large` runs these; they need 10 GB of disk."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tifffile
import zarr

import haloband as hb
from tests.workers.formats.helpers import BLUR, COPY, gdal, noise

pytestmark = pytest.mark.skipif(
    not os.environ.get("HALOBAND_TEST_LARGE"), reason="takes minutes: run make test-large"
)
PEAK = """
import re, sys
from pathlib import Path
from haloband.cli import app

app(sys.argv[1:], standalone_mode=False)
print(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
"""


def repeated(path, chunk, shape):
    """A Zarr array whose chunks are all links to one file."""
    array = zarr.create_array(path, shape=shape, chunks=chunk.shape, dtype=chunk.dtype)
    array[: len(chunk), : len(chunk)] = chunk
    for y, x in list(np.ndindex(array.cdata_shape))[1:]:
        (path / f"c/{y}").mkdir(exist_ok=True)
        (path / f"c/{y}/{x}").hardlink_to(path / "c/0/0")
    return path


def test_more_than_two_billion_samples(tmp_path):
    mapped = np.lib.format.open_memmap(tmp_path / "in.npy", "w+", "u1", (50_000, 45_000))
    mapped[-40:] = noise((40, 45_000))
    mapped.flush()
    hb.run(tmp_path / "in.npy", tmp_path / "out.npy", BLUR, dtype="same")
    made = np.load(tmp_path / "out.npy", "r")
    np.testing.assert_array_equal(made[-50:], BLUR(mapped[-60:], dtype="same")[-50:])
    (tmp_path / "out.npy").unlink()


def test_a_compressed_tiff_past_four_gibibytes(tmp_path):
    chunk = np.random.default_rng(0).integers(0, 1 << 16, (1024, 1024), "u2")
    source = repeated(tmp_path / "in.zarr", chunk, (48 * 1024,) * 2)
    hb.run(source, tmp_path / "out.tif", COPY, dtype="same", compression="zstd")
    assert (tmp_path / "out.tif").stat().st_size > 1 << 32
    with tifffile.TiffFile(tmp_path / "out.tif") as file, gdal(tmp_path / "out.tif") as made:
        assert file.is_bigtiff
        np.testing.assert_array_equal(made.read(1, window=((47 * 1024, 48 * 1024),) * 2), chunk)
    (tmp_path / "out.tif").unlink()


def test_thirty_gibibytes_in_under_512_mebibytes(tmp_path):
    chunk = np.add.outer(np.arange(1024) // 8, np.arange(1024) % 97).astype("u2")
    source = repeated(tmp_path / "in.zarr", chunk, (120 * 1024, 128 * 1024))
    target, steps = tmp_path / "out.zarr", ["gaussian:sigma=2"]
    plan = hb.plan(source, steps, dtype="same", workers=2)
    assert plan.recipe.source.nbytes == 30 << 30
    # Compiling takes memory that no plan counts.
    few_rows = repeated(tmp_path / "few.zarr", chunk, (4 * 1024, 128 * 1024))
    hb.run(few_rows, tmp_path / "warm.zarr", steps, dtype="same", workers=2)
    options = ["--dtype=same", "--workers=2", "--json"]
    command = [sys.executable, "-c", PEAK, "run", source, target, *steps, *options]
    report, kibibytes = subprocess.check_output(command, text=True).splitlines()
    print(report, plan.peak_memory, kibibytes)
    assert int(kibibytes) < 512 << 10
    assert json.loads(report)["peak_memory"] <= plan.peak_memory
    expected = hb.Pipeline(steps)(np.tile(chunk, (2, 2)), dtype="same")
    np.testing.assert_array_equal(zarr.open_array(target)[-1500:, -1500:], expected[-1500:, -1500:])
