"""Statistics are of the whole image, and never of a band."""

import math
from fractions import Fraction
from itertools import cycle

import numpy as np
import pytest

import haloband as hb
from haloband.planner.layers.statistics import SORTED
from haloband.workers.statistics.totals import Sums
from tests.reference import assert_accurate, assert_same_bits


def scene(dtype, offset=0.0):
    ramp = np.arange(45)[:, None, None] * [1, -2, 0.1]
    return (np.random.default_rng(0).normal(offset, 3, (2, 45, 70, 3)) + ramp).astype(dtype)


def run(step, image, **options):
    pipeline = hb.Pipeline([step])
    whole = pipeline(image, axes="NYXC", bands=1, **options)
    for bands in (2, 7, 45):
        assert_same_bits(pipeline(image, axes="NYXC", bands=bands, **options), whole)
    return whole


@pytest.mark.parametrize(("dtype", "offset"), [("f4", 0), ("f4", 1e5), ("i2", -50), ("f8", 1e12)])
def test_zero_mean_and_unit_variance(dtype, offset):
    image = scene(dtype, offset)
    wide = image.astype(float) - offset
    expected = (wide - wide.mean((1, 2), keepdims=True)) / wide.std((1, 2), keepdims=True)
    assert_accurate(run("standardize", image), expected)


@pytest.mark.parametrize("dtype", ["f4", "i2", "f8"])
@pytest.mark.parametrize("percents", [[1, 99.8], [0, 100]])
def test_percentiles(dtype, percents):
    image = scene(dtype)
    low, high = np.percentile(image.astype(float), percents, (1, 2), keepdims=True)
    assert_accurate(
        run({"op": "standardize", "percentiles": percents}, image), (image - low) / (high - low)
    )


def test_missing_samples_are_skipped():
    image = scene("f4")
    image[0, :20, :, 1] = np.nan
    wide, over = image.astype(float), {"axis": (1, 2), "keepdims": True}
    marked = np.nan_to_num(image, nan=-9999)
    expected = (wide - np.nanmean(wide, **over)) / np.nanstd(wide, **over)
    assert_accurate(run("standardize", marked, nodata=-9999), expected)
    low, high = np.nanpercentile(wide, [2, 98], **over)
    assert_accurate(
        run("standardize:percentiles=[2,98]", marked, nodata=-9999), (wide - low) / (high - low)
    )


@pytest.mark.parametrize("step", ["standardize", "standardize:percentiles=[1,99]"])
def test_a_constant_channel_becomes_zero_and_nan_spreads(step):
    image = scene("f4")
    image[..., 0], image[1, 3, 3, 2] = 0.7, np.nan
    result = run(step, image)
    assert np.abs(result[..., 0]).max() < 1e-6
    assert np.isnan(result).all(axis=(1, 2)).tolist() == [[False] * 3, [False, False, True]]


@pytest.mark.parametrize("dtype", ["f4", "i2", "f8"])
def test_percentiles_of_planes_too_large_to_sort(dtype):
    image = np.random.default_rng(0).normal(0, 300, (2, 45, 11700, 2)).astype(dtype)
    assert image[0, ..., 0].size > SORTED
    image[0, :9, :, 1] = -9999
    wide = np.where(image == -9999, np.nan, image.astype(float))
    low, high = np.nanpercentile(wide, [0.3, 71], (1, 2), keepdims=True)
    result = run("standardize:percentiles=[0.3,71]", image, nodata=-9999)
    assert_accurate(result, (wide - low) / (high - low))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_sums_are_exact_over_every_exponent(dtype):
    random, kind = np.random.default_rng(0), np.finfo(dtype)
    powers = random.integers(kind.minexp - kind.nmant, kind.maxexp - 12, (3, 2, 7, 40))
    samples = np.ldexp(random.uniform(-1, 1, powers.shape), powers).astype(dtype)
    samples[1, 0, 4:] = -samples[1, 0, :3]
    samples[1, 0, 3] = kind.smallest_subnormal
    sums = Sums(None, [])
    whole = sums.combined(sums.part(samples[:, :, :2]), sums.part(samples[:, :, 2:]))
    expected = [[math.fsum(plane.ravel()) for plane in frame] for frame in samples]
    assert [found.pixel.tolist() for found in sums.concluded(whole)] == expected


def test_sums_are_rounded_once():
    most, random = np.finfo(float).max, np.random.default_rng(0)
    rows = [[0, 0, -0.0], [most, 2.0**969, 0], [most, most, -most], [5e-324, 1e-310, -3e-320]]
    # Halfway between two numbers, and just to either side of that.
    for power, sign, odd in zip(range(-1020, 1000, 3), cycle([1, -1]), cycle([0, 0, 2.0**-52])):
        nudge = random.integers(-1, 2) * 2.0 ** -random.integers(54, 200)
        rows.append(sign * np.ldexp([1 + odd, 2.0**-53, nudge], power))
    sums = Sums(None, [])
    (found,) = sums.concluded(sums.part(np.array(rows)[None, :, None]))
    assert found.pixel.tolist() == [float(sum(map(Fraction, row))) for row in rows]


def test_sums_that_are_not_finite():
    most = np.finfo(float).max
    rows = [[np.inf, 1], [-np.inf, 1], [np.inf, -np.inf], [np.nan, 1], [-most, -most]]
    sums = Sums(None, [])
    (found,) = sums.concluded(sums.part(np.array(rows)[None, :, None]))
    np.testing.assert_array_equal(found.pixel, [np.inf, -np.inf, np.nan, np.nan, -np.inf])
