"""Faults in actors, from a table. Each ends in the same bits or in the real cause."""

import threading

import pytest

import haloband as hb
from haloband.workers.cluster import deadlines
from haloband.workers.executors import executor_for
from tests.reference import assert_same_bits
from tests.workers.cluster import support
from tests.workers.cluster.support import BLUR, LAYOUTS, STRIPS, names, read


@pytest.fixture
def faulty(embedded, tmp_path, tmp_path_factory):
    """Makes a job on two actors whose source has a fault, and gives its right result."""

    def make(fault, times, suffix="npy"):
        image = support.make_image(tmp_path / "in.npy")
        options = {"cluster": embedded, "workers": 2, "bands": STRIPS, **LAYOUTS[suffix]}
        job = support.prepare(tmp_path / "in.npy", tmp_path / f"out.{suffix}", **options)
        tally = tmp_path_factory.mktemp("tally") / "reads"
        return support.scripted(job, fault, times, tally), BLUR(image), tally

    return make


@pytest.mark.parametrize(
    ("fault", "times", "suffix"),
    [
        (support.fail, 2, "npy"),
        (support.crash, 1, "tif"),
        (support.crash, 2, "zarr"),
        (support.freeze, 1, "npy"),
        (support.hang, 1, "tif"),
    ],
)
def test_a_passing_fault_costs_only_a_retry(fault, times, suffix, faulty, tmp_path, monkeypatch):
    job, expected, _ = faulty(fault, times, suffix)
    if fault in (support.freeze, support.hang):
        monkeypatch.setenv("HALOBAND_ACTOR_TIMEOUT", "3")
        monkeypatch.setattr(deadlines, "STEP_TIMEOUTS", 1)
    seen = []
    report = job.run(lambda strip, _: seen.append(strip))
    assert_same_bits(read(tmp_path / f"out.{suffix}"), expected)
    assert len(seen) == len(set(seen)) == STRIPS
    assert times <= report.retries <= STRIPS // 2 + times
    assert names(tmp_path) == ["in.npy", f"out.{suffix}"]


@pytest.mark.parametrize("at", [0.3, 0.85])
def test_a_lost_actor_s_intermediates_are_made_again(at, embedded, tmp_path):
    image, pipeline = support.make_image(tmp_path / "in.npy"), hb.Pipeline(support.STAGED[1])
    executor_for(embedded).start(2)
    victims = [hello.process for hello in support.actors(embedded)][1:]

    def progress(done):
        while done >= at and victims:
            support.psutil.Process(victims.pop()).kill()

    options = {"cluster": embedded, "workers": len(victims) + 1, "bands": STRIPS}
    report = hb.run(
        tmp_path / "in.npy", tmp_path / "out.npy", pipeline, progress=progress, **options
    )
    assert report.halo_bytes_rebuilt > 0
    assert_same_bits(read(tmp_path / "out.npy"), pipeline(image))


def test_an_error_that_repeats_fails_the_job_with_its_cause(faulty, tmp_path):
    job, _, tally = faulty(support.fail, 1000)
    with pytest.raises(hb.JobError, match=r"^OSError: the disk hiccuped$"):
        job.run()
    assert tally.stat().st_size == 3
    assert names(tmp_path) == ["in.npy"]


def test_a_strip_that_kills_every_actor_fails_the_job_and_keeps_the_rest(
    faulty, tmp_path, monkeypatch
):
    job, expected, tally = faulty(support.crash, 2)
    monkeypatch.setattr("haloband.workers.cluster.dealer.LOSSES", 2)
    with pytest.raises(hb.JobError, match=r"2 actors were lost .* will resume"):
        job.run()
    assert tally.stat().st_size == 2
    assert not (tmp_path / "out.npy").exists()
    assert job.run().rows_resumed > 0
    assert_same_bits(read(tmp_path / "out.npy"), expected)


def test_cancelling_does_not_wait_for_a_long_strip(faulty, tmp_path):
    job, _, tally = faulty(support.hang, 1)
    cancel = threading.Event()
    threading.Thread(target=lambda: support.wait_until(tally.exists) and cancel.set()).start()
    with pytest.raises(hb.CancelledError):
        job.run(cancel=cancel)
    assert names(tmp_path) == ["in.npy"]


def test_an_actor_that_died_while_idle_is_replaced_at_no_cost(faulty, embedded, tmp_path):
    executor_for(embedded).start(2)
    victim = support.actors(embedded)[0].process
    support.psutil.Process(victim).kill()
    support.wait_until(lambda: not support.is_running(victim))
    job, expected, _ = faulty(None, 0)
    report = job.run()
    assert (report.retries, report.workers, report.halo_bytes_rebuilt) == (0, 2, 0)
    assert_same_bits(read(tmp_path / "out.npy"), expected)
