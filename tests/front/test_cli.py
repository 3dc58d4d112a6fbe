"""The command line, as its own process."""

import json
import os
import pty
import subprocess
import sys

import numpy as np
import pytest
import tifffile
from scipy import ndimage

import haloband as hb
from haloband.planner.options import Options
from tests.workers.formats.helpers import gdal, names_in, noise, sample, write_geotiff

ARRAY = noise((300, 200), "uint16")
COMMAND = [sys.executable, "-m", "haloband.cli"]


def haloband(*arguments, status=0):
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("in.npy", ARRAY)
    return tmp_path


def test_the_landsat_scene_matches_scipy():
    source = sample("geotiff_landsat_6band_u8.tif")
    done = haloband(
        "run", source, "out.tif", "gaussian:sigma=2", "--workers=2", "--bands=2", "--json"
    )
    report = hb.Report.model_validate_json(done.stdout)
    assert (report.shape, report.bands, report.workers) == ((352, 349, 6), 2, 2)
    assert done.stderr.endswith("100%\n")
    with gdal(source) as given, gdal("out.tif") as made:
        expected = ndimage.gaussian_filter(given.read().astype(float), (0, 2, 2))
        np.testing.assert_allclose(made.read(), expected, rtol=2e-6)


def test_steps_come_as_text_and_as_files(folder):
    (folder / "in").mkdir()
    (folder / "in/k.csv").write_text("1;2;1\r\n")
    steps = [{"op": "correlate", "kernel": "k.csv", "normalize": True}]
    (folder / "in/steps.json").write_text(json.dumps({"steps": steps}))
    options = ["--dtype", "same", "--region", "10:90,:50", "--nodata", "-1", "--chunks", "32x16"]
    done = haloband(
        "run", "in.npy", "out.tif", "box:size=[19,4],mode=wrap", "in/steps.json", *options
    )
    assert done.stdout.startswith("out.tif: 80x50 YX uint16 in ")
    pipeline = hb.Pipeline(["box:size=[19,4],mode=wrap", "correlate:kernel=[[0.25,0.5,0.25]]"])
    expected = pipeline(ARRAY, dtype="same")[10:90, :50]
    np.testing.assert_array_equal(tifffile.imread("out.tif"), expected)


def test_a_terminal_gets_a_bar():
    ours, theirs = pty.openpty()
    command = [*COMMAND, "run", "in.npy", "[out].tif", "sobel"]
    environment = os.environ | {"TERM": "xterm", "PYTHONIOENCODING": "utf-8"}
    subprocess.run(command, stderr=theirs, stdout=subprocess.DEVNULL, env=environment, check=True)
    shown = os.read(ours, 1 << 16).decode(errors="replace")
    os.close(ours)
    os.close(theirs)
    assert "[out].tif" in shown
    assert "━" in shown


def test_plan(folder):
    plan = json.loads(haloband("plan", "in.npy", "box:size=5", "--bands", "2", "--json").stdout)
    assert [band["halos"] for band in plan["band_rows"]] == [[[150, 152]], [[148, 150]]]
    assert "band 1" in haloband("plan", "in.npy", "sobel", "--bands=2", "--target=o.zarr").stdout
    assert names_in(folder) == ["in.npy"]


def test_info():
    write_geotiff("in.tif", noise((2, 30, 40)), nodata=0)
    facts = json.loads(haloband("info", "in.tif", "--json").stdout)
    assert (facts["shape"], facts["axes"], facts["dtype"]) == ([30, 40, 2], "YXC", "uint8")
    assert (facts["nodata"], facts["crs"]) == (0, "EPSG:32633")
    assert facts["transform"] == [30, 0, 5e5, 0, -30, 4e6]
    assert "300, 200" in haloband("info", "in.npy").stdout
    assert "vector unit" in haloband("info").stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.tif", "out.tif", "sobel"], "no such file"),
        (["in.npy", "out.tif", "blur"], "unknown step 'blur'"),
        (["in.npy", "in.npy", "sobel"], "exists: set overwrite"),
        (["in.npy", "out.tif", "sobel", "--workers", "many"], "workers: "),
        (["in.npy", "out.tif", "sobel", "--memory", "1KiB"], "raise memory"),
        (["in.npy", "out.tif", "sobel", "--device-memory=1GiB", "--precision=float16"], "a GPU"),
    ],
)
def test_a_refusal_is_one_line_and_status_two(arguments, cause, folder):
    done = haloband("run", *arguments, status=2)
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)
    assert cause in done.stderr
    assert names_in(folder) == ["in.npy"]


def test_a_failure_is_status_one(folder):
    tifffile.imwrite("in.tif", ARRAY, compression="zlib")
    (folder / "in.tif").write_bytes((folder / "in.tif").read_bytes()[:-99] + bytes(99))
    assert "cannot read 'in.tif'" in haloband("run", "in.tif", "out.tif", "sobel", status=1).stderr
    assert names_in(folder) == ["in.npy", "in.tif"]


def test_help_lists_every_option():
    shown = haloband("run", "--help").stdout
    assert [name for name in Options.model_fields if f"--{name} " not in shown] == []


def test_a_job_loads_only_the_libraries_that_it_uses():
    haloband("run", "in.npy", "warm.tif", "sobel")
    heavy = {"numba", "ray", "fastapi", "zarr", "astropy", "obstore", "PIL", "rich"}
    for arguments, unused in (
        [["--help"], heavy | {"llvmlite", "numpy"}],
        [["run", "in.npy", "o.tif", "sobel"], heavy],
    ):
        command = [sys.executable, "-X", "importtime", *COMMAND[1:], *arguments]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert not {line.rpartition("|")[2].strip() for line in log.splitlines()} & unused
