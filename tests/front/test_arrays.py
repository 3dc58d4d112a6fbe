"""The functions on arrays, as a caller meets them."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import haloband as hb
from tests.reference import assert_same_bits

IMAGE = np.random.default_rng(0).random((40, 50), np.float32)


def test_every_public_name_loads():
    assert all(getattr(hb, name).__name__ == name for name in hb.__all__)


def test_a_warm_call_loads_no_compiler_and_no_cluster():
    script = (
        "import sys, numpy, haloband; haloband.gaussian_filter(numpy.ones((9, 9)), 1);"
        "print([name for name in ('numba', 'ray', 'fastapi', 'onnx') if name in sys.modules])"
    )
    runs = [subprocess.check_output([sys.executable, "-c", script], text=True) for _ in range(2)]
    assert runs[1].strip() == "[]"


@pytest.mark.parametrize(
    ("image", "options", "cause"),
    [
        (np.ones(5), {}, "two axes or more"),
        (np.ones((0, 5)), {}, "empty"),
        (np.ones((5, 6, 7)), {}, "name them with axes"),
        (np.ones((3, 3, 3)), {}, "name them with axes"),
        (np.full((2, 2), "a"), {}, "not supported"),
        (IMAGE, {"axes": "CYX"}, "do not fit shape"),
        (IMAGE, {"bands": 41}, "more than the image's 40 rows"),
        (IMAGE, {"workers": 0}, "workers"),
        (IMAGE, {"memory": "lots"}, "memory"),
        (IMAGE, {"dtype": "text"}, "not a sample type"),
        (IMAGE, {"dtype": "complex64"}, "the result is real"),
        (IMAGE, {"device": "tpu"}, "device"),
        (IMAGE, {"precision": "float16"}, "needs a GPU"),
        (IMAGE, {"out": np.ones((40, 49), np.float32)}, r"must be float32 of shape \(40, 50\)"),
        (IMAGE, {"out": IMAGE}, "overlaps the input"),
        (IMAGE, {"out": IMAGE[::-1]}, "overlaps the input"),
        (IMAGE, {"out": np.broadcast_to(np.float32(0), (40, 50))}, "written to"),
    ],
)
def test_refusals_name_the_cause_and_change_nothing(image, options, cause):
    before = image.copy()
    with pytest.raises(hb.HalobandError, match=cause):
        hb.gaussian_filter(image, 1, **options)
    np.testing.assert_array_equal(image, before)


def test_a_kernel_changed_in_place_is_a_new_kernel():
    kernel = np.ones((1, 1))
    pipeline = hb.Pipeline([{"op": "correlate", "kernel": kernel}])
    assert_same_bits(hb.correlate(IMAGE, kernel), IMAGE)
    kernel *= 2
    assert_same_bits(hb.correlate(IMAGE, kernel), 2 * IMAGE)
    assert_same_bits(pipeline(IMAGE), IMAGE)


def test_callers_on_many_threads_share_a_pipeline():
    pipeline, images = hb.Pipeline(["gaussian:sigma=2", "sobel"]), [IMAGE * n for n in range(40)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda image: pipeline(image, workers=3), images))
    for image, result in zip(images, results, strict=True):
        assert_same_bits(result, pipeline(image, workers=1))


def test_a_view_keeps_a_large_result_from_being_reused():
    image = np.ones((2600, 2600), np.float32)
    corner = hb.correlate(image, [[1]])[:2, :2]
    for _ in range(3):
        assert hb.correlate(image, [[5]])[0, 0] == 5
    assert (corner == 1).all()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_filter():
    expected = hb.gaussian_filter(IMAGE, 1, workers=2)
    if not (child := os.fork()):
        os._exit(not np.array_equal(hb.gaussian_filter(IMAGE, 1, workers=2), expected))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        ("sys.modules['triton'] = None", r"pip install 'haloband[gpu]'"),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = ''", "device cuda "),
    ],
)
@pytest.mark.parametrize("cluster", ["", "--cluster=local"])
def test_cuda_is_refused_without_the_extra_or_a_gpu(setup, cause, cluster, tmp_path):
    np.save(tmp_path / "in.npy", IMAGE)
    program = f"import os, sys; {setup}; from haloband.cli import main; main()"
    job = f"run in.npy out.npy sobel --device=cuda {cluster}".split()
    done = subprocess.run(
        [sys.executable, "-c", program, *job], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 2
    assert cause in done.stderr
    assert [file.name for file in tmp_path.iterdir()] == ["in.npy"]
