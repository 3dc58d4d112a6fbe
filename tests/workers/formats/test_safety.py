"""Bad files get a clear error, and a target appears whole or not at all."""

import errno
import os
import struct
import subprocess
import sys
import threading
import zlib

import numcodecs
import numpy as np
import psutil
import pytest
import tifffile
import zarr
from astropy.io import fits
from PIL import Image

import haloband as hb
from haloband.planner.options import parse_options
from haloband.workers import runner
from haloband.workers.formats import places, staging
from tests.workers.formats.helpers import BLUR, COPY, as_read, names_in, noise

ARRAY = noise((200, 300))
TARGETS = ["out.npy", "out.tif", "out.cog.tif", "out.zarr", "out.fits", "out.png", "out.jpg"]
WRITERS = {
    "in.npy": lambda path: np.save(path, ARRAY),
    "raw.tif": lambda path: tifffile.imwrite(path, ARRAY),
    "tiled.tif": lambda path: tifffile.imwrite(path, ARRAY, tile=(64, 64), compression="zlib"),
    "pages.tif": lambda path: tifffile.imwrite(
        path, [ARRAY] * 9, compression="zlib", metadata=None
    ),
    "stack.tif": lambda path: tifffile.imwrite(path, np.stack([ARRAY] * 9), imagej=True),
    "in.fits": lambda path: fits.writeto(path, ARRAY),
    "rice.fits": lambda path: fits.CompImageHDU(ARRAY).writeto(path),
    "in.fits.gz": lambda path: fits.writeto(path, ARRAY),
    "in.png": lambda path: Image.fromarray(ARRAY).save(path),
    "in.jpg": lambda path: Image.fromarray(ARRAY).save(path),
}


@pytest.fixture
def source(tmp_path):
    np.save(tmp_path / "in.npy", ARRAY)
    return tmp_path / "in.npy"


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def assert_fails(kind, match, folder, *arguments, **options):
    before = contents(folder)
    with pytest.raises(kind, match=match) as caught:
        hb.run(*arguments, **options)
    assert "\n" not in str(caught.value)
    assert contents(folder) == before


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.9])
@pytest.mark.parametrize("name", WRITERS)
def test_truncated_files(name, share, tmp_path):
    WRITERS[name](path := tmp_path / name)
    os.truncate(path, int(share * path.stat().st_size))
    # Nothing but decoding shows that a JPEG ends early.
    kind = hb.HalobandError if name == "in.jpg" else hb.RefusedError
    assert_fails(kind, f"cannot read .*{name}", tmp_path, path, tmp_path / "out.tif", BLUR)


@pytest.mark.parametrize("name", WRITERS)
def test_damaged_headers_give_a_result_or_our_own_error(name, tmp_path):
    WRITERS[name](path := tmp_path / name)
    clean, rng, errors = path.read_bytes(), np.random.default_rng(0), 0
    for _ in range(25):
        data = bytearray(clean)
        for at in rng.integers(8, 200, 3):
            data[at] = rng.integers(256)
        path.write_bytes(data)
        try:
            hb.run(path, tmp_path / "out.npy", COPY, overwrite=True)
        except hb.HalobandError:
            errors += 1
        assert set(names_in(tmp_path)) <= {name, "out.npy"}
    assert errors


@pytest.mark.parametrize("name", TARGETS)
def test_a_corrupt_tile_fails_the_job_and_leaves_the_old_target(name, tmp_path):
    WRITERS["tiled.tif"](path := tmp_path / "in.tif")
    hb.run(path, tmp_path / name, BLUR)
    with path.open("r+b") as file:
        file.seek(-200, os.SEEK_END)
        file.write(b"\xff" * 100)
    arguments = (path, tmp_path / name, COPY)
    assert_fails(
        hb.JobError, r"cannot read .*in\.tif", tmp_path, *arguments, overwrite=True, bands=4
    )


