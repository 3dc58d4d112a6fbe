"""What a file says of its samples is applied on reading, and still true of the result."""

import warnings

import imagecodecs
import numpy as np
import ome_types
import pytest
import rasterio
import tifffile
import yaozarrs
import zarr
from astropy.io import fits
from astropy.wcs import WCS, FITSFixedWarning
from PIL import Image, ImageCms, ImageOps
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC
from rasterio.transform import RPCTransformer
from rio_cogeo import cog_validate

import haloband as hb
from tests.workers.formats.helpers import (
    BLUR,
    COPY,
    as_read,
    assert_close,
    assert_rounded,
    blurred,
    blurred_under_alpha,
    gdal,
    geotiff,
    noise,
    write_geotiff,
)

pytestmark = pytest.mark.filterwarnings("ignore:Use `@` matmul:PendingDeprecationWarning")

HALVE = {"op": "conv2d", "weight": np.full((1, 1, 2, 2), 0.25), "stride": 2}
MOVES = {
    "stride": ([HALVE], {}),
    "uneven stride": ([HALVE | {"weight": np.ones((1, 1, 3, 3)) / 9, "stride": (2, 3)}], {}),
    "valid": (["box:size=[5,3],mode=valid"], {}),
    "region": (["box:size=3"], {"region": "7:30,11:40"}),
    "both": ([HALVE], {"region": "8:30,10:40"}),
}


def centres(tmp_path, steps, options):
    """Where each result's centre lies in a 40x50 source: linear ramps, through the same job."""
    found = []
    for ramp in np.mgrid[:40, :50] + 0.5:
        np.save(tmp_path / "ramp.npy", ramp)
        hb.run(tmp_path / "ramp.npy", tmp_path / "moved.npy", steps, overwrite=True, **options)
        found.append(np.load(tmp_path / "moved.npy"))
    return [(y, x, found[0][y, x], found[1][y, x]) for y, x in [(1, 1), (9, 12)]]


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("kind", ["north up", "rotated", "point"])
def test_a_geotiff_stays_in_place(kind, move, tmp_path):
    steps, options = MOVES[move]
    turned = {"transform": rasterio.Affine(30, 4, 5e5, -3, -20, 4e6)} if kind == "rotated" else {}
    with geotiff(tmp_path / "in.tif", noise((1, 40, 50)), **turned) as dataset:
        dataset.update_tags(AREA_OR_POINT="Point" if kind == "point" else "Area")
    hb.run(tmp_path / "in.tif", tmp_path / "out.tif", steps, **options)
    with gdal(tmp_path / "in.tif") as given, gdal(tmp_path / "out.tif") as made:
        assert made.crs == given.crs
        for y, x, row, column in centres(tmp_path, steps, options):
            expected = given.transform * (column, row)
            assert made.transform * (x + 0.5, y + 0.5) == pytest.approx(expected, abs=1e-3)


def test_upscaling_keeps_the_footprint(tmp_path):
    planes = noise((1, 40, 50))
    source = write_geotiff(tmp_path / "in.tif", planes)
    steps = [{"op": "conv_transpose2d", "weight": np.ones((1, 1, 4, 4)), "stride": 4}]
    whole = planes[0].repeat(4, axis=0).repeat(4, axis=1)
    for name, region, part in (("all", None, np.s_[:]), ("part", "8:30,10:", np.s_[32:120, 40:])):
        hb.run(source, tmp_path / f"{name}.tif", steps, region=region)
        with gdal(source) as given, gdal(tmp_path / f"{name}.tif") as made:
            bounds = given.window_bounds(((8, 30), (10, 50))) if region else given.bounds
            assert (tuple(made.bounds), made.res) == (tuple(bounds), (7.5, 7.5))
            np.testing.assert_array_equal(made.read(1), whole[part])


