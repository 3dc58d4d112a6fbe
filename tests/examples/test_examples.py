"""The examples do what they say, on small inputs. The service's tests run `upscale.py`."""

import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image
from rio_cogeo import cog_validate
from scipy import ndimage

from tests import models
from tests.manual import run_script
from tests.workers.formats.helpers import gdal, sample


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", [None, "geotiff_slope_f32_nodata9999.tif"])
def test_elevation_is_smoothed_around_its_holes(name):
    source = sample(name) if name else "terrain.tif"
    given = f"--source={source}" if name else "--size=601"
    run_script("examples/elevation.py", "out.tif", given, "--sigma=2", "--picture=pair.png")
    assert cog_validate("out.tif", strict=True, quiet=True)[0]
    with gdal(source) as before, gdal("out.tif") as after:
        assert before.crs
        assert (after.crs, after.transform) == (before.crs, before.transform)
        heights, found = before.read(1, masked=True).astype(float), after.read(1)
    assert heights.mask.any()
    sums, weights = (ndimage.gaussian_filter(x, 2) for x in (heights.filled(0), 1.0 - heights.mask))
    expected = sums / np.where(weights > 0, weights, np.nan)
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    with Image.open("pair.png") as pair:
        assert pair.height == min(420, len(found))


@pytest.mark.parametrize("model", [None, "unet2d_nuclei.onnx"])
def test_nuclei_are_marked_in_a_pyramid(model):
    given = [f"--model={models.sample(model)}"] if model else []
    arguments = ["--size=301", "--channel=DAPI", "--picture=pair.png", *given]
    run_script("examples/nuclei.py", "out.ome.zarr", *arguments)
    store = zarr.open_group("out.ome.zarr")
    levels = store.attrs["ome"]["multiscales"][0]["datasets"]
    sizes = [level["coordinateTransformations"][0]["scale"][-1] for level in levels]
    assert sizes == pytest.approx([0.65, 1.3], rel=0.01)
    mask = store[levels[0]["path"]][...].squeeze()
    stained = ndimage.median_filter(tifffile.imread("slide.ome.tif"), 5) > 280
    assert mask.dtype == np.uint8
    assert (mask & stained).sum() / (mask | stained).sum() > 0.75