@pytest.mark.parametrize("compressors", ["auto", None])
def test_a_short_zarr_chunk_fails_the_job(compressors, tmp_path):
    zarr.create_array(tmp_path / "in.zarr", data=ARRAY, chunks=(64, 64), compressors=compressors)
    os.truncate(tmp_path / "in.zarr/c/2/2", 100)
    assert_fails(
        hb.JobError, "cannot read", tmp_path, tmp_path / "in.zarr", tmp_path / "o.tif", BLUR
    )


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:9], bytes.swapcase])
def test_a_damaged_shard_fails_the_job(damage, tmp_path):
    layout = {"chunks": (64, 64), "shards": (128, 128), "compressors": None}
    zarr.create_array(tmp_path / "in.zarr", data=ARRAY, **layout)
    shard = tmp_path / "in.zarr/c/0/1"
    shard.write_bytes(damage(shard.read_bytes()))
    assert_fails(hb.JobError, "corrupt", tmp_path, tmp_path / "in.zarr", tmp_path / "o.tif", BLUR)


def absurd_png(path):
    WRITERS["in.png"](path)
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", 900_000, 900_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)


def absurd_tiff(path, **layout):
    tifffile.imwrite(path, ARRAY, metadata=None, **layout)
    with tifffile.TiffFile(path, mode="r+") as file:
        for tag in file.pages.first.tags.values():
            if tag.name in ("ImageWidth", "ImageLength", "RowsPerStrip"):
                tag.overwrite(2_000_000)


def absurd_npy(path):
    with path.open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)}
        np.lib.format.write_array_header_1_0(file, header)


def absurd_fits(path):
    fits.writeto(path, ARRAY)
    path.write_bytes(path.read_bytes().replace(b"       300", b"2000000000", 1))


ABSURD = {
    "in.png": absurd_png,
    "raw.tif": absurd_tiff,
    "strip.tif": lambda path: absurd_tiff(path, compression="zlib", rowsperstrip=200),
    "tiled.tif": lambda path: absurd_tiff(path, tile=(64, 64)),
    "in.npy": absurd_npy,
    "in.fits": absurd_fits,
    "in.zarr": lambda path: zarr.create_array(path, shape=(10**9,) * 2, chunks=(9, 9), dtype="u1"),
    "chunk.zarr": lambda path: zarr.create_array(
        path, shape=(9, 9), chunks=(10**6,) * 2, dtype="u1"
    ),
}


@pytest.mark.parametrize("name", ABSURD)
def test_absurd_sizes_are_refused(name, tmp_path):
    ABSURD[name](tmp_path / name)
    cause = "corrupt|needs more data|past the limit|this machine has"
    assert_fails(hb.RefusedError, cause, tmp_path, tmp_path / name, tmp_path / "out.tif", BLUR)


def test_nothing_is_unpickled(tmp_path):
    np.save(tmp_path / "in.npy", np.array([[{}]]))
    zarr.create_array(
        tmp_path / "in.zarr", data=ARRAY, zarr_format=2, compressors=numcodecs.Pickle()
    )
    for name, cause in (("in.npy", "Python objects"), ("in.zarr", "pickle'")):
        assert_fails(hb.RefusedError, cause, tmp_path, tmp_path / name, tmp_path / "out.tif", BLUR)


def test_other_files_of_an_ome_tiff_are_not_opened(tmp_path):
    planes = "".join(
        f'<TiffData FirstT="{t}" PlaneCount="1"><UUID FileName="{t}.tif">urn:{t}</UUID></TiffData>'
        for t in (0, 1)
    )
    sizes = 'SizeX="300" SizeY="200" SizeZ="1" SizeC="1" SizeT="2" DimensionOrder="XYCZT"'
    for t in (0, 1):
        text = f'<OME UUID="urn:{t}"><Image><Pixels {sizes}>{planes}</Pixels></Image></OME>'
        tifffile.imwrite(tmp_path / f"{t}.tif", ARRAY + t, description=text, metadata=None)
    with pytest.raises(hb.RefusedError, match=r"several files.*set series to 0"):
        hb.plan(tmp_path / "0.tif", BLUR)
    np.testing.assert_array_equal(as_read(tmp_path / "0.tif", series=0), ARRAY)


def test_a_zarr_level_cannot_lie_outside_its_store(tmp_path):
    zarr.create_array(tmp_path / "secret", data=ARRAY)
    image = {"axes": ["y", "x"], "datasets": [{"path": "../secret"}]}
    zarr.create_group(tmp_path / "in.zarr", attributes={"multiscales": [image]})
    for options in ({}, {"series": "../secret"}):
        with pytest.raises(hb.RefusedError, match="cannot read"):
            hb.plan(tmp_path / "in.zarr", BLUR, **options)