def test_control_points_and_sensor_models_follow(tmp_path):
    steps, options = MOVES["both"]
    points = [GroundControlPoint(r, c, 10 + c, 50 - r) for r, c in [(0, 0), (40, 0), (20, 50)]]
    one, term = [1] + [0] * 19, np.eye(20).tolist()
    model = RPC(0, 1, 50, 1, one, term[2], 20, 20, 10, 1, one, term[1], 25, 25)
    write_geotiff(tmp_path / "in.tif", noise((1, 40, 50)), transform=None, gcps=points, rpcs=model)
    hb.run(tmp_path / "in.tif", tmp_path / "out.tif", steps, **options)
    with gdal(tmp_path / "out.tif") as made:
        moved = [(point.row, point.col, point.x) for point in made.gcps[0]]
        assert moved == [(-4, -5, 10), (16, -5, 10), (6, 20, 60)]
        with RPCTransformer(model) as before, RPCTransformer(made.rpcs) as after:
            row, column = before.rowcol(10.3, 50.2, op=float)
            assert after.rowcol(10.3, 50.2, op=float) == pytest.approx(
                ((row - 8) / 2, column / 2 - 5)
            )


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize(
    "cards",
    [
        {"CDELT1": -1e-3, "CDELT2": 2e-3, "CROTA2": 20.0},
        {"CDELT1": -1e-3, "CDELT2": 2e-3, "PC1_2": 0.3, "PC2_1": -0.2},
        {"CD1_1": -1e-3, "CD1_2": 2e-4, "CD2_1": 1e-4, "CD2_2": 1e-3}
        | {"CTYPE1": "RA---TAN-SIP", "CTYPE2": "DEC--TAN-SIP", "A_ORDER": 2, "B_ORDER": 2}
        | {"A_2_0": 1e-3, "A_1_1": -2e-3, "B_0_2": 3e-3},
        {"PLTRAH": 2, "PLTRAM": 0, "PLTRAS": 0.0, "PLTDECSN": "+", "PLTDECD": 60, "PLTDECM": 0}
        | {"PLTDECS": 0.0, "CNPIX1": 701, "CNPIX2": 903, "XPIXELSZ": 25.0, "YPIXELSZ": 25.0}
        | {f"PPO{n}": 1.7e4 * (n % 3 == 0) for n in range(1, 7)}
        | {f"AMD{a}{n}": {1: 67.0, 4: 1e-3}.get(n, 0.0) for a in "XY" for n in range(1, 21)},
    ],
)
def test_a_fits_image_stays_on_the_sky(cards, move, tmp_path):
    steps, options = MOVES[move]
    sky = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRPIX1": 20.0, "CRPIX2": 9.5}
    header = fits.Header(sky | {"CRVAL1": 30.0, "CRVAL2": 60.0} | cards)
    fits.writeto(tmp_path / "in.fits", noise((40, 50), "float32"), header)
    hb.run(tmp_path / "in.fits", tmp_path / "out.fits", steps, **options)
    with warnings.catch_warnings(action="ignore", category=FITSFixedWarning):
        before, after = WCS(header), WCS(fits.getheader(tmp_path / "out.fits"))
    for y, x, row, column in centres(tmp_path, steps, options):
        expected = before.all_pix2world(column - 0.5, row - 0.5, 0)
        np.testing.assert_allclose(after.all_pix2world(x, y, 0), expected, atol=1e-7, rtol=0)


@pytest.mark.parametrize("format", ["tiff", "zarr"])
def test_a_place_on_the_sky_survives_another_format(format, tmp_path):
    header = fits.Header({"CTYPE1": "RA---TAN", "CRPIX1": 3.0, "OBJECT": "A & <B>", "BUNIT": "Jy"})
    fits.writeto(tmp_path / "in.fits", noise((9, 9), "float32"), header)
    hb.run(tmp_path / "in.fits", tmp_path / "between", BLUR, format=format)
    hb.run(tmp_path / "between", tmp_path / "out.fits", COPY)
    assert dict(header).items() <= dict(fits.getheader(tmp_path / "out.fits")).items()
    hb.run(tmp_path / "between", tmp_path / "edges.fits", ["sobel"])
    assert "BUNIT" not in fits.getheader(tmp_path / "edges.fits")


