"""Real files through a job, with both ends read by other libraries."""

import warnings

import numpy as np
import pytest
import tifffile
import yaozarrs
import zarr
from astropy.io import fits
from astropy.wcs import WCS, FITSFixedWarning
from PIL import Image, ImageOps
from rio_cogeo import cog_validate

import haloband as hb
from tests.workers.formats.helpers import (
    BLUR,
    assert_close,
    assert_rounded,
    blurred,
    blurred_under_alpha,
    gdal,
    sample,
)


def assert_same_place(made, given):
    assert made.crs == given.crs
    assert made.transform == given.transform


@pytest.mark.parametrize("format", ["tiff", "cog"])
@pytest.mark.parametrize(
    "name",
    [
        "geotiff_rgb_u8_nodata0.tif",
        "geotiff_dem_i16.tif",
        "geotiff_slope_f32_nodata9999.tif",
        "geotiff_landsat_6band_u8.tif",
        "cog_f32_nan.tif",
        "tiff_striped_lzw_predictor2.tif",
        "tiff_bigtiff_bigendian.tif",
    ],
)
def test_tiffs_keep_values_place_and_holes(name, format, tmp_path):
    hb.run(sample(name), tmp_path / "out.tif", BLUR, format=format, bands=2)
    with gdal(sample(name)) as given, gdal(tmp_path / "out.tif") as made:
        assert_close(made.read(masked=True), blurred(given.read(masked=True)))
        assert_same_place(made, given)
        assert made.colorinterp == given.colorinterp
        assert made.nodata is None or np.isnan(made.nodata)
        assert made.nodata is not None or given.nodata is None
        assert not any(key.startswith("STATISTICS") for key in made.tags(1))
        assert made.tags().get("MISSION_ID") == given.tags().get("MISSION_ID")
        if format == "cog":
            assert made.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
            assert cog_validate(tmp_path / "out.tif", strict=True, quiet=True) == (True, [], [])


def test_an_integer_result_keeps_the_marker_and_no_valid_sample_takes_it(tmp_path):
    source = sample("geotiff_rgb_u8_nodata0.tif")
    hb.run(source, tmp_path / "out.tif", BLUR, dtype="same")
    with gdal(source) as given, gdal(tmp_path / "out.tif") as made:
        assert (made.nodata, made.dtypes[0]) == (0, "uint8")
        np.testing.assert_array_equal(made.read_masks(), given.read_masks())
        assert_rounded(made.read(), np.nan_to_num(blurred(given.read(masked=True))))


def test_rgba_geotiff(tmp_path):
    source = sample("geotiff_rgba_u8.tif")
    hb.run(source, tmp_path / "out.tif", BLUR, dtype="same")
    with gdal(source) as given, gdal(tmp_path / "out.tif") as made:
        assert_rounded(made.read(), blurred_under_alpha(given.read()))
        assert made.colorinterp == given.colorinterp
        assert_same_place(made, given)


def test_jpeg_cog_with_a_mask(tmp_path):
    source = sample("cog_jpeg_ycbcr_mask.tif")
    hb.run(source, tmp_path / "out.tif", BLUR, level=1)
    # GDAL smooths chroma in another way than libjpeg, so the colours come from tifffile.
    colors = tifffile.imread(source, level=1).transpose(2, 0, 1)
    with gdal(source, overview_level=0) as given, gdal(tmp_path / "out.tif") as made:
        expected = blurred(np.ma.array(colors, mask=given.read_masks() == 0))
        assert_close(made.read(masked=True), expected)
        assert_same_place(made, given)


def test_palette_cog(tmp_path):
    source, window = sample("cog_palette_u8_large.tif"), ((3900, 4300), (6700, 7168))
    hb.run(source, tmp_path / "out.tif", BLUR, region=window)
    with gdal(source) as given, gdal(tmp_path / "out.tif") as made:
        table = np.array([given.colormap(1)[index][:3] for index in range(256)])
        indices = given.read(1, window=((3898, 4302), (6698, 7168)))
        assert 0 < (indices == 0).mean() < 1
        colors = np.where(indices == 0, np.nan, table[indices].transpose(2, 0, 1))
        assert_close(made.read(masked=True), blurred(colors)[:, 2:-2, 2:])
        assert made.transform.almost_equals(given.window_transform(window), 1e-7)
        assert [kind.name for kind in made.colorinterp] == ["red", "green", "blue"]


def test_min_is_white(tmp_path):
    source = sample("tiff_1bit_miniswhite.tif")
    hb.run(source, tmp_path / "out.tif", BLUR)
    with Image.open(source) as given, gdal(tmp_path / "out.tif") as made:
        assert_close(made.read(1), blurred(np.asarray(given)))


