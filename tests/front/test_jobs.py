"""`hb.run` and `hb.plan`."""

import inspect
import threading

import numpy as np
import pytest
import tifffile
import zarr

import haloband as hb
from haloband.planner.options import Options, parse_options
from tests.workers.formats.helpers import BLUR, gdal, names_in, noise

ARRAY = noise((300, 200, 3))


@pytest.fixture
def source(tmp_path):
    np.save(tmp_path / "in.npy", ARRAY)
    return tmp_path / "in.npy"


@pytest.mark.parametrize("function", [hb.run, hb.plan])
def test_every_option_is_a_keyword(function):
    parameters = inspect.signature(function).parameters
    for name in Options.model_fields:
        assert parameters[name].kind == inspect.Parameter.KEYWORD_ONLY


def test_the_report_counts(source, tmp_path):
    seen = []
    options = {"dtype": np.uint8, "bands": 3, "workers": 2, "progress": seen.append}
    report = hb.run(str(source), tmp_path / "out.npy", ["scale:factor=3"], **options)
    assert (report.shape, report.axes, report.dtype) == (ARRAY.shape, "YXC", "uint8")
    assert (report.bands, report.workers, report.halo_bytes, report.retries) == (3, 2, 0, 0)
    assert report.clipped == (ARRAY > 85).sum()
    assert seen == sorted(seen)
    assert (len(seen), seen[-1]) == (3, 1)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), np.minimum(ARRAY * 3.0, 255))


def test_the_report_names_a_marker_that_npy_cannot_hold(source, tmp_path):
    assert hb.run(source, tmp_path / "a.npy", ["threshold:value=9"], nodata=0).nodata == 255
    assert hb.run(source, tmp_path / "b.npy", ["threshold:value=9"]).nodata is None


def test_progress_covers_overviews(source, tmp_path):
    seen = []
    hb.run(source, tmp_path / "out.tif", BLUR, pyramid=True, bands=1, progress=seen.append)
    assert seen[-2:] == [0.8, 1]


def test_a_plan_is_that_of_the_run(source, tmp_path):
    plan = hb.plan(source, BLUR, target=tmp_path / "out.zarr", chunks=64, workers=2)
    assert names_in(tmp_path) == ["in.npy"]
    report = hb.run(source, tmp_path / "out.zarr", BLUR, chunks=64, workers=2)
    assert (plan.shape, plan.dtype, plan.bands) == (report.shape, report.dtype, report.bands)
    assert hb.plan(ARRAY, BLUR, bands=7).bands == 7


def test_only_jobs_of_one_kind_share_their_programs(source, tmp_path):
    def stage(steps="gaussian:sigma=1", **options):
        return hb.plan(source, [steps], **{"nodata": float("nan")} | options).stages[-1]

    first = stage()
    np.save(source, ARRAY[::-1])
    assert stage() is first
    for change in ({"steps": "gaussian:sigma=2"}, {"dtype": "same"}, {"nodata": 3}, {"bands": 2}):
        assert stage() is not stage(**change)
    first = stage()
    np.save(source, ARRAY[1:])
    assert stage() is not first


def test_a_plan_reads_no_pixels(tmp_path):
    zarr.create_array(tmp_path / "in.zarr", shape=(10**6,) * 2, chunks=(512, 512), dtype="u2")
    (tmp_path / "in.zarr/c/0").mkdir(parents=True)
    (tmp_path / "in.zarr/c/0/0").write_text("not a chunk")
    plan = hb.plan(tmp_path / "in.zarr", BLUR, workers=1000)
    assert (plan.shape, plan.workers) == ((10**6,) * 2, 1000)
    assert plan.peak_memory < 128 << 20


def test_a_job_of_one_short_strip_starts_no_thread(source, tmp_path):
    before, seen = set(threading.enumerate()), set()
    options = {"workers": 1, "progress": lambda _: seen.update(threading.enumerate())}
    hb.run(source, tmp_path / "out.npy", BLUR, **options)
    assert threading.current_thread() in seen <= before


def test_jobs_run_side_by_side(source, tmp_path):
    targets = [tmp_path / f"{number}.tif" for number in range(6)]
    threads = [threading.Thread(target=hb.run, args=(source, path, BLUR)) for path in targets]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for path in targets:
        np.testing.assert_array_equal(tifffile.imread(path), BLUR(ARRAY))


