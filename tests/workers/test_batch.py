"""`haloband batch`."""

import json
import os
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import haloband as hb
from haloband import cli
from haloband.workers import batch as batches
from haloband.workers.formats.staging import Staging
from tests.reference import assert_same_bits
from tests.workers.cluster import support
from tests.workers.cluster.support import BLUR, read

STEPS = [{"op": "gaussian", "sigma": 2}]


@pytest.fixture
def batch(tmp_path, monkeypatch, capsys):
    """Runs the command. Gives its status, and its JSON or else what it said."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["haloband", "batch", "--json", *arguments])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        out, errors = capsys.readouterr()
        return ending.value.code, json.loads(out) if out else errors

    return run


def images(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
    return [support.make_image(name, seed, (40, 50)) for seed, name in enumerate(names)]


def manifest(*jobs, name="jobs.json", **shared):
    listed = [{"source": source, "target": target, **rest} for source, target, rest in jobs]
    Path(name).write_text(json.dumps({"jobs": listed, **shared}))
    return name


def states(outcome):
    return [job["state"] for job in outcome["jobs"]]


@pytest.mark.parametrize("on_ray", [False, True])
def test_bad_jobs_fail_alone_and_finished_ones_are_skipped(on_ray, batch, request):
    flags = ["--cluster", request.getfixturevalue("embedded")] if on_ray else []
    first, second = images("data/a.npy", "data/b.npy")
    Path("data/junk.npy").write_text("not an image")
    np.save("data/kernel.npy", np.eye(3))
    own = {"steps": ["correlate:kernel=kernel.npy"], "options": {"dtype": "float64"}}
    name = manifest(
        ("a.npy", "a.tif", {}),
        ("junk.npy", "junk.tif", {}),
        ("absent.npy", "absent.tif", {}),
        ("b.npy", "b.zarr", own),
        ("b.npy", "c.tif", {"steps": [{"op": "blurr"}]}),
        name="data/jobs.json",
        steps=STEPS,
    )
    status, outcome = batch(name, *flags)
    assert (status, states(outcome)) == (
        1,
        ["succeeded", "failed", "failed", "succeeded", "failed"],
    )
    causes = [
        "junk.npy': it is not an image",
        "absent.npy': there is no",
        "unknown step 'blurr'",
    ]
    errors = [job["error"] for job in outcome["jobs"] if job["error"]]
    assert all(cause in error for cause, error in zip(causes, errors, strict=True))
    assert outcome["jobs"][0]["report"]["shape"] == [40, 50]
    assert_same_bits(read("data/a.tif"), BLUR(first))
    assert_same_bits(read("data/b.zarr"), hb.correlate(second, np.eye(3), dtype="float64"))
    _, outcome = batch(name, *flags)
    assert states(outcome) == ["skipped", "failed", "failed", "skipped", "failed"]


def test_a_target_is_skipped_only_while_it_is_this_job_s_result(batch):
    images(*(f"in/{name}.npy" for name in "abcd"))
    command = ["in/*.npy", "out", "gaussian:sigma=2"]
    assert batch(*command)[0] == 0
    changed = support.make_image("in/a.npy", 9, (40, 50))
    hb.run("in/b.npy", "out/b.npy", ["sobel"], overwrite=True)
    Path("out/c.npy").unlink()
    assert states(batch(*command)[1]) == ["failed", "failed", "succeeded", "skipped"]
    assert states(batch(*command, "--overwrite")[1]) == ["succeeded"] * 2 + ["skipped"] * 2
    assert_same_bits(read("out/a.npy"), BLUR(changed))
    assert states(batch("in/*.npy", "out", "sobel", "--overwrite")[1]) == ["succeeded"] * 4


def test_a_target_is_not_skipped_once_its_source_is_read_differently(batch, monkeypatch):
    images("in/a.npy")
    command, opened = ["in/*.npy", "out", "sobel", "--overwrite"], batches.open_source
    assert states(batch(*command)[1]) == ["succeeded"]
    monkeypatch.setattr(batches, "open_source", lambda *of: replace(opened(*of), revision=1))
    assert states(batch(*command)[1]) == ["succeeded"]


def test_a_crash_just_after_publishing_leaves_the_target_finished(batch, monkeypatch):
    images("in/a.npy")
    publish = Staging.publish

    def publish_and_stop(self):
        publish(self)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Staging, "publish", publish_and_stop)
        assert batch("in/*.npy", "out/{stem}.zarr", "sobel")[0] != 0
    assert states(batch("in/*.npy", "out/{stem}.zarr", "sobel")[1]) == ["skipped"]


def test_a_kill_just_after_publishing_leaves_nothing_once_the_job_is_skipped(batch):
    images("in/a.npy")
    script = """
