"""Images, references and independent readers for the tests of files."""

import contextlib
import warnings
from pathlib import Path

import numpy as np
import pytest
import rasterio

import haloband as hb
from tests import reference

SAMPLES = Path(__file__).parents[3].parent / "shared" / "samples" / "images"
WEIGHTS = np.outer([1, 4, 6, 4, 1], [1, 2, 3, 2, 0.5]) / 136
"""Sums to one, and is lopsided so that a flip or a transpose shows."""
BLUR = hb.Pipeline([{"op": "correlate", "kernel": WEIGHTS}])
COPY = hb.Pipeline([])


def sample(name):
    if not (SAMPLES / name).exists():
        pytest.skip(f"the sample image {name} is not beside the checkout")
    return SAMPLES / name


def noise(shape, dtype="uint8", seed=0):
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind == "c":
        return (rng.random(shape) + 1j * rng.random(shape)).astype(dtype)
    low = -100 if dtype.kind != "u" else 0
    return rng.uniform(low, 120 if dtype.itemsize == 1 else 2000, shape).astype(dtype)


def blurred(planes):
    """`BLUR` over the last two axes. Masked samples and NaN are missing."""
    values = np.ma.filled(np.ma.asarray(planes).astype(float), np.nan)
    return reference.correlate_with_holes(values, WEIGHTS)


def blurred_under_alpha(planes):
    """Channels first, alpha last."""
    planes = np.asarray(planes, float)
    alpha = blurred(planes[-1:])
    colors = blurred(planes[:-1] * planes[-1:]) / np.where(alpha > 0, alpha, np.inf)
    return np.concatenate([colors, alpha])


def assert_close(found, expected):
    found = np.ma.filled(np.ma.asarray(found).astype(float), np.nan)
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=2e-6, atol=2e-6 * np.nanmax(np.abs(expected)))


def assert_rounded(found, expected):
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() <= 0.5 + 1e-6 * np.nanmax(np.abs(expected))


@contextlib.contextmanager
def gdal(path, mode="r", **settings):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        # rasterio multiplies transforms in a way that affine has begun to warn of.
        warnings.simplefilter("ignore", PendingDeprecationWarning)
        with rasterio.open(path, mode, **settings) as dataset:
            yield dataset


def geotiff(path, planes, **settings):
    """A GeoTIFF in UTM with 30 m pixels, open for more to be set."""
    count, height, width = planes.shape
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(30, 0, 5e5, 0, -30, 4e6)}
    shape = {"count": count, "height": height, "width": width, "dtype": planes.dtype}

    @contextlib.contextmanager
    def opened():
        with gdal(path, "w", driver="GTiff", **shape, **(place | settings)) as dataset:
            dataset.write(planes)
            yield dataset

    return opened()


def write_geotiff(path, planes, **settings):
    with geotiff(path, planes, **settings):
        return path


def as_read(path, **options):
    """A file's pixels as a job sees them."""
    target = Path(path).with_name("as-read.npy")
    hb.run(path, target, COPY, overwrite=True, **options)
    return np.load(target)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())