@pytest.mark.parametrize("tiled", [False, True])
def test_fits_blank_scale_and_offset(tiled, tmp_path):
    counts = noise((40, 50), "int16")
    counts[20, 25] = -999
    hdu = (fits.CompImageHDU if tiled else fits.ImageHDU)(counts.copy())
    hdu.header.update(BSCALE=0.25, BZERO=-1000.5, BLANK=-999)
    fits.HDUList([fits.PrimaryHDU(), hdu]).writeto(tmp_path / "in.fits")
    hb.run(tmp_path / "in.fits", tmp_path / "out.fits", BLUR, bands=2, dtype="same")
    expected = blurred(np.where(counts == -999, np.nan, counts * 0.25 - 1000.5))
    assert_close(fits.getdata(tmp_path / "out.fits"), expected)


@pytest.mark.parametrize("name", ["out.fits", "out.fits.fz"])
def test_an_unsigned_fits_result_declares_its_blank(name, tmp_path):
    planes = noise((1, 20, 20), "uint16") + 1
    planes[0, 5, 5] = 0
    hb.run(
        write_geotiff(tmp_path / "in.tif", planes, nodata=0), tmp_path / name, COPY, dtype="same"
    )
    header = fits.getheader(tmp_path / name, -1, do_not_scale_image_data=True)
    assert header["BLANK"] + header["BZERO"] == 0
    np.testing.assert_array_equal(as_read(tmp_path / name), np.where(planes[0], planes[0], np.nan))


def test_cubes_need_axes_unless_they_say_what_the_third_is(tmp_path):
    cube = noise((3, 9, 9), "float32")
    fits.writeto(tmp_path / "deep.fits", cube)
    with pytest.raises(hb.RefusedError, match="set axes to 'ZYX'"):
        hb.plan(tmp_path / "deep.fits", BLUR)
    fits.writeto(
        tmp_path / "radio.fits", cube[None], fits.Header({"CTYPE3": "FREQ", "CTYPE4": "STOKES"})
    )
    hb.run(tmp_path / "radio.fits", tmp_path / "out.fits", BLUR)
    assert_close(fits.getdata(tmp_path / "out.fits"), blurred(cube[None]))


def test_gdal_scales_names_and_units(tmp_path):
    counts = noise((3, 30, 40), "int16")
    counts[1, 14, 20] = -9999
    with geotiff(tmp_path / "in.tif", counts, nodata=-9999, interleave="band") as dataset:
        dataset.scales, dataset.offsets = (0.1, 1, 2), (0, 5, -1)
        dataset.descriptions, dataset.units = ("red", "near & far", "λ"), ("K", "m", "s")
        dataset.update_tags(2, WAVELENGTH="865")
    hb.run(tmp_path / "in.tif", tmp_path / "out.tif", BLUR, channels=["λ", 1], bands=2)
    values = np.ma.masked_equal(counts, -9999) * np.c_[[0.1, 1, 2]][..., None]
    with gdal(tmp_path / "out.tif") as made:
        assert_close(made.read(masked=True), blurred(values + np.c_[[0, 5, -1]][..., None])[[2, 1]])
        assert (made.descriptions, made.units) == (("λ", "near & far"), ("s", "m"))
        assert (made.scales, made.offsets, made.tags(2)) == ((1, 1), (0, 0), {"WAVELENGTH": "865"})


def test_the_lowest_float_as_nodata(tmp_path):
    planes, lowest = noise((1, 9, 9), "float32"), float(np.finfo("f4").min)
    planes[0, 4, 4] = lowest
    path = write_geotiff(tmp_path / "in.tif", planes, nodata=lowest)
    assert np.argwhere(np.isnan(as_read(path))).tolist() == [[4, 4]]
    assert as_read(path, nodata="none")[4, 4] == lowest


def test_nan_is_missing_in_a_geotiff_and_a_number_in_a_plain_one(tmp_path):
    planes = np.ones((1, 20, 20), "f4")
    planes[0, 9, 9] = np.nan
    tifffile.imwrite(tmp_path / "plain.tif", planes[0])
    write_geotiff(tmp_path / "geo.tif", planes)
    for name, count in (("plain.tif", 25), ("geo.tif", 1)):
        hb.run(tmp_path / name, tmp_path / "out.npy", BLUR, overwrite=True)
        assert np.isnan(np.load(tmp_path / "out.npy")).sum() == count


