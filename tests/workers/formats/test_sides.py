"""Side files, as GDAL writes them, mean what they mean to GDAL."""

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.enums import ColorInterp
from rasterio.rpc import RPC

import haloband as hb
from tests.workers.formats.helpers import (
    BLUR,
    COPY,
    as_read,
    assert_close,
    blurred,
    gdal,
    geotiff,
    names_in,
    noise,
    write_geotiff,
)

pytestmark = pytest.mark.filterwarnings("ignore:Use `@` matmul:PendingDeprecationWarning")

PLANES = noise((3, 30, 41))
VALID = noise((30, 41), bool, seed=1)
TURNED = rasterio.Affine(30, 4, 5e5, -3, -20, 4e6)
UTM = rasterio.CRS.from_epsg(32633)
WORLD = "30\n-3\n4\n-20\n500017\n3999988.5\n"
DRIVERS = {"in.tif": "GTiff", "in.png": "PNG", "in.jpg": "JPEG"}


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def translated(name, **settings):
    """`full.tif` in a format that holds its meaning in side files alone."""
    plain = {"profile": "BASELINE"} if name.endswith(".tif") else {}
    rasterio.shutil.copy("full.tif", name, driver=DRIVERS[name], **plain, **settings)
    return name


def photo(path):
    Image.fromarray(PLANES.transpose(1, 2, 0)).save(path)
    return path


def notes(path, text):
    path.with_name(f"{path.name}.aux.xml").write_text(f"<PAMDataset>{text}</PAMDataset>")


def band(number, **roles):
    inner = "".join(f"<{role}>{value}</{role}>" for role, value in roles.items())
    return f'<PAMRasterBand band="{number}">{inner}</PAMRasterBand>'


def assert_as_in_gdal(source, **options):
    hb.run(source, "out.tif", BLUR, bands=2, overwrite=True, **options)
    with gdal(source) as given, gdal("out.tif") as made:
        scales, offsets = (np.reshape(each, (-1, 1, 1)) for each in (given.scales, given.offsets))
        expected = blurred(given.read(masked=True) * scales + offsets)
        if given.driver == "JPEG":
            # Decoders differ in their last bits.
            np.testing.assert_array_equal(np.isnan(made.read()), np.isnan(expected))
        else:
            assert_close(made.read(masked=True), expected)
        for name in ("crs", "transform", "descriptions", "units"):
            assert getattr(made, name) == getattr(given, name)


@pytest.mark.parametrize("name", DRIVERS)
@pytest.mark.parametrize("crs", ["EPSG:32633", "EPSG:7844", "+proj=laea +lat_0=5 +datum=WGS84"])
def test_a_translated_geotiff(name, crs):
    with geotiff("full.tif", PLANES[:1], crs=crs, transform=TURNED) as dataset:
        dataset.scales, dataset.offsets, dataset.descriptions = [0.5], [-3], ["λ"]
        dataset.update_tags(MAKER="a < b")
    assert_as_in_gdal(translated(name))
    with gdal("out.tif") as made:
        assert (made.crs, made.tags()["MAKER"]) == (rasterio.CRS.from_string(crs), "a < b")


@pytest.mark.parametrize("name", ["in.tif", "in.png"])
@pytest.mark.parametrize(
    "text",
    [
        "".join(band(number, NoDataValue="7.0E+00") for number in (1, 2, 3)),
        band(1, NoDataValue=7, Scale=2) + band(3, NoDataValue=9, Offset=1, UnitType="K"),
        '<Metadata><MDI key="NODATA_VALUES">{} {} {}</MDI></Metadata>'.format(*PLANES[:, 9, 9]),
    ],
    ids=["shared", "by channel", "a colour"],
)
def test_nodata(name, text, tmp_path):
    notes(photo(tmp_path / name), text)
    assert_as_in_gdal(name)
    assert np.isnan(as_read(name)).any()
    assert not np.isnan(as_read(name, nodata="none")).any()


def test_a_colour_as_nodata_inside_a_tiff():
    with geotiff("in.tif", PLANES, interleave="band") as dataset:
        dataset.update_tags(NODATA_VALUES=" ".join(map(str, PLANES[:, 9, 9])))
    assert_as_in_gdal("in.tif")
    assert np.argwhere(np.isnan(as_read("in.tif", channels=1)[0])).tolist() == [[9, 9]]


def test_a_float_as_nodata_is_exact(tmp_path):
    planes = noise((1, 9, 9), "float64")
    write_geotiff("full.tif", planes, nodata=planes[0, 4, 4])
    assert np.argwhere(np.isnan(as_read(translated("in.tif")))).tolist() == [[4, 4]]