def test_imagej_hyperstack(tmp_path):
    source = sample("imagej_hyperstack_u16.tif")
    hb.run(source, tmp_path / "out.tif", BLUR)
    with gdal(source) as given, Image.open(tmp_path / "out.tif") as made:
        for page, expected in enumerate(given.subdatasets):
            made.seek(page)
            with gdal(expected) as plane:
                assert_close(np.asarray(made), blurred(plane.read(1)))
        assert made.n_frames == len(given.subdatasets) == 3
    with tifffile.TiffFile(source) as given, tifffile.TiffFile(tmp_path / "out.tif") as made:
        assert (made.series[0].axes, made.imagej_metadata["unit"]) == ("CYX", "um")
        assert made.pages.first.resolution == pytest.approx(given.pages.first.resolution)
        for key in ("Labels", "Ranges", "LUTs", "finterval"):
            np.testing.assert_array_equal(made.imagej_metadata[key], given.imagej_metadata[key])


@pytest.mark.parametrize("name", ["png_gray16.png", "png_rgb16.png"])
def test_sixteen_bit_png(name, tmp_path):
    hb.run(sample(name), tmp_path / "out.png", BLUR)
    with gdal(sample(name)) as given, gdal(tmp_path / "out.png") as made:
        assert made.dtypes[0] == "uint16"
        assert_rounded(made.read(), blurred(given.read()))


def test_palette_png_with_transparency(tmp_path):
    source = sample("png_palette_trns.png")
    hb.run(source, tmp_path / "out.png", BLUR)
    with Image.open(source) as given, gdal(tmp_path / "out.png") as made:
        colors = np.asarray(given.convert("RGBA")).transpose(2, 0, 1)
        assert_rounded(made.read(), blurred_under_alpha(colors))


def test_jpeg_is_turned_upright(tmp_path):
    source = sample("jpeg_exif_orientation6.jpg")
    hb.run(source, tmp_path / "out.jpg", BLUR)
    with Image.open(source) as given, Image.open(tmp_path / "out.jpg") as made:
        upright = np.asarray(ImageOps.exif_transpose(given))[:300].transpose(2, 0, 1)
        assert (made.height, made.width, made.getexif().get(0x0112, 1)) == (1200, 1800, 1)
        error = np.asarray(made)[:298].transpose(2, 0, 1) - blurred(upright)[:, :298]
        assert np.abs(error).mean() < 1


@pytest.mark.parametrize(
    ("name", "hdu", "chosen"),
    [
        ("fits_f32_nan_wcs.fits", None, 0),
        ("fits_u16_extension.fits", None, 1),
        ("fits_u16_extension.fits", 4, 4),
        ("fits_u16_extension.fits", "sci", 1),
        ("fits_i16_rice_compressed.fits", None, 1),
    ],
)
def test_fits(name, hdu, chosen, tmp_path):
    report = hb.run(sample(name), tmp_path / "out.fits", BLUR, hdu=hdu, bands=3)
    assert report.image.startswith(f"hdu {chosen}")
    with fits.open(sample(name)) as given, fits.open(tmp_path / "out.fits") as made:
        made.verify("exception")
        assert_close(made[0].data, blurred(given[chosen].data))
        with warnings.catch_warnings(action="ignore", category=FITSFixedWarning):
            before, after = WCS(given[chosen].header), WCS(made[0].header)
        np.testing.assert_array_equal(
            after.all_pix2world(20, 30, 0), before.all_pix2world(20, 30, 0)
        )
        assert made[0].header.get("TELESCOP") == given[0].header.get("TELESCOP")
        assert not {"CHECKSUM", "DATAMIN", "GOODMAX", "BZERO"} & set(made[0].header)


@pytest.mark.parametrize(
    ("name", "axes"), [("nuclei_u8.ome.zarr", None), ("multichunk_f64.ome.zarr", "ZYX")]
)
def test_ome_zarr(name, axes, tmp_path):
    hb.run(sample(name), tmp_path / "out.zarr", BLUR, axes=axes, pyramid=True)
    yaozarrs.validate_zarr_store(tmp_path / "out.zarr")
    given, made = (
        zarr.open_group(path, mode="r") for path in (sample(name), tmp_path / "out.zarr")
    )
    assert_close(made["0"][...], blurred(given["0"][...]))
    before, after = given.attrs["multiscales"][0], made.attrs["multiscales"][0]
    assert after["axes"] == before["axes"]
    assert after["datasets"][0] == before["datasets"][0]
    if "omero" in given.attrs:
        shown, was = made.attrs["omero"]["channels"][0], given.attrs["omero"]["channels"][0]
        assert (shown["label"], shown["color"]) == (was["label"], was["color"])
