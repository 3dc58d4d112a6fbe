"""Zarr stores, as xarray and GDAL write them and as people pass them on."""

import shutil

import numpy as np
import pytest
import rasterio
import tifffile
import xarray
import zarr

import haloband as hb
from tests.workers.formats.helpers import BLUR, COPY, as_read, assert_close, blurred, gdal, noise

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

RAIN = noise((2, 30, 40), "int16") / 4
RAIN[1, 9, 9] = np.nan
CRS, TRANSFORM = rasterio.CRS.from_epsg(32633), rasterio.Affine(30, 0, 5e5, 0, -30, 4e6)
ENCODINGS = {
    "floats": {},
    "packed": {"dtype": "int16", "scale_factor": 0.25, "_FillValue": -999},
    "zero": {"dtype": "uint16", "scale_factor": 0.25, "add_offset": -30, "_FillValue": 0},
    "unsigned": {"dtype": "int16", "_Unsigned": "true", "_FillValue": -1}
    | {"scale_factor": 1 / 64, "add_offset": -30},
}


def write_dataset(path, version=3, encoding="floats"):
    """With cell bounds and a latitude for each pixel, whose names sort before the data's."""
    places = {
        "y": ("y", 4e6 - 15 - 30 * np.arange(30), {"bounds": "bounds_y"}),
        "x": 5e5 + 15 + 30 * np.arange(40),
        "lat": (("y", "x"), RAIN[0]),
        "crs": ((), 0, {"crs_wkt": CRS.to_wkt(version="WKT2_2019")}),
    }
    arrays = {
        "bounds_y": (("y", "ends"), np.zeros((30, 2))),
        "rain": (("time", "y", "x"), RAIN, {"grid_mapping": "crs"}),
    }
    encodings = {"rain": ENCODINGS[encoding]}
    if encoding == "packed":
        encodings["x"] = {"dtype": "int16", "scale_factor": 15, "add_offset": 5e5, "_FillValue": -1}
    xarray.Dataset(arrays, places).to_zarr(path, zarr_format=version, encoding=encodings)
    return path


def assert_is_blurred_rain(path):
    assert_close(tifffile.imread(path), blurred(RAIN))
    with gdal(path) as made:
        assert (made.crs, made.transform) == (CRS, TRANSFORM)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_variable_has_its_holes_and_its_place_however_it_is_named(version, encoding, tmp_path):
    store = write_dataset(tmp_path / "in.zarr", version, encoding)
    zipped = shutil.make_archive(store, "zip", tmp_path, "in.zarr")
    fills = {"floats": np.nan, "packed": -999, "zero": 0, "unsigned": 65535}
    nodata = fills[encoding] if version == 2 else None
    for source, series in [(store, None), (store, "rain"), (store / "rain", None), (zipped, 2)]:
        report = hb.run(
            source, tmp_path / "out.tif", BLUR, series=series, nodata=nodata, overwrite=True
        )
        assert report.image == ("" if source == store / "rain" else "series rain")
        assert_is_blurred_rain(tmp_path / "out.tif")


def test_gdals_own_store(tmp_path):
    planes = noise((1, 30, 40), "int16")
    layout = {"count": 1, "height": 30, "width": 40, "dtype": "int16", "nodata": planes[0, 9, 9]}
    with gdal(
        tmp_path / "in.zarr", "w", driver="Zarr", crs=CRS, transform=TRANSFORM, **layout
    ) as d:
        d.write(planes)
    assert (as_read(tmp_path / "in.zarr") == planes).all()
    hb.run(tmp_path / "in.zarr", tmp_path / "out.tif", BLUR, nodata=planes[0, 9, 9])
    with gdal(tmp_path / "out.tif") as made:
        assert_close(made.read(), blurred(np.ma.masked_equal(planes, planes[0, 9, 9])))
        assert (made.crs, made.transform) == (CRS, TRANSFORM)


def test_the_default_fill_of_a_group_with_no_coordinates_is_a_number(tmp_path):
    group = zarr.create_group(tmp_path / "in.zarr", zarr_format=2)
    group.create_array("a", shape=(9, 9), dtype="u1", attributes={"_ARRAY_DIMENSIONS": ["y", "x"]})
    assert (as_read(tmp_path / "in.zarr") == 0).all()


def test_coordinates_in_float32_and_a_transform_in_their_place(tmp_path):
    step = 1 / 3600
    fine = {"y": np.float32(50 - step * np.arange(30)), "x": np.float32(170 + step * np.arange(40))}
    stated = {"spatial_ref": ((), 0, {"GeoTransform": "5e5 30 4 4e6 -3 -20"})}
    for places, expected in [
        (fine, (step, 0, 170 - step / 2, 0, -step, 50 + step / 2)),
        (stated, (30, 4, 5e5, -3, -20, 4e6)),
    ]:
        xarray.Dataset({"a": (("y", "x"), RAIN[0])}, places).to_zarr(tmp_path / "in.zarr", mode="w")
        hb.run(tmp_path / "in.zarr", tmp_path / "out.tif", COPY, overwrite=True)
        with gdal(tmp_path / "out.tif") as made:
            assert made.transform[:6] == pytest.approx(expected, abs=step / 100)


def test_a_system_whose_text_is_not_latin(tmp_path):
    crs = rasterio.CRS.from_string("+proj=laea +lat_0=5 +datum=WGS84")
    wkt = crs.to_wkt(version="WKT2_2019")[:-1] + ',REMARK["Côte d\u2019Ivoire, 8°W"]]'
    said = {"proj:wkt2": wkt, "spatial:transform": TRANSFORM[:6]}
    zarr.create_array(tmp_path / "in.zarr", data=RAIN[0], attributes=said)
    hb.run(tmp_path / "in.zarr", tmp_path / "out.tif", COPY)
    hb.run(tmp_path / "out.tif", tmp_path / "out.zarr", COPY)
    with gdal(tmp_path / "out.tif") as made:
        assert made.crs == crs
    assert zarr.open_array(tmp_path / "out.zarr").attrs["_CRS"] == {"wkt": wkt}


def test_coordinates_beside_a_named_array_cannot_lie_outside_its_group(tmp_path):
    store = write_dataset(tmp_path / "in.zarr")
    (store / "x").rename(tmp_path / "x")
    (store / "x").symlink_to(tmp_path / "x")
    hb.run(store / "rain", tmp_path / "out.tif", COPY)
    with gdal(tmp_path / "out.tif") as made:
        assert made.transform.is_identity


@pytest.mark.parametrize("part", ["c/1/1", "c/1"])
def test_chunks_behind_a_broken_link_are_not_fill(part, tmp_path):
    zarr.create_array(tmp_path / "in.zarr", data=RAIN[0], chunks=(16, 16))
    (tmp_path / "in.zarr" / part).rename(tmp_path / "moved")
    (tmp_path / "in.zarr" / part).symlink_to(tmp_path / "absent")
    with pytest.raises(hb.JobError, match="leads nowhere"):
        as_read(tmp_path / "in.zarr")


def test_an_npz_archive_is_named(tmp_path):
    np.savez(tmp_path / "in.npz", RAIN)
    with pytest.raises(hb.RefusedError, match=r"npz archive: save the array as \.npy"):
        hb.plan(tmp_path / "in.npz", COPY)