def test_nodata_in_a_palette_is_a_number(tmp_path):
    picture = Image.fromarray(np.array([[0, 1, 2]], "uint8"), "P")
    picture.putpalette([1, 1, 1, 50, 60, 70, 1, 2, 3])
    picture.save("in.png")
    notes(tmp_path / "in.png", band(1, NoDataValue=1))
    np.testing.assert_array_equal(as_read("in.png"), [[[1, 1, 1], [np.nan] * 3, [1, 2, 3]]])


@pytest.mark.parametrize(
    "text",
    [
        "<SRS>EPSG:3857</SRS>",
        "<GeoTransform>1e3, 2, 0, 5e3, 0, -2</GeoTransform>" + band(1, NoDataValue=9),
        '<Metadata domain="xml:ESRI" format="xml"><GeodataXform><SpatialReference>'
        f"<WKT>{rasterio.CRS.from_epsg(25833).to_wkt()}</WKT>"
        "</SpatialReference></GeodataXform></Metadata>",
    ],
    ids=["system", "transform", "ArcGIS"],
)
@pytest.mark.parametrize("kind", ["Area", "Point"])
def test_notes_come_before_tags_and_tags_before_a_world_file(kind, text, tmp_path):
    with geotiff("in.tif", PLANES[:1], nodata=7) as dataset:
        dataset.update_tags(AREA_OR_POINT=kind)
    notes(tmp_path / "in.tif", text)
    (tmp_path / "in.tfw").write_text(WORLD)
    assert_as_in_gdal("in.tif")


@pytest.mark.parametrize(
    ("name", "world", "text"),
    [
        ("in.tif", "in.tfw", WORLD),
        ("IN.TIF", "IN.TFW", WORLD.replace("\n", "\r\n")),
        ("in.v2.png", "in.v2.pngw", "\ufeff" + WORLD.replace(".", ",") + "\n"),
        ("in.jpeg", "in.jgw", WORLD),
        ("in.png", "in.wld", WORLD),
    ],
)
def test_world_files(name, world, text, tmp_path):
    (tmp_path / world).write_bytes(text.encode())
    (tmp_path / world).with_suffix(".prj").write_text(UTM.to_wkt(version="WKT1_ESRI"))
    hb.run(photo(name), "out.tif", COPY, region="10:,20:")
    with gdal("out.tif") as made:
        assert made.crs == UTM
        assert made.transform == TURNED * rasterio.Affine.translation(20, 10)


@pytest.mark.parametrize("settings", [{}, {"rpb": "NO", "rpctxt": "YES"}, {"rpb": "NO"}])
def test_control_points_and_sensor_models(settings):
    points = [GroundControlPoint(r, c, 10 + c, 50 - r, 3) for r, c in [(0, 0), (30, 0), (20, 41)]]
    terms = noise((4, 20), "float32").round(2).astype(float).round(2).tolist()
    model = RPC(1, 2, 50, 3, terms[0], terms[1], 20, 21, 10, 4, terms[2], terms[3], 25, 26, 0.5, 6)
    write_geotiff("full.tif", PLANES, transform=None, gcps=points, rpcs=model)
    hb.run(translated("in.tif", **settings), "out.tif", COPY)
    with gdal("out.tif") as made:
        assert (made.rpcs, made.gcps[1]) == (model, UTM)
        found, given = (
            [(p.row, p.col, p.x, p.y, p.z) for p in ps] for ps in (made.gcps[0], points)
        )
        assert found == given


@pytest.mark.parametrize("name", DRIVERS)
@pytest.mark.parametrize("count", [1, 3])
def test_masks(name, count, tmp_path):
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
        with geotiff("full.tif", PLANES[:count]) as dataset:
            dataset.write_mask(VALID)
        translated(name)
    # GDAL puts a JPEG's mask after its last pixel.
    assert (tmp_path / f"{name}.msk").exists() == (name != "in.jpg")
    assert_as_in_gdal(name)
    with gdal("out.tif") as made:
        np.testing.assert_array_equal(made.read_masks(1) > 0, VALID)


@pytest.mark.parametrize("interleave", ["pixel", "band"])
def test_a_mask_for_each_channel(interleave):
    valid = noise(PLANES.shape, bool)
    write_geotiff("in.tif.msk", valid * np.uint8(255), interleave=interleave)
    found = as_read(write_geotiff("in.tif", PLANES), channels=[2, 0])
    np.testing.assert_array_equal(np.isnan(found), ~valid[[2, 0]].transpose(1, 2, 0))


