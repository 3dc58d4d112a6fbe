"""Interrupted jobs continue, and never with another job's strips."""

import os
import signal
import subprocess
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest
import tifffile
import zarr

import haloband as hb
from haloband.planner.image import Box
from haloband.planner.ranges import Span
from haloband.workers import runner
from haloband.workers.band import Band
from haloband.workers.cpu.unit import host_unit
from haloband.workers.formats.meaning import Meaning
from haloband.workers.resume import attempt, claims, key
from haloband.workers.resume.kept import Kept
from haloband.workers.resume.log import Log
from tests.reference import assert_same_bits
from tests.workers.cluster import support
from tests.workers.cluster.support import BLUR, LAYOUTS, SHAPE, STRIPS, names, read

HALF = SHAPE[0] // 2
ONE = {"workers": 1, "bands": STRIPS}


@pytest.fixture
def image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return support.make_image("in.npy")


def interrupt(source, target, pipeline=BLUR, at=0.5, error=KeyboardInterrupt, **options):
    def progress(done):
        if done >= at:
            raise error

    with pytest.raises(error):
        hb.run(source, target, pipeline, progress=progress, **ONE | options)


@pytest.mark.parametrize("suffix", LAYOUTS)
def test_only_the_unfinished_strips_are_run_again(suffix, image, tmp_path):
    interrupt("in.npy", f"out.{suffix}", **LAYOUTS[suffix])
    assert not (tmp_path / f"out.{suffix}").exists()
    shown = []
    report = hb.run(
        "in.npy", f"out.{suffix}", BLUR, progress=shown.append, **ONE, **LAYOUTS[suffix]
    )
    assert report.rows_resumed == HALF
    assert shown == [pytest.approx(count / STRIPS) for count in range(1, STRIPS + 1)]
    assert_same_bits(read(f"out.{suffix}"), BLUR(image))
    assert names(tmp_path) == ["in.npy", f"out.{suffix}"]


