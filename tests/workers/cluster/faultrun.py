"""Seeded faults on a cluster of several nodes: `python -m tests.workers.cluster.faultrun 0 60`."""

import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import haloband as hb
from tests.cases import pick
from tests.reference import assert_same_bits
from tests.workers.cluster import nodes, support

FAULTS = ("kill an actor", "kill a node", "freeze an actor", "kill the driver")
PIPELINES = (
    ["gaussian:sigma=2"],
    ["gaussian:sigma=6,mode=wrap"],
    ["box:size=[19,4]", "sobel"],
    *support.STAGED,
)


def run_seed(seed, cluster, folder):
    random, fault = np.random.default_rng(seed), FAULTS[seed % len(FAULTS)]
    suffix, steps = pick(random, *support.LAYOUTS), pick(random, *PIPELINES)
    source, target = folder / "in.npy", folder / f"out.{suffix}"
    image = support.make_image(source, seed, (3072, int(random.integers(100, 600))))
    job = {"source": source, "target": target, "pipeline": steps, "cluster": cluster.address}
    job |= {"bands": pick(random, 64, 96), "workers": pick(random, 2, 3), **support.LAYOUTS[suffix]}

    with nodes.Driver(random.uniform(0.05, 0.8), **job) as driver:
        done, actors = driver.paused()
        victim = pick(
            random, *(a for a in actors if a["node"] in {n.node_id for n in cluster.workers})
        )
        assert not target.exists()
        if fault == "kill an actor":
            os.kill(victim["process"], signal.SIGKILL)
        elif fault == "freeze an actor":
            os.kill(victim["process"], signal.SIGSTOP)
        elif fault == "kill a node":
            cluster.kill(next(n for n in cluster.workers if n.node_id == victim["node"]))
            for actor in actors:
                if actor["node"] == victim["node"] and support.is_running(actor["process"]):
                    os.kill(actor["process"], signal.SIGKILL)
            cluster.add()
        else:
            driver.kill()
        report = None if fault == "kill the driver" else driver.report()
    support.wait_until(lambda: not any(support.is_running(a["process"]) for a in actors), 10)
    if report is None:
        assert not target.exists()
        with nodes.Driver(**job) as driver:
            report = driver.report()
        # Every strip that was reported is kept. Those of the result are the last phase's.
        phases = len(hb.plan(source, steps, bands=job["bands"]).phases)
        assert report["rows_resumed"] >= int((1 - (1 - done) * phases) * len(image)) - 1
    assert_same_bits(support.read(target), hb.Pipeline(steps)(image))
    assert support.names(folder) == [source.name, target.name]
    counts = {name: report[name] for name in ("retries", "rows_resumed", "halo_bytes_rebuilt")}
    return f"{fault} at {done:.0%} of a {len(steps)}-step job to {suffix}: same bits, {counts}"


def run_seeds(seeds, cluster):
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            outcome = run_seed(seed, cluster, Path(folder))
            print(f"seed {seed}: {outcome}, {time.perf_counter() - started:.1f} s", flush=True)


if __name__ == "__main__":
    if nodes.MARK not in os.environ:
        sys.exit(nodes.isolated("-m", __spec__.name, *sys.argv[1:]).returncode)
    os.environ["HALOBAND_ACTOR_TIMEOUT"] = "3"
    with nodes.cluster(3) as started:
        run_seeds(range(*map(int, sys.argv[1:])), started)