def test_an_overview_has_its_mask_and_its_place(tmp_path):
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False), geotiff("in.tif", PLANES[:1]) as dataset:
        dataset.write_mask(VALID)
        dataset.build_overviews([2])
    notes(tmp_path / "in.tif", "<GeoTransform>1e3, 2, 0, 5e3, 0, -2</GeoTransform>")
    hb.run("in.tif", "out.tif", COPY, level=1)
    with gdal("in.tif", overview_level=0) as given, gdal("out.tif") as made:
        np.testing.assert_array_equal(made.read_masks(), given.read_masks())
        assert made.transform.almost_equals(given.transform)


def test_band_colours_and_wavelengths_are_kept():
    colors = (ColorInterp.blue, ColorInterp.green, ColorInterp.red)
    with geotiff("in.tif", PLANES.astype("uint16")) as dataset:
        dataset.colorinterp = colors
        dataset.update_tags(2, ns="IMAGERY", CENTRAL_WAVELENGTH_UM="0.56")
    hb.run("in.tif", "between.zarr", BLUR)
    hb.run("between.zarr", "out.tif", COPY, channels="1,0")
    with gdal("out.tif") as made:
        assert made.colorinterp == colors[1::-1]
        assert made.tags(1, ns="IMAGERY") == {"CENTRAL_WAVELENGTH_UM": "0.56"}


@pytest.mark.parametrize(
    ("side", "content", "cause"),
    [
        ("in.png.aux.xml", b"<PAMDataset>", r"\.aux\.xml file beside it .*no element found"),
        ("in.png.aux.xml", b"<PAMDataset><SRS>+proj=utm</SRS></PAMDataset>", "well-known text"),
        ("in.pgw", b"1\n0\n0", r"\.pgw file beside it .*six numbers"),
        ("in.RPB", b"lineOffset = 1;", "lacks coefficients"),
        ("in.png.msk", b"nothing", r"\.msk file beside it"),
        ("in.png.msk", None, "no level of 30x41 pixels; set nodata to none"),
    ],
)
def test_a_side_file_that_cannot_be_used_is_named(side, content, cause, tmp_path):
    if content:
        (tmp_path / side).write_bytes(content)
    else:
        write_geotiff(side, PLANES[:1, :9])
    with pytest.raises(hb.RefusedError, match=cause):
        hb.plan(photo("in.png"), BLUR)


def test_side_files_lie_beside_a_link_or_its_file(tmp_path):
    (tmp_path / "store").mkdir()
    notes(photo(tmp_path / "store" / "1f.png"), band(1, NoDataValue=7))
    (tmp_path / "in.png").symlink_to("store/1f.png")
    (tmp_path / "in.pgw").write_text(WORLD)
    hb.run("in.png", "out.tif", COPY)
    with gdal("out.tif") as made:
        assert made.transform == TURNED
        np.testing.assert_array_equal(np.isnan(made.read(1)), PLANES[0] == 7)


def test_a_result_does_not_inherit_the_side_files_of_a_deleted_one(tmp_path):
    notes(tmp_path / "out.tif", band(1, NoDataValue=7))
    (tmp_path / "out.tfw").write_text(WORLD)
    hb.run(photo("in.png"), "out.tif", COPY)
    assert names_in(tmp_path) == ["in.png", "out.tfw", "out.tif"]


def test_an_image_that_replaces_itself_keeps_its_place(tmp_path):
    write_geotiff("full.tif", PLANES, transform=TURNED, nodata=7)
    hb.run(translated("in.tif"), "in.tif", COPY, overwrite=True, dtype="same")
    with gdal("in.tif") as made:
        assert (made.files, made.transform, made.nodata) == (["in.tif"], TURNED, 7)
    with pytest.raises(hb.RefusedError, match="lose its place"):
        hb.run(translated("in.png"), "in.png", BLUR, overwrite=True)
    (tmp_path / "scan.pgw").write_text(WORLD)
    with pytest.raises(hb.RefusedError, match="lose its place"):
        hb.run(photo("scan.png"), "scan.png", BLUR, overwrite=True, region="5:,:")
    hb.run("scan.png", "scan.png", BLUR, overwrite=True)
    with gdal("scan.png") as made:
        assert made.transform == TURNED


@pytest.mark.parametrize(
    ("text", "resumes"),
    [
        (band(1, NoDataValue=7), False),
        (band(1, Metadata='<MDI key="STATISTICS_MEAN">3</MDI>', Histograms=""), True),
    ],
)
def test_a_job_resumes_unless_its_side_files_say_something_new(text, resumes, tmp_path):
    def interrupt(done):
        if done >= 0.5:
            raise KeyboardInterrupt

    write_geotiff("in.tif", PLANES[:1])
    with pytest.raises(KeyboardInterrupt):
        hb.run("in.tif", "out.npy", BLUR, bands=4, workers=1, progress=interrupt)
    notes(tmp_path / "in.tif", text)
    assert bool(hb.run("in.tif", "out.npy", BLUR, bands=4).rows_resumed) == resumes