@pytest.mark.parametrize("suffix", LAYOUTS)
def test_other_bands_workers_and_executors_take_up_the_work(suffix, image, embedded):
    target, layout = f"out.{suffix}", LAYOUTS[suffix]
    interrupt("in.npy", target, at=0.25, **layout)
    interrupt("in.npy", target, cluster=embedded, workers=2, bands=11, **layout)
    report = hb.run("in.npy", target, BLUR, workers=2, bands=STRIPS // 2, **layout)
    assert report.rows_resumed >= HALF - 4 * 64
    assert_same_bits(read(target), BLUR(image))


@pytest.mark.parametrize("name", ["png", "jpg", "fits.fz"])
def test_a_format_that_is_encoded_last_resumes(name, image, tmp_path):
    hb.run("in.npy", f"whole.{name}", BLUR, dtype="uint8")
    interrupt("in.npy", f"out.{name}", dtype="uint8")
    assert hb.run("in.npy", f"out.{name}", BLUR, dtype="uint8", **ONE).rows_resumed == HALF
    assert (tmp_path / f"out.{name}").read_bytes() == (tmp_path / f"whole.{name}").read_bytes()


@pytest.mark.parametrize("at", [0.4, 0.9, 1])
def test_a_pyramid_resumes_in_any_level(at, image, tmp_path):
    hb.run("in.npy", "whole.tif", BLUR, format="cog", chunks=32)
    interrupt("in.npy", "out.tif", at=at, format="cog", chunks=32)
    assert hb.run("in.npy", "out.tif", BLUR, format="cog", chunks=32, **ONE).rows_resumed > 0
    assert (tmp_path / "out.tif").read_bytes() == (tmp_path / "whole.tif").read_bytes()


@pytest.mark.parametrize(
    ("name", "options"), [("npy", {}), ("tif", {"format": "cog"}), ("png", {})]
)
def test_an_interruption_while_publishing(name, options, image, tmp_path):
    options = {"dtype": "uint8", **options}
    hb.run("in.npy", f"whole.{name}", BLUR, **options)

    def stop(report):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        support.prepare("in.npy", f"out.{name}", **options).run(on_staged=stop)
    report = hb.run("in.npy", f"out.{name}", BLUR, **options)
    # The other formats have rewritten their parts by then.
    assert report.rows_resumed == (SHAPE[0] if name == "npy" else 0)
    assert (tmp_path / f"out.{name}").read_bytes() == (tmp_path / f"whole.{name}").read_bytes()


@pytest.mark.parametrize("at", [0.3, 0.55, 0.9])
@pytest.mark.parametrize("steps", support.STAGED)
def test_statistics_are_kept_and_earlier_stages_run_only_where_needed(
    steps, at, image, monkeypatch
):
    pipeline, ran = hb.Pipeline(steps), []
    expected, plan = pipeline(image), hb.plan("in.npy", pipeline, **ONE)
    interrupt("in.npy", "out.npy", pipeline, at=at + 1e-6)
    finish = Band.finish
    monkeypatch.setattr(Band, "finish", lambda *both: ran.append(both[1].strip) or finish(*both))
    hb.run("in.npy", "out.npy", pipeline, **ONE)
    assert_same_bits(read("out.npy"), expected)
    finished = plan.phases[: int(at * len(plan.phases))]
    known = {phase.stage for phase in finished if plan.stages[phase.stage].statistic}
    assert not known & {strip.stage for strip in ran}
    if at == 0.9:
        assert known
        assert min(strip.box.rows.start for strip in ran) > HALF * 0.9


def test_a_model_s_key_is_the_same_in_every_process(tmp_path):
    model = support.ROOT / "../shared/samples/models/espcn_x3.onnx"
    if not model.exists():
        pytest.skip("the sample models are not here")
    script = "import sys, haloband as hb, haloband.workers.resume.key as key\n"
    script += "print(key.digest(hb.Pipeline.load(sys.argv[1]).steps))"
    there = subprocess.check_output([sys.executable, "-c", script, model], text=True)
    assert there.strip() == key.digest(hb.Pipeline.load(model).steps)


@pytest.mark.parametrize("bands", [STRIPS, 7])
def test_clipped_samples_are_counted_once(bands, image):
    whole = hb.run("in.npy", "whole.npy", ["scale:factor=90"], dtype="int8")
    interrupt("in.npy", "out.npy", ["scale:factor=90"], dtype="int8")
    report = hb.run("in.npy", "out.npy", ["scale:factor=90"], dtype="int8", workers=1, bands=bands)
    assert report.clipped == whole.clipped > 0


def edit_the_source(monkeypatch):
    before = os.stat("in.npy")  # noqa: PTH116
    support.make_image("in.npy", seed=1)
    os.utime("in.npy", ns=(before.st_atime_ns, before.st_mtime_ns))


def edit_the_kernel(monkeypatch):
    np.save("kernel.npy", np.eye(3)[::-1])


def change_an_option(monkeypatch):
    return {"nodata": 0.5}


def upgrade(monkeypatch):
    monkeypatch.setattr(key, "MEANING", "9")


def change_the_processor(monkeypatch):
    monkeypatch.setattr(key, "host_unit", lambda: host_unit()._replace(name="another"))


def change_the_record_s_version(monkeypatch):
    monkeypatch.setattr(attempt, "VERSION", 2)


@pytest.mark.parametrize(
    "change",
    [
        edit_the_source,
        edit_the_kernel,
        change_an_option,
        upgrade,
        change_the_processor,
        change_the_record_s_version,
    ],
)
def test_another_job_starts_afresh(change, image, tmp_path, monkeypatch):
    np.save("kernel.npy", np.eye(3))
    steps = ["correlate:kernel=kernel.npy"]
    interrupt("in.npy", "out.npy", steps)
    options = change(monkeypatch) or {}
    assert hb.run("in.npy", "out.npy", steps, **ONE, **options).rows_resumed == 0
    assert_same_bits(read("out.npy"), hb.Pipeline(steps)(np.load("in.npy"), **options))
    assert names(tmp_path) == ["in.npy", "kernel.npy", "out.npy"]


@pytest.mark.parametrize("change", ["reading", "header"])
def test_parts_that_a_later_version_cannot_use_are_made_again(change, image, monkeypatch):
    interrupt("in.npy", "out.tif", chunks=32)
    if change == "reading":
        opened = runner.open_source
        monkeypatch.setattr(runner, "open_source", lambda *of: replace(opened(*of), revision=1))
    else:
        monkeypatch.setattr(Meaning, "after", lambda *_: Meaning(notes={"new": "x" * 999}))
    assert hb.run("in.npy", "out.tif", BLUR, chunks=32, **ONE).rows_resumed == 0
    assert_same_bits(read("out.tif"), BLUR(image))


@pytest.mark.parametrize("edited", [False, True])
def test_every_chunk_of_a_store_is_part_of_its_identity(edited, image):
    store = zarr.create_array("in.zarr", data=image, chunks=(32, 100), compressors=None)
    interrupt("in.zarr", "out.npy")
    if edited:
        store[40, 150] = image[40, 150] = 7
    assert hb.run("in.zarr", "out.npy", BLUR, **ONE).rows_resumed == (0 if edited else HALF)
    assert_same_bits(read("out.npy"), BLUR(image))


def test_a_record_in_scratch_is_tied_to_its_own_parts(image, tmp_path):
    interrupt("in.npy", "out.npy", scratch="one")
    assert len(names(tmp_path / "one")) == 1
    interrupt("in.npy", "out.npy", ["sobel"], scratch="two")
    interrupt("in.npy", "out.npy", at=0.25, scratch="one")
    assert hb.run("in.npy", "out.npy", BLUR, scratch="one", **ONE).rows_resumed == HALF // 2
    assert_same_bits(read("out.npy"), BLUR(image))
    assert names(tmp_path / "one") == []


def test_a_failure_keeps_only_work_that_took_long(image, tmp_path, monkeypatch):
    interrupt("in.npy", "out.npy", error=hb.JobError)
    assert names(tmp_path) == ["in.npy"]
    monkeypatch.setattr(attempt, "WORTH_KEEPING", 0)
    interrupt("in.npy", "out.npy", error=hb.CancelledError)
    assert names(tmp_path) == ["in.npy"]
    interrupt("in.npy", "out.npy", error=hb.JobError)
    assert hb.run("in.npy", "out.npy", BLUR, **ONE).rows_resumed == HALF


def test_a_second_job_on_one_target_is_refused_and_harms_nothing(image, tmp_path):
    (tmp_path / "alias.zarr").symlink_to("out.zarr")
    refusals = []

    def progress(done):
        for name in ("out.zarr", "alias.zarr"):
            with pytest.raises(hb.RefusedError, match="another job is writing") as refusal:
                hb.run("in.npy", name, ["sobel"], overwrite=True, scratch="elsewhere")
            refusals.append(refusal)

    hb.run("in.npy", "out.zarr", BLUR, progress=progress, workers=1, bands=3)
    assert len(refusals) == 6
    assert_same_bits(read("out.zarr"), BLUR(image))


def test_a_job_waits_for_the_actors_of_a_dead_driver(image, tmp_path, monkeypatch):
    interrupt("in.npy", "out.npy")
    [fence] = tmp_path.glob(f".out.npy.*/{attempt.MARK}")
    monkeypatch.setattr(claims, "WRITERS_SECONDS", 0.1)
    with claims.writing(fence), pytest.raises(hb.RefusedError, match="another job is writing"):
        hb.run("in.npy", "out.npy", ["sobel"])
    assert hb.run("in.npy", "out.npy", BLUR, **ONE).rows_resumed == HALF


def test_a_link_in_place_of_the_hidden_folder_is_not_followed(image, tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "result").write_text("precious")
    job = support.prepare("in.npy", "out.npy")
    job.passes[0].target.staging.folder.path.symlink_to("other")
    with pytest.raises(hb.RefusedError, match="is in the way"):
        job.run()
    assert (tmp_path / "other" / "result").read_text() == "precious"


def test_a_strip_is_recorded_only_after_its_pixels_are_synced(image, monkeypatch):
    from haloband.workers.formats.target import FileWriter

    written, synced, early, recorded = [], set(), [], threading.Event()
    write, sync, append = FileWriter.write, FileWriter.sync, Log.append

    def noted_write(self, box, pixels):
        receipt = write(self, box, pixels)
        written.append(box)
        return receipt

    def noted_sync(self):
        before = list(written)
        sync(self)
        synced.update(before)

    def noted_append(self, entries):
        early.extend(entry for entry in entries if entry["box"] not in synced)
        append(self, entries)
        recorded.set()

    monkeypatch.setattr(FileWriter, "write", noted_write)
    monkeypatch.setattr(FileWriter, "sync", noted_sync)
    monkeypatch.setattr(Log, "append", noted_append)
    hb.run("in.npy", "out.npy", BLUR, progress=lambda _: recorded.wait(30), **ONE)
    assert recorded.is_set()
    assert early == []


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_the_same_command_continues_after_a_signal(ending, image, tmp_path):
    # The command stops at its bar's half-way mark, and waits there for the signal.
    script = """
import signal, time, haloband.cli
from haloband.cli import progress
from haloband.workers.resume.recorder import Recorder
recorders, add = [], Recorder.add
Recorder.add = lambda self, entry: (recorders.append(self), add(self, entry))
def show(done):
    while done >= 0.5:
        if recorders[0].recorded == len(recorders):
            print(flush=True)
        time.sleep(0.05)
progress._log = lambda label: show
# A shell's background job, as this suite may be, starts with Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
haloband.cli.main()
"""
    arguments = ["run", "in.npy", "out.tif", "gaussian:sigma=2", "--chunks", "32", "--json"]
    arguments += ["--workers", "1", "--bands", str(STRIPS)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, *arguments], **pipes) as first:
        first.stdout.readline()
        first.send_signal(ending)
        assert b"Traceback" not in first.communicate()[1]
    assert not (tmp_path / "out.tif").exists()
    again = subprocess.run([*support.HALOBAND, *arguments], capture_output=True, check=True)
    assert hb.Report.model_validate_json(again.stdout).rows_resumed == HALF
    assert_same_bits(tifffile.imread("out.tif"), BLUR(image))
    assert names(tmp_path) == ["in.npy", "out.tif"]