def test_a_mask_is_missing_and_same_is_the_files_type(tmp_path):
    planes, valid = noise((2, 30, 40)), noise((30, 40), bool, seed=1)
    with (
        rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True),
        geotiff(tmp_path / "in.tif", planes) as dataset,
    ):
        dataset.write_mask(valid)
    hb.run(tmp_path / "in.tif", tmp_path / "out.tif", BLUR, dtype="same")
    with gdal(tmp_path / "out.tif") as made:
        assert made.dtypes == ("uint8", "uint8")
        assert_rounded(made.read(masked=True), blurred(np.where(valid, planes, np.nan)))
        np.testing.assert_array_equal(made.read_masks(1) > 0, valid)


@pytest.mark.parametrize("name", ["out.tif", "out.png"])
def test_class_zero_stays_valid_beside_nodata_zero(name, tmp_path):
    planes = np.array([[[0, 5, 200]]], "uint8")
    hb.run(
        write_geotiff(tmp_path / "in.tif", planes, nodata=0),
        tmp_path / name,
        ["threshold:value=99"],
    )
    with gdal(tmp_path / name) as made:
        assert made.read(1, masked=True).tolist() == [[None, 0, 1]]
    np.testing.assert_array_equal(as_read(tmp_path / name), [[np.nan, 0, 1]])


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["in.jpg", "in.png", "in.tif"])
def test_orientation(name, orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(noise((24, 40, 3))).save(tmp_path / name, exif=exif)
    with Image.open(tmp_path / name) as given:
        upright = np.asarray(ImageOps.exif_transpose(given))
    np.testing.assert_array_equal(as_read(tmp_path / name, bands=3), upright)


def test_hidden_colours_leave_no_fringe(tmp_path):
    pixels = np.zeros((20, 20, 4), "uint8")
    pixels[:, :10], pixels[:, 10:] = (250, 120, 0, 255), (0, 0, 255, 0)
    Image.fromarray(pixels).save(tmp_path / "in.png")
    hb.run(tmp_path / "in.png", tmp_path / "out.png", ["gaussian:sigma=2", "box:size=3"])
    made = imagecodecs.png_decode((tmp_path / "out.png").read_bytes())
    assert 0 < made[0, 12, 3] < 255
    assert (made[made[..., 3] > 0][:, :3] == (250, 120, 0)).all()
    hb.run(tmp_path / "in.png", tmp_path / "plain.npy", BLUR, nodata="none")
    np.testing.assert_array_equal(np.load(tmp_path / "plain.npy"), BLUR(pixels))
    hb.run(tmp_path / "in.png", tmp_path / "out.npy", ["sobel"])
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), hb.Pipeline(["sobel"])(pixels))


def test_premultiplied_colours_are_filtered_as_they_are(tmp_path):
    pixels = noise((20, 20, 4))
    pixels[..., 3] += 130
    tifffile.imwrite(tmp_path / "in.tif", pixels, photometric="rgb", extrasamples=["assocalpha"])
    hb.run(tmp_path / "in.tif", tmp_path / "out.tif", BLUR)
    with tifffile.TiffFile(tmp_path / "out.tif") as made:
        assert made.pages.first.extrasamples == (1,)
        np.testing.assert_array_equal(made.asarray(), BLUR(pixels))
    hb.run(tmp_path / "in.tif", tmp_path / "out.png", COPY)
    with gdal(tmp_path / "out.png") as made:
        assert_rounded(made.read(1), pixels[..., 0] * 255.0 / pixels[..., 3])


def test_grey_with_alpha(tmp_path):
    pixels = noise((20, 20, 2), "uint16")
    (tmp_path / "in.png").write_bytes(imagecodecs.png_encode(pixels))
    hb.run(tmp_path / "in.png", tmp_path / "out.tif", BLUR)
    with gdal(tmp_path / "out.tif") as made:
        assert_close(made.read(), blurred_under_alpha(pixels.transpose(2, 0, 1)))
        assert made.colorinterp[1].name == "alpha"