def test_links_out_of_a_root_are_found(tmp_path):
    store = tmp_path / "root" / "in.zarr"
    zarr.create_array(store, data=ARRAY, chunks=(64, 64))
    (store / "loop").symlink_to(store)
    places.check_confined(store, tmp_path / "root")
    (store / "c/1/1").unlink()
    (store / "c/1/1").symlink_to(tmp_path / "secret")
    with pytest.raises(hb.RefusedError, match="leads outside"):
        places.check_confined(store, tmp_path / "root")


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_is_replaced_only_on_request(name, source, tmp_path):
    hb.run(source, tmp_path / name, BLUR)
    assert_fails(hb.RefusedError, "exists: set overwrite", tmp_path, source, tmp_path / name, COPY)
    hb.run(source, tmp_path / name, ["scale:factor=0"], dtype="uint8", overwrite=True)
    assert names_in(tmp_path) == ["in.npy", name]
    assert not as_read(tmp_path / name).any()


@pytest.mark.parametrize("name", ["out.zarr", "out.tif"])
@pytest.mark.parametrize("files", [["thesis.tex"], ["thesis.tex", ".zgroup"]])
def test_overwrite_spares_a_folder_that_is_not_a_store(files, name, source, tmp_path):
    (tmp_path / name).mkdir()
    for file in files:
        (tmp_path / name / file).write_text("{}")
    assert_fails(
        hb.RefusedError, "array store", tmp_path, source, tmp_path / name, BLUR, overwrite=True
    )


@pytest.mark.parametrize("name", ["in.npy", "in.tif", "in.zarr"])
def test_the_target_may_be_the_source(name, source, tmp_path):
    hb.run(source, tmp_path / name, COPY, overwrite=True)
    hb.run(tmp_path / name, tmp_path / name, BLUR, overwrite=True, bands=5)
    np.testing.assert_array_equal(as_read(tmp_path / name), BLUR(ARRAY))


def test_a_store_is_not_replaced_by_one_of_its_own_arrays(tmp_path):
    store = tmp_path / "in.zarr"
    for name in "ab":
        zarr.open_group(store).create_array(name, data=ARRAY)
    assert_fails(hb.RefusedError, "one inside", tmp_path, store / "a", store, BLUR, overwrite=True)
    assert_fails(hb.RefusedError, "one of its", tmp_path, store, store, BLUR, overwrite=True)


def test_a_link_is_written_through_and_permissions_are_kept(source, tmp_path):
    (tmp_path / "real.npy").touch(0o600)
    (tmp_path / "link.npy").symlink_to("real.npy")
    hb.run(source, tmp_path / "link.npy", BLUR, overwrite=True)
    assert (tmp_path / "link.npy").is_symlink()
    assert (tmp_path / "real.npy").stat().st_mode & 0o777 == 0o600
    np.testing.assert_array_equal(np.load(tmp_path / "real.npy"), BLUR(ARRAY))


def test_stale_overviews_do_not_outlive_their_image(source, tmp_path):
    hb.run(source, tmp_path / "out.tif", BLUR)
    (tmp_path / "out.tif.ovr").touch()
    hb.run(source, tmp_path / "out.tif", COPY, overwrite=True)
    assert names_in(tmp_path) == ["in.npy", "out.tif"]


