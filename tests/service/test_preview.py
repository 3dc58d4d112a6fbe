"""Thumbnails."""

import io
import tracemalloc

import numpy as np
import pytest
import tifffile
from PIL import Image

from haloband.planner.options import Options
from haloband.service.preview import SIDE, thumbnail
from haloband.workers.formats.places import locate
from haloband.workers.formats.source import open_source
from tests.service.running import blank
from tests.workers.formats.helpers import noise


def shown(path, array=None, **options):
    if array is not None:
        np.save(path, array)
    picture = thumbnail(open_source(locate(path), Options(**options), None))
    return np.asarray(Image.open(io.BytesIO(picture)))


def test_a_small_photograph_is_shown_as_it_is(tmp_path):
    photo = noise((40, 60, 3))
    np.testing.assert_array_equal(
        shown(tmp_path / "a.npy", photo), np.dstack([photo, np.full((40, 60), 255)])
    )


def test_values_are_stretched_and_missing_ones_are_clear(tmp_path):
    ramp = np.tile(np.linspace(1e6, 2e6, 256), (256, 1))
    ramp[0, :3] = -9999, np.nan, 1e30
    grey, opacity = np.moveaxis(shown(tmp_path / "a.npy", ramp, nodata=-9999), -1, 0)
    assert np.abs(grey[1:] - np.arange(256)).max() <= 2
    assert np.argwhere(opacity == 0).tolist() == [[0, 0], [0, 1]]


@pytest.mark.parametrize("dtype", ["uint8", "bool", "complex64", "int64"])
def test_one_rare_label_is_visible(tmp_path, dtype):
    labels = np.zeros((100, 100), dtype)
    labels[7, 9] = 1
    np.testing.assert_array_equal(shown(tmp_path / "a.npy", labels)[..., 0], 255 * (labels != 0))


@pytest.mark.parametrize("value", [0, 1e300, -np.inf, np.nan])
def test_a_flat_image_is_flat(tmp_path, value):
    picture = shown(tmp_path / "a.npy", np.full((5, 7), value, float))
    assert (picture == picture[0, 0]).all()
    assert picture[0, 0, 1] == 255 * np.isfinite(value)


def test_tiles_and_rows_give_one_picture(tmp_path):
    image = noise((2100, 3300), "uint16")
    tifffile.imwrite(tmp_path / "a.tif", image, tile=(256, 256))
    picture = shown(tmp_path / "a.npy", image)
    assert picture.shape == (489, SIDE, 2)
    np.testing.assert_array_equal(shown(tmp_path / "a.tif"), picture)


@pytest.mark.parametrize("shape", [(60_000, 60_000), (1, 300_000_000), (300_000_000, 1)])
def test_memory_does_not_follow_the_image(tmp_path, shape):
    blank(tmp_path / "a.npy", shape)
    tracemalloc.start()
    try:
        assert max(shown(tmp_path / "a.npy").shape) == SIDE
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()