@pytest.mark.parametrize("target", ["out.jpg", "out.png", "out.tif"])
@pytest.mark.parametrize("source", ["in.jpg", "in.png", "in.tif"])
def test_profile_and_resolution(source, target, tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(noise((24, 40, 3))).save(tmp_path / source, icc_profile=profile, dpi=(300, 200))
    halve = HALVE | {"weight": np.full((3, 1, 2, 2), 0.25), "groups": 3}
    hb.run(tmp_path / source, tmp_path / target, [halve], dtype="uint8")
    with Image.open(tmp_path / target) as made:
        assert made.info["icc_profile"] == profile
        assert tuple(map(float, made.info["dpi"])) == pytest.approx((150, 100), abs=0.1)


def test_cmyk(tmp_path):
    Image.fromarray(noise((24, 40, 3))).convert("CMYK").save(tmp_path / "in.jpg")
    for name in ("out.tif", "out.jpg"):
        hb.run(tmp_path / "in.jpg", tmp_path / name, COPY, dtype="same")
        with Image.open(tmp_path / "in.jpg") as given, Image.open(tmp_path / name) as made:
            assert made.mode == "CMYK"
            assert np.abs(np.asarray(made, float) - np.asarray(given)).mean() < 2


@pytest.fixture
def microscope(tmp_path):
    array = noise((2, 2, 300, 280), "uint16")
    fields = {"axes": "TCYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25, "TimeIncrement": 3.0}
    fields["Channel"] = {"Name": ["DAPI", "α-tubulin"], "Color": [65535, 16711935]}  # noqa: RUF001
    tifffile.imwrite(tmp_path / "in.ome.tif", array, metadata=fields, tile=(64, 64))
    return tmp_path / "in.ome.tif", array


def halved(planes):
    height, width = planes.shape[-2:]
    margins = [(0, 0)] * (planes.ndim - 2) + [(0, height % 2), (0, width % 2)]
    even = np.ma.masked_invalid(np.pad(planes.astype(float), margins, "edge"))
    blocks = np.ma.stack([even[..., y::2, x::2] for y in (0, 1) for x in (0, 1)])
    return blocks.mean(axis=0).filled(np.nan)


def test_ome_tiff_to_ome_zarr_and_back(microscope, tmp_path):
    source, array = microscope
    hb.run(source, tmp_path / "out.zarr", BLUR, pyramid=True, region="20:,:")
    yaozarrs.validate_zarr_store(tmp_path / "out.zarr")
    group = zarr.open_group(tmp_path / "out.zarr")
    assert_close(group["1"][...], halved(BLUR(array, axes="TCYX")[..., 20:, :]))
    assert group.attrs["ome"]["multiscales"][0]["datasets"][1]["coordinateTransformations"] == [
        {"type": "scale", "scale": [3, 1, 0.5, 1]},
        {"type": "translation", "translation": [0, 0, 5.125, 0.25]},
    ]
    hb.run(tmp_path / "out.zarr", tmp_path / "out.tif", COPY, level=1, pyramid=True, channels="1,0")
    pixels = (
        ome_types.from_xml(tifffile.tiffcomment(tmp_path / "out.tif"), validate=True)
        .images[0]
        .pixels
    )
    assert (pixels.physical_size_x, pixels.physical_size_y, pixels.time_increment) == (1, 0.5, 3)
    assert (pixels.size_t, pixels.size_c, pixels.planes[0].position_y) == (2, 2, 5.125)
    assert [(c.name[-4:], c.color.as_hex()) for c in pixels.channels] == [
        ("ulin", "#0f0"),
        ("DAPI", "#00f"),
    ]
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out.tif"), group["1"][...][:, ::-1])
    assert_close(tifffile.imread(tmp_path / "out.tif", level=1), halved(group["1"][...][:, ::-1]))


def test_ome_tiff_to_imagej_and_back(microscope, tmp_path):
    hb.run(microscope[0], tmp_path / "fiji.tif", COPY, format="imagej")
    hb.run(tmp_path / "fiji.tif", tmp_path / "out.ome.tif", COPY)
    pixels = ome_types.from_tiff(tmp_path / "out.ome.tif").images[0].pixels
    assert (pixels.physical_size_x, pixels.physical_size_y, pixels.time_increment) == (0.5, 0.25, 3)
    assert pixels.channels[0].name == "DAPI"


@pytest.mark.parametrize("interleave", ["pixel", "band"])
def test_overviews_leave_holes_out(interleave, tmp_path):
    planes = noise((2, 601, 1031), "float32")
    planes[:, 101:200, 300:333] = -9999
    source = write_geotiff(tmp_path / "in.tif", planes, nodata=-9999, interleave=interleave)
    hb.run(source, tmp_path / "out.tif", COPY, format="cog", compression="zstd")
    assert cog_validate(tmp_path / "out.tif", strict=True, quiet=True) == (True, [], [])
    expected = np.where(planes == -9999, np.nan, planes)
    for level in range(3):
        expected = halved(expected)
        with gdal(tmp_path / "out.tif", overview_level=level) as made:
            assert_close(made.read(), expected)


@pytest.mark.parametrize("name", ["out.tif", "out.zarr"])
def test_overviews_of_labels_invent_no_class(name, tmp_path):
    array = noise((2, 40, 50, 3))
    np.save(tmp_path / "in.npy", array)
    hb.run(tmp_path / "in.npy", tmp_path / name, ["threshold:value=60"], axes="NYXC", pyramid=True)
    made = as_read(tmp_path / name, level=1)
    made = made if name == "out.tif" else made.transpose(0, 2, 3, 1)
    np.testing.assert_array_equal(made, array[:, ::2, ::2] > 60)


@pytest.mark.parametrize("format", ["zarr2", "zarr3"])
def test_a_place_on_the_ground_survives_zarr(format, tmp_path):
    planes = noise((2, 30, 40), "int16")
    with geotiff(tmp_path / "in.tif", planes, nodata=-1) as dataset:
        dataset.descriptions = ("red", "nir")
    hb.run(tmp_path / "in.tif", tmp_path / "out.zarr", COPY, format=format, dtype="same")
    stored = zarr.open_array(tmp_path / "out.zarr").attrs
    assert (stored["proj:code"], stored["spatial:transform"]) == (
        "EPSG:32633",
        [30, 0, 5e5, 0, -30, 4e6],
    )
    hb.run(tmp_path / "out.zarr", tmp_path / "out.tif", COPY, dtype="same")
    with gdal(tmp_path / "in.tif") as given, gdal(tmp_path / "out.tif") as made:
        for name in ("crs", "transform", "nodata", "descriptions"):
            assert getattr(made, name) == getattr(given, name)


def test_a_zarr_fill_value_is_not_nodata(tmp_path):
    zarr.create_array(tmp_path / "in.zarr", shape=(9, 9), dtype="u1", fill_value=7)
    assert (as_read(tmp_path / "in.zarr") == 7).all()


def test_series_by_number_and_name(tmp_path):
    with tifffile.TiffWriter(tmp_path / "in.ome.tif") as file:
        for size, name in ((9, "label"), (12, "tissue")):
            file.write(noise((size, size)), metadata={"Name": name, "PhysicalSizeX": size})
    for series in (1, "tissue"):
        report = hb.run(
            tmp_path / "in.ome.tif", tmp_path / "out.tif", COPY, series=series, overwrite=True
        )
        assert (report.shape, report.image) == ((12, 12), "series 1, level 0")
        assert ome_types.from_tiff(tmp_path / "out.tif").images[0].pixels.physical_size_x == 12
    with pytest.raises(hb.RefusedError, match="no series 2: use 0 to 1, or 'label', 'tissue'"):
        hb.plan(tmp_path / "in.ome.tif", COPY, series=2)


@pytest.mark.parametrize(
    "steps", [["gaussian:sigma=3,mode=wrap"], ["disk:radius=20"], ["standardize"], ["box:size=31"]]
)
def test_a_region_has_the_bits_of_the_whole(steps, tmp_path):
    array = noise((300, 400), "float32")
    np.save(tmp_path / "in.npy", array)
    whole = hb.Pipeline(steps)(array)
    for region in (np.s_[:50, 390:], np.s_[133:290, 17:300], np.s_[299:, :1]):
        bands = min(3, len(whole[region]))
        hb.run(
            tmp_path / "in.npy",
            tmp_path / "out.npy",
            steps,
            region=region,
            bands=bands,
            overwrite=True,
        )
        np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), whole[region])


def test_a_grey_image_can_give_several_channels(tmp_path):
    tifffile.imwrite(tmp_path / "in.tif", grey := noise((40, 30)))
    hb.run(tmp_path / "in.tif", tmp_path / "out.npy", COPY, channels="0,0,0", bands=3)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), np.dstack([grey] * 3))