@pytest.mark.parametrize("name", TARGETS)
def test_a_disk_that_fills(name, source, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    hb.run(source, tmp_path / name, BLUR)
    monkeypatch.setattr(os, "pwrite", full)
    arguments = (source, tmp_path / name, COPY)
    assert_fails(hb.JobError, "No space left.*free some", tmp_path, *arguments, overwrite=True)


def test_a_result_larger_than_the_disk_is_refused(tmp_path):
    zarr.create_array(tmp_path / "in.zarr", shape=(4 * 10**6,) * 2, chunks=(512, 512), dtype="u1")
    arguments = (tmp_path / "in.zarr", tmp_path / "out.npy", BLUR)
    assert_fails(hb.RefusedError, r"needs at least 58.*TiB and the disk has", tmp_path, *arguments)


def test_a_failed_swap_puts_the_old_store_back(source, tmp_path, monkeypatch):
    hb.run(source, tmp_path / "out.zarr", BLUR)
    take = places.LocalPlace.take

    def failing(self, other):
        if other.name == "result":
            raise OSError(errno.EIO, "Input/output error")
        take(self, other)

    monkeypatch.setattr(staging.LocalPlace, "take", failing)
    arguments = (source, tmp_path / "out.zarr", COPY)
    assert_fails(hb.JobError, "Input/output", tmp_path, *arguments, overwrite=True)


@pytest.mark.parametrize("moves", [1, 2, 3])
@pytest.mark.parametrize("is_refused", [False, True])
def test_a_kill_while_a_store_is_replaced_is_put_right_by_the_next_job(
    moves, is_refused, source, tmp_path
):
    """The old store is moved aside, the new one in, and the old one away to be removed."""
    store = tmp_path / "out.zarr"
    hb.run(source, store, COPY)
    script = """
import os, sys, haloband as hb
from haloband.workers.formats.places import LocalPlace
take, left = LocalPlace.take, list(range(int(sys.argv[1])))
LocalPlace.take = lambda *both: take(*both) or left.pop() or os._exit(9)
hb.run("in.npy", "out.zarr", ["scale:factor=0"], overwrite=True)
"""
    assert subprocess.run([sys.executable, "-c", script, str(moves)], cwd=tmp_path).returncode == 9
    assert store.exists() == (moves > 1)

    def fail(_):
        raise hb.JobError("stopped")

    if is_refused:
        with pytest.raises(hb.RefusedError, match="exists"):
            hb.run(source, store, BLUR, progress=fail)
    with pytest.raises(hb.JobError, match="stopped"):
        hb.run(source, store, BLUR, overwrite=True, progress=fail)
    assert names_in(tmp_path) == ["in.npy", "out.zarr"]
    np.testing.assert_array_equal(zarr.open_array(store)[...], ARRAY * (moves == 1))


@pytest.mark.parametrize("name", TARGETS)
def test_nothing_shows_before_the_end_or_after_a_cancel(name, source, tmp_path):
    job = runner.prepare(source, tmp_path / name, BLUR.steps, parse_options({"bands": 4}))
    assert names_in(tmp_path) == ["in.npy"]
    cancel = threading.Event()

    def on_strip(*_):
        assert not (tmp_path / name).exists()
        cancel.set()

    with pytest.raises(hb.CancelledError):
        job.run(on_strip, cancel)
    assert names_in(tmp_path) == ["in.npy"]


def test_a_target_that_appears_meanwhile_is_kept(source, tmp_path):
    target = tmp_path / "out.tif"
    with pytest.raises(hb.JobError, match="exists"):
        hb.run(source, target, BLUR, progress=lambda _: target.write_text("theirs"))
    assert (names_in(tmp_path), target.read_text()) == (["in.npy", "out.tif"], "theirs")


def test_a_source_that_changes_after_planning_fails_the_job(source, tmp_path):
    job = runner.prepare(source, tmp_path / "out.tif", BLUR.steps, parse_options({}))
    np.save(source, ARRAY.T)
    with pytest.raises(hb.JobError, match="has changed"):
        job.run()


def test_a_source_that_is_replaced_after_planning_is_read_as_it_now_is(source, tmp_path):
    job = runner.prepare(source, tmp_path / "out.npy", BLUR.steps, parse_options({}))
    np.save(tmp_path / "new.npy", ARRAY[::-1])
    (tmp_path / "new.npy").replace(source)
    job.run()
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), BLUR(ARRAY[::-1]))


def test_no_file_stays_open_after_a_plan_or_a_job(source, tmp_path):
    hb.plan(source, BLUR)
    job = runner.prepare(source, tmp_path / "out.tif", BLUR.steps, parse_options({}))
    job.run()
    assert not [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]


@pytest.mark.parametrize(
    ("target", "extra", "library", "ours"),
    [("out.fits", "fits", "astropy", "fits"), ("s3://bucket/out.tif", "s3", "obstore", "s3")],
)
def test_a_missing_extra_is_named(target, extra, library, ours, source, tmp_path, monkeypatch):
    for name in list(sys.modules):
        if name.startswith((library, f"haloband.workers.formats.{ours}")):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.chdir(tmp_path)
    assert_fails(hb.RefusedError, rf"haloband\[{extra}\]", tmp_path, source, target, BLUR)