@pytest.mark.parametrize("name", ["out.tif", "out.zarr", "out.fits"])
def test_actors_write_the_same_bits(name, embedded, source, tmp_path):
    pyramid = {} if name == "out.fits" else {"pyramid": True, "chunks": 64}
    hb.run(source, tmp_path / "in.tif", [], dtype="same", chunks=32)
    for where in (None, embedded):
        options = {"cluster": where, "workers": 2, "bands": 2, "overwrite": True, **pyramid}
        report = hb.run(tmp_path / "in.tif", tmp_path / name, BLUR, **options)
        assert (report.halo_bytes > 0) == bool(where)
        hb.run(tmp_path / name, tmp_path / f"{where}.npy", [], level=1 if pyramid else None)
    assert (tmp_path / "None.npy").read_bytes() == (tmp_path / f"{embedded}.npy").read_bytes()


@pytest.mark.parametrize("name", ["out.png", "out.jpg"])
@pytest.mark.parametrize("step", ["sobel", "sigmoid", "correlate:kernel=[[1,1]]"])
def test_photos_refuse_what_would_be_clipped(step, name, source, tmp_path):
    with pytest.raises(hb.RefusedError, match=r"scale and set dtype, or write TIFF"):
        hb.run(source, tmp_path / name, [step])
    assert hb.run(source, tmp_path / name, [step], dtype="uint8").dtype == "uint8"


def test_photos_take_the_sources_type_when_the_range_is_kept(source, tmp_path):
    hb.run(source, tmp_path / "out.png", ["unsharp:sigma=1"])
    with gdal(tmp_path / "out.png") as made:
        expected = hb.Pipeline(["unsharp:sigma=1"])(ARRAY, dtype="uint8")
        np.testing.assert_array_equal(made.read().transpose(1, 2, 0), expected)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("out.bmp", {}, "cannot tell a format.*set format"),
        ("out.tif", {"format": "gif"}, "unknown format 'gif'"),
        ("absent/out.tif", {}, "no folder"),
        ("out.npy", {"pyramid": True}, "pyramid does not apply to npy"),
        ("out.npy", {"compression": "zstd"}, "not one of none"),
        ("out.tif", {"compression": "jpeg"}, "not one of deflate"),
        ("out.tif", {"compression": "deflate:99"}, "levels 1 to 12"),
        ("out.tif", {"chunks": 100}, "multiples of 16"),
        ("out.zarr", {"chunks": 64, "shards": 96}, "multiples of the chunks"),
        ("out.tif", {"hdu": 1}, "hdu does not apply to npy"),
        ("out.tif", {"channels": [3]}, "no channel 3: use 0 to 2"),
        ("out.tif", {"region": "0:301,:"}, "0:301 is not a range inside 0:300"),
        ("out.tif", {"region": (0, 0, 9, 9)}, "rows, then columns"),
        ("out.tif", {"axes": "YX"}, "do not fit shape"),
        ("out.tif", {"bands": 301}, "more than the image's 300 rows"),
        ("out.png", {"axes": "YXN"}, "one frame"),
        ("out.png", {"dtype": "float32"}, "no float32 samples"),
        ("out.jpg", {"channels": [0, 1]}, "has 2 channels"),
        ("out.fits", {"compression": "rice"}, "rice would round"),
    ],
)
def test_refusals_name_the_cause_and_change_nothing(name, options, cause, source, tmp_path):
    with pytest.raises(hb.RefusedError, match=cause):
        hb.run(source, tmp_path / name, BLUR, **options)
    assert names_in(tmp_path) == ["in.npy"]


def test_unusable_sources(tmp_path):
    (tmp_path / "notes.tif").write_text("hello, world")
    np.save(tmp_path / "cube.npy", np.zeros((9, 9, 9)))
    np.save(tmp_path / "line.npy", np.zeros(9))
    np.save(tmp_path / "text.npy", np.full((9, 9), "a"))
    for source, cause in [
        (tmp_path / "absent.tif", "no such file"),
        (tmp_path / "notes.tif", "not an image in a known format"),
        (tmp_path, "not a Zarr store"),
        (tmp_path / "cube.npy", "name them with axes"),
        (tmp_path / "line.npy", "two axes or more"),
        (tmp_path / "text.npy", "not supported"),
        ("ftp://127.0.0.1/in.tif", "ftp:// URLs are not supported"),
        (ARRAY, "path or a URL"),
    ]:
        with pytest.raises(hb.RefusedError, match=cause):
            hb.run(source, tmp_path.with_suffix(".tif"), BLUR)


@pytest.mark.parametrize(
    "region", ["5:9,:7", "[[5, 9], [, 7]]", [[5, 9], [None, 7]], np.s_[5:9, :7]]
)
def test_ways_to_write_a_region(region):
    options = parse_options({"region": region})
    assert options.region == ((5, 9), (None, 7))
    assert Options.model_validate_json(options.model_dump_json()) == options
