"""On a cluster of several nodes. `test_nodes.py` runs this file."""

import json
import subprocess
import time

import pytest

import haloband as hb
from haloband.workers.cluster import session
from haloband.workers.executors import executor_for
from tests.reference import assert_same_bits
from tests.workers.cluster import faultrun, nodes, support
from tests.workers.cluster.support import BLUR, STRIPS, read

# Ray's own test cluster leaves its log files and processes to the collector.
pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)


@pytest.fixture(scope="module")
def cluster():
    with nodes.cluster(2) as started:
        yield started


@pytest.fixture
def joined(cluster):
    """The cluster's address, for jobs in this process, whose actors then end with the test."""
    yield cluster.address
    executor_for(cluster.address).stop()


@pytest.fixture
def image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return support.make_image("in.npy")


@pytest.mark.parametrize("seed", range(len(faultrun.FAULTS)))
def test_a_fault_changes_no_bit(seed, cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("HALOBAND_ACTOR_TIMEOUT", "3")
    faultrun.run_seed(seed, cluster, tmp_path)


def test_a_cluster_that_others_share_never_blocks_a_job_or_is_blocked(cluster, image, monkeypatch):
    import ray

    monkeypatch.setattr("haloband.workers.cluster.deadlines.LATE_START", 1)
    monkeypatch.setattr("haloband.workers.cluster.deadlines.IDLE", 0.5)

    @ray.remote(num_cpus=1)
    class Other:
        def ready(self):
            return True

    def run(name):
        report = hb.run("in.npy", name, BLUR, cluster="auto", workers=4, bands=STRIPS)
        assert_same_bits(read(name), BLUR(image))
        return report.workers, report.halo_bytes_rebuilt > 0

    # The caller's own connection is used, and left as it is.
    ray.init(address=cluster.address, **session.DRIVER)
    try:
        others = [Other.remote() for _ in cluster.workers]
        assert all(ray.get([other.ready.remote() for other in others], timeout=60))
        assert run("none-free.npy") == (1, True)
        ray.kill(others.pop())
        assert run("one-free.npy")[0] in (1, 2)
        assert ray.get(Other.remote().ready.remote(), timeout=60)
        executor_for("auto").stop()
        assert ray.is_initialized()
    finally:
        ray.shutdown()


def test_a_node_that_joins_is_used(cluster, joined, image, monkeypatch):
    monkeypatch.setattr("haloband.workers.cluster.dealer.Dealer.longest", 4)
    before, added = len(cluster.workers), []

    def slow(done):
        """Holds the job back until an actor has started on the new node."""
        if not added:
            added.append(cluster.add())
        if all(hello.node != added[0].node_id for hello in support.actors(joined)):
            time.sleep(0.05)

    report = hb.run("in.npy", "out.npy", BLUR, cluster=joined, bands=len(image), progress=slow)
    cluster.kill(added[0])
    assert report.workers == before + 1
    assert_same_bits(read("out.npy"), BLUR(image))


def test_a_path_that_a_node_cannot_see_is_refused(cluster, joined, image, tmp_path):
    (tmp_path / "private").mkdir()
    support.make_image("private/in.npy")
    blind = cluster.add(hidden=tmp_path / "private")
    cases = [
        ("private/in.npy", "out.zarr", "private/in.npy"),
        ("in.npy", "private/a.zarr", "private"),
    ]
    executor = executor_for(joined)
    executor.start(len(cluster.workers))
    support.wait_until(lambda: len(support.actors(joined)) == len(cluster.workers))
    for source, target, unseen in cases:
        cause = f"cannot see '{tmp_path / unseen}'"
        with pytest.raises(hb.RefusedError, match=cause):
            hb.run(source, target, BLUR, cluster=joined, workers=len(cluster.workers), chunks=32)
        jobs = [{"source": source, "target": target, "steps": ["sobel"]}]
        (tmp_path / "jobs.json").write_text(json.dumps({"jobs": jobs}))
        command = [*support.HALOBAND, "batch", "jobs.json", "--cluster", "auto", "--workers", "1"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
        assert cause in done.stderr
    cluster.kill(blind)
    assert support.names(tmp_path) == ["in.npy", "jobs.json", "private"]
    assert support.names(tmp_path / "private") == ["in.npy"]