import os, haloband.cli
from haloband.workers.formats import staging
staging.remove_private = lambda target: os._exit(9)
haloband.cli.main()
"""
    command = ["in/*.npy", "out", "sobel"]
    assert subprocess.run([sys.executable, "-c", script, "batch", *command]).returncode == 9
    assert len(support.names(Path("out"))) == 4
    assert states(batch(*command)[1]) == ["skipped"]
    assert support.names(Path("out")) == [".haloband", "a.npy"]


def test_a_pattern_keeps_subfolders_and_ignores_its_own_results(batch):
    top, deep = images("a.npy", "day 1/b.v2.npy")
    for expected in ("succeeded", "skipped"):
        status, outcome = batch("**/*.npy", "out/{stem}_blurred.npy", "gaussian:sigma=2")
        assert (status, states(outcome)) == (0, [expected] * 2)
    assert_same_bits(read("out/a_blurred.npy"), BLUR(top))
    assert_same_bits(read("out/day 1/b.v2_blurred.npy"), BLUR(deep))


def test_a_wide_pattern_takes_images_and_a_side_file_counts_as_the_source(batch):
    (image,) = images("in/day/a.npy")
    for name in ("in/b.zarr", "held.tif"):
        hb.run("in/day/a.npy", name, [])
    Path("in/c.tif").symlink_to("../held.tif")
    Path("in/c.tfw").write_text("2 0 0 -2 1 -1")
    command = ["in/**", "out/{stem}.npy", "gaussian:sigma=2", "--overwrite"]
    status, outcome = batch(*command)
    sources = [job["source"] for job in outcome["jobs"]]
    assert (status, sources) == (0, ["in/b.zarr", "in/c.tif", "in/day/a.npy"])
    band = f'<PAMRasterBand band="1"><NoDataValue>{image[9, 9]}</NoDataValue></PAMRasterBand>'
    Path("in/c.tif.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")
    assert states(batch(*command)[1]) == ["skipped", "succeeded", "skipped"]
    assert np.isnan(read("out/c.npy")[9, 9])


def test_small_images_go_whole_to_an_actor_and_large_ones_are_banded(batch, embedded, monkeypatch):
    images("in/small.npy")
    large = support.make_image("in/large.npy", shape=(1500, 1500))
    seconds = [hb.plan(f"in/{name}.npy", BLUR, workers=1).seconds for name in ("small", "large")]
    monkeypatch.setattr(batches, "SMALL_SECONDS", sum(seconds) / 2)
    _, outcome = batch("in/*", "out", "gaussian:sigma=2", "--cluster", embedded, "--workers", "2")
    reports = [job["report"] for job in outcome["jobs"]]
    assert [(each["workers"], each["halo_bytes"] > 0) for each in reports] == [
        (2, True),
        (1, False),
    ]
    assert_same_bits(read("out/large.npy"), BLUR(large))


def test_jobs_on_a_gpu_take_turns_with_their_own_options(batch, monkeypatch):
    images("a.npy")
    asked = {}

    def prepare(source, target, steps, options, executor):
        asked[Path(target).name] = options, threading.current_thread()
        raise hb.RefusedError("noted")

    monkeypatch.setattr(batches, "prepare", prepare)
    own = {"options": {"device": "cuda", "precision": "float16"}}
    name = manifest(("a.npy", "cpu.npy", {}), ("a.npy", "gpu.npy", own), steps=STEPS)
    batch(name, "--device-memory", "1GiB")
    options, thread = asked["gpu.npy"]
    assert (options.device, options.precision, options.device_memory) == ("cuda", "float16", 2**30)
    assert thread is threading.current_thread() is not asked["cpu.npy"][1]


def test_a_manifest_s_workers_bound_its_small_jobs(batch, monkeypatch):
    images("a.npy")
    prepare, threads = batches.prepare, set()

    def noting(*arguments):
        threads.add(threading.current_thread())
        return prepare(*arguments)

    monkeypatch.setattr(batches, "prepare", noting)
    jobs = [("a.npy", f"{number}.npy", {}) for number in range(4)]
    assert batch(manifest(*jobs, steps=STEPS, options={"workers": 1}))[0] == 0
    assert len(threads) == 1


def test_an_actor_killed_in_a_batch_loses_no_image(batch, embedded, monkeypatch):
    sources = images(*(f"in/{number:02}.npy" for number in range(60)))
    run_batch, told = batches.run_batch, []

    def with_a_kill(entries, treatments, executor, workers, tell):
        def telling(result):
            told.append(result)
            if len(told) == 5:
                for hello in support.actors(embedded):
                    os.kill(hello.process, 9)
            tell(result)

        run_batch(entries, treatments, executor, workers, telling)

    monkeypatch.setattr(batches, "run_batch", with_a_kill)
    assert batch("in/*", "out", "gaussian:sigma=2", "--cluster", embedded, "--workers", "2")[0] == 0
    assert sorted(result.number for result in told) == list(range(60))
    for number, source in enumerate(sources):
        assert_same_bits(read(f"out/{number:02}.npy"), BLUR(source))
    assert len(support.names(Path("out"))) == 61


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_as_windows_saves_it(encoding, batch):
    images("é.npy")
    jobs = [{"source": "é.npy", "target": "out.npy", "steps": STEPS}]
    text = json.dumps({"jobs": jobs}, indent=1, ensure_ascii=False)
    Path("jobs.json").write_text(text, encoding, newline="\r\n")
    assert states(batch("jobs.json")[1]) == ["succeeded"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"jobs": [', "line 1 column 11"),
        ("[]", 'a manifest must be {"jobs"'),
        ('{"version": 2, "jobs": []}', "version: Input should be 1"),
        ('{"jobs": [{"source": "a.npy"}]}', "jobs[0].target: Field required"),
        ('{"jobs": [3]}', "jobs[0]: Input should be an object"),
        ('{"jobs": [{"source": "a", "target": "b", "step": []}]}', "jobs[0].step: Extra inputs"),
    ],
)
def test_a_malformed_manifest_is_refused(text, cause, batch):
    Path("jobs.json").write_text(text)
    status, said = batch("jobs.json")
    assert status == 2
    assert cause in said


def test_jobs_that_would_meet_are_refused_before_any_runs(batch, tmp_path):
    images("a.npy", "b.npy")
    twice = manifest(("a.npy", "x.npy", {}), ("b.npy", "./x.npy", {}), steps=STEPS)
    assert "would both be written to 'x.npy'" in batch(twice)[1]
    chain = manifest(("a.npy", "x.npy", {}), ("x.npy", "y.npy", {}), steps=STEPS)
    assert "'x.npy' is both a source and a target" in batch(chain)[1]
    assert "both a source and a target" in batch("*.npy", ".", "sobel", "--overwrite")[1]
    assert "put the pattern in quotes" in batch("a.npy", "b.npy", "sobel")[1]
    assert "no file matches" in batch("*.tif", "out", "sobel")[1]
    assert support.names(tmp_path) == ["a.npy", "b.npy", "jobs.json"]


def test_a_manifest_s_folders_are_made_and_one_that_cannot_be_fails_alone(batch):
    (image,) = images("a.npy")
    name = manifest(("a.npy", "out/new/a.tif", {}), ("a.npy", "a.npy/b.tif", {}), steps=STEPS)
    status, outcome = batch(name)
    assert (status, states(outcome)) == (1, ["succeeded", "failed"])
    assert_same_bits(read("out/new/a.tif"), BLUR(image))
