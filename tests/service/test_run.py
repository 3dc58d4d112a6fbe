"""`POST /v1/run`."""

import io
import json

import numpy as np
import pytest
import tifffile
from PIL import Image

import haloband as hb
from tests.service.running import npy, problem
from tests.workers.formats.helpers import noise

ARRAY = noise((70, 50), "float32")


def run(service, content, step=("gaussian:sigma=2",), **query):
    return service.http.post("/v1/run", params={"step": list(step), **query}, content=content)


@pytest.mark.parametrize(
    ("array", "options"),
    [
        (ARRAY, {}),
        (np.asfortranarray(ARRAY), {}),
        (ARRAY.astype(">f8"), {}),
        (noise((70, 50), "complex64"), {}),
        (noise((70, 50), "bool"), {}),
        (noise((30, 20, 3)), {"dtype": "same"}),
        (noise((30, 20, 3)), {"channels": "2,0", "region": "3:20,5:"}),
        (noise((5, 30, 20)), {"axes": "CYX", "nodata": "7", "bands": "4"}),
        (noise((30, 20)), {"nodata": "7", "dtype": "same"}),
    ],
)
def test_an_array_gives_the_very_file_of_a_local_run(service, tmp_path, array, options):
    steps = ["gaussian:sigma=2", "box:size=[3,4],mode=wrap"]
    np.save(tmp_path / "in.npy", array)
    local = hb.run(tmp_path / "in.npy", tmp_path / "out.npy", steps, **options)
    # Asking for a codec takes the path through files, and the rest the one in memory.
    for more in ({}, {}, {"compression": "none"}):
        response = run(service, npy(array), steps, **options, **more)
        assert response.content == (tmp_path / "out.npy").read_bytes()
        report = hb.Report.model_validate_json(response.headers["haloband-report"])
        for name in ("shape", "axes", "dtype", "nodata", "image", "format", "clipped"):
            assert getattr(report, name) == getattr(local, name)
        assert report.vector_unit == local.vector_unit


def test_a_png_comes_back_as_tiff_unless_rounding_is_asked_for(service):
    photo, held = noise((40, 60, 3)), set((service.state / "held").iterdir())
    Image.fromarray(photo).save(file := io.BytesIO(), "png")
    exact = run(service, file.getvalue(), name="in.png")
    assert exact.headers["content-disposition"].endswith("in-result.tif")
    np.testing.assert_array_equal(
        tifffile.imread(io.BytesIO(exact.content)), hb.gaussian_filter(photo, 2)
    )
    rounded = run(service, file.getvalue(), name="in.png", format="png")
    assert json.loads(rounded.headers["haloband-report"])["dtype"] == "uint8"
    expected = hb.gaussian_filter(photo, 2, dtype="same")
    np.testing.assert_array_equal(Image.open(io.BytesIO(rounded.content)), expected)
    assert run(service, file.getvalue(), format="zarr").content.startswith(b"PK")
    assert set((service.state / "held").iterdir()) <= held


def test_a_kernel_file_is_read_anew_for_each_call(service, folder):
    for kernel in ([[1.0, 2.0]], [[3.0], [4.0]]):
        np.save(folder / "k.npy", kernel)
        response = run(service, npy(ARRAY), [f"correlate:kernel={folder.name}/k.npy"])
        np.testing.assert_array_equal(
            np.load(io.BytesIO(response.content)), hb.correlate(ARRAY, kernel)
        )


@pytest.mark.parametrize(
    ("content", "query", "cause"),
    [
        (npy(ARRAY), {"step": []}, "give step"),
        (npy(ARRAY), {"step": ["blur"]}, "unknown step"),
        (npy(ARRAY), {"dtpye": "same"}, "dtpye"),
        (npy(ARRAY), {"dtype": ["same", "uint8"]}, "at most once"),
        (npy(ARRAY), {"cluster": "local"}, "cannot set cluster"),
        (npy(ARRAY), {"step": ["conv2d:weight=[[[[1]]]],padding=30000"]}, "submit it as a job"),
        (npy(ARRAY), {"precision": "float16"}, "needs a GPU"),
        (npy(ARRAY)[:-1], {"name": "cut.npy"}, "cannot read 'cut.npy'"),
        (npy(np.zeros((0, 4))), {}, "empty"),
        (npy(np.zeros((5, 5, 5))), {}, "axes"),
        (npy(np.array([{}, {}])), {}, "Python objects"),
        (b"", {}, "empty"),
    ],
    ids=range(12),
)
def test_refusals(service, content, query, cause):
    assert cause in problem(run(service, content, **query), 422)