def test_a_log_cut_or_damaged_anywhere_gives_only_whole_entries(tmp_path):
    path, entries = tmp_path / "log", [{"n": 1}, {"n": 22}, {"n": 333}]
    log = Log(path, {"version": 1})
    log.append(entries)
    log.close()
    whole = path.read_bytes()
    for at in range(len(whole)):
        for data in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(data)
            log = Log(path, {"version": 1})
            kept = log.read()
            assert kept == entries[: max(whole[:at].count(b"\n") - 1, 0)]
            log.append([{"n": 4}])
            log.close()
            assert Log(path, {"version": 1}).read() == [*kept, {"n": 4}]


@pytest.mark.parametrize("seed", range(20))
def test_a_box_is_kept_when_every_pixel_of_it_is(seed):
    random = np.random.default_rng(seed)

    def box():
        return Box(*(Span(*sorted(random.choice(7, 2, replace=False).tolist())) for _ in range(3)))

    written, mask = [box() for _ in range(25)], np.zeros((6, 6, 6), bool)
    for each in written:
        mask[tuple(span.slice() for span in each)] = True
    kept = Kept(dict.fromkeys(written, 0))
    for asked in (box() for _ in range(60)):
        assert (kept.clipped(asked) == 0) == mask[tuple(span.slice() for span in asked)].all()
