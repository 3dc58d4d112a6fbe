"""Jobs on the embedded Ray when nothing goes wrong."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.ndimage
import tifffile

import haloband as hb
from haloband.workers.executors import executor_for
from tests.reference import assert_accurate, assert_same_bits
from tests.workers.cluster import support
from tests.workers.cluster.support import BLUR, read

LANDSAT = support.ROOT / "../shared/samples/images/geotiff_landsat_6band_u8.tif"


@pytest.mark.parametrize(("mode", "edges"), [("reflect", 2), ("wrap", 4)])
@pytest.mark.parametrize("width", [200, 5000])
def test_each_halo_comes_from_the_neighbour(mode, edges, width, embedded, tmp_path):
    image = support.make_image(tmp_path / "in.npy", shape=(40, width))
    steps = hb.Pipeline([{"op": "correlate", "kernel": np.eye(11), "mode": mode}])
    report = hb.run(
        tmp_path / "in.npy", tmp_path / "out.npy", steps, cluster=embedded, workers=2, bands=2
    )
    assert (report.halo_bytes, report.halo_bytes_rebuilt) == (edges * 5 * width * 4, 0)
    assert (report.workers, report.retries) == (2, 0)
    assert_same_bits(read(tmp_path / "out.npy"), steps(image))


@pytest.mark.parametrize("steps", support.STAGED)
@pytest.mark.parametrize(("shape", "memory"), [((90, 70), None), ((200, 9000), "20MiB")])
def test_stages_exchange_their_halos(steps, shape, memory, embedded, tmp_path):
    image, pipeline = support.make_image(tmp_path / "in.npy", shape=shape), hb.Pipeline(steps)
    options = {"cluster": embedded, "workers": 2, "bands": 7, "memory": memory}
    report = hb.run(tmp_path / "in.npy", tmp_path / "out.npy", pipeline, **options)
    assert report.halo_bytes > 0 == report.halo_bytes_rebuilt
    assert_same_bits(read(tmp_path / "out.npy"), pipeline(image))
    stack = np.stack([image[:, :70], -image[::-1, :70], image[:, -70:]])
    assert_same_bits(pipeline(stack, axes="NYX", **options), pipeline(stack, axes="NYX"))


def test_overviews_are_made_on_actors_too(embedded, tmp_path):
    support.make_image(tmp_path / "in.npy", shape=(700, 600))
    for name, cluster in (("threads.tif", None), ("actors.tif", embedded)):
        hb.run(tmp_path / "in.npy", tmp_path / name, BLUR, format="cog", cluster=cluster, workers=2)
    assert (tmp_path / "actors.tif").read_bytes() == (tmp_path / "threads.tif").read_bytes()


def test_jobs_from_many_threads_share_the_same_warm_actors(embedded):
    executor_for(embedded).start(2)
    before = {hello.process for hello in support.actors(embedded)}
    images = [np.random.default_rng(seed).random((90 + seed, 70), np.float32) for seed in range(16)]
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda image: BLUR(image, cluster=embedded, workers=2, bands=5), images)
    for result, image in zip(results, images, strict=True):
        assert_same_bits(result, BLUR(image))
    assert before <= {hello.process for hello in support.actors(embedded)}


def test_an_array_of_several_blocks_in_any_layout(embedded, monkeypatch):
    monkeypatch.setattr("haloband.workers.cluster.arrays.BLOCK_BYTES", 20_000)
    stack = np.random.default_rng(0).integers(0, 999, (2, 3, 2, 61, 47)).astype(">u2")
    for array, axes in ((stack, "TZCYX"), (stack.T, "XYCZT"), (stack[..., ::-2, :], "TCZYX")):
        result = BLUR(array, axes=axes, cluster=embedded, workers=2, bands=3)
        assert_same_bits(result, BLUR(array, axes=axes))


def test_a_masked_array(embedded):
    image = np.ma.masked_greater(np.random.default_rng(0).random((50, 40), np.float32), 0.9)
    assert_same_bits(BLUR(image, cluster=embedded, workers=2, bands=2), BLUR(image))


@pytest.mark.skipif(not LANDSAT.exists(), reason="the sample images are not here")
def test_the_command_on_a_real_geotiff(tmp_path):
    flags = ["--cluster", "local", "--workers", "2", "--bands", "2", "--json"]
    command = [*support.HALOBAND, "run", LANDSAT, tmp_path / "out.tif", "gaussian:sigma=2", *flags]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert report["halo_bytes"] == 2 * 8 * 349 * 6
    source = tifffile.imread(LANDSAT).astype(np.float64)
    expected = scipy.ndimage.gaussian_filter(source, (2, 2, 0))
    assert_accurate(tifffile.imread(tmp_path / "out.tif"), expected, expected, 5e-6)
