"""Starting, joining and ending Ray. Each embedded Ray here has a process of its own."""

import re
import shutil
import socket
import subprocess
import sys
from ipaddress import ip_address
from pathlib import Path

import psutil
import pytest

from tests.reference import assert_same_bits
from tests.workers.cluster import support

JOB = """
import sys, threading, numpy as np, haloband as hb
def job(cluster="local"):
    image = np.random.default_rng(0).random((64, 64), np.float32)
    result = hb.gaussian_filter(image, 2, cluster=cluster, workers=2, bands=2)
    assert (result == hb.gaussian_filter(image, 2)).all()
"""


def python(script, *arguments, tracer=()):
    command = [*tracer, sys.executable, "-c", JOB + script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


def is_loopback(text):
    address = ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_every_socket_is_on_loopback_and_no_actor_outlives_its_driver():
    # Ray is imported first, as a caller may have done, and started by a thread that then ends.
    script = """
import ray
thread = threading.Thread(target=job); thread.start(); thread.join()
job()
print(ray._private.worker._global_node.get_temp_dir_path(), flush=True)
sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", JOB + script], **pipes) as driver:
        folder = Path(driver.stdout.readline().strip()).parent
        family = [psutil.Process(driver.pid), *psutil.Process(driver.pid).children(recursive=True)]
        try:
            sockets = [each for process in family for each in process.net_connections("inet")]
            actors = [p.pid for p in family if "".join(p.cmdline()).startswith("ray::Worker")]
            assert folder.stat().st_mode & 0o777 == 0o700
            driver.kill()
            assert len(actors) == 2
            support.wait_until(lambda: not any(map(support.is_running, actors)), 10)
        finally:
            for process in family:
                if process.is_running():
                    process.kill()
    assert sum(each.status == psutil.CONN_LISTEN for each in sockets) >= 5
    ends = {end.ip for each in sockets for end in (each.laddr, each.raddr) if end}
    assert all(map(is_loopback, ends)), ends

    from haloband.workers.cluster.session import _private_folder

    with _private_folder():
        assert not folder.exists()


def can_trace():
    probe = ["strace", "-f", "--seccomp-bpf", "-e", "trace=bind", "true"]
    return shutil.which("strace") and not subprocess.run(probe, capture_output=True).returncode


@pytest.mark.skipif(not can_trace(), reason="strace is missing or not allowed")
def test_no_address_but_loopback_is_ever_tried_and_nothing_is_printed_or_left(tmp_path):
    tracer = ["strace", "-f", "-qq", "--seccomp-bpf", "-e", "trace=bind,connect,sendto,sendmsg"]
    script = "job(); import ray; print(ray._private.worker._global_node.get_temp_dir_path())"
    done = python(script, tracer=[*tracer, "-o", tmp_path / "calls"])
    tried = re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"(.+?)"', (tmp_path / "calls").read_text())
    assert len(tried) > 10
    assert all(map(is_loopback, tried)), set(tried)
    [folder] = done.stdout.splitlines()
    assert Path(folder).parent.name.startswith("hb-ray-")
    assert not Path(folder).parent.exists()
    assert done.stderr == ""


def test_a_ray_that_has_gone_is_noticed_and_the_job_resumes_on_a_new_one(tmp_path):
    script = """
import psutil, time
from haloband.workers.executors import executor_for
cluster = executor_for("local")
assert not cluster.alive()
cluster.start(2)
assert cluster.alive()
[raylet] = [child for child in psutil.Process().children() if child.name() == "raylet"]
orphans = raylet.children(recursive=True)

def run(**options):
    return hb.run(*sys.argv[1:], ["gaussian:sigma=2"], cluster="local", bands=48, **options)

def end_ray(done):
    for process in (raylet, *orphans) if done > 0.25 and cluster.alive() else ():
        process.kill()
    while done > 0.25 and cluster.alive():
        time.sleep(0.05)

try:
    run(progress=end_ray)
except hb.JobError as error:
    print(error)
print(run().rows_resumed)
"""
    image = support.make_image(tmp_path / "in.npy")
    error, resumed = python(script, tmp_path / "in.npy", tmp_path / "out.npy").stdout.splitlines()
    assert error.startswith("the Ray cluster has gone (the same job will resume from")
    assert int(resumed) > len(image) / 4
    assert_same_bits(support.read(tmp_path / "out.npy"), support.BLUR(image))


def test_a_wrong_address_is_refused_at_once_and_without_ray():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        closed = f"127.0.0.1:{unused.getsockname()[1]}"
        script = """
for cluster in sys.argv[1:]:
    try:
        job(cluster)
    except hb.RefusedError as error:
        print(error)
job(None)
assert "ray" not in sys.modules
"""
        lines = python(
            script, closed, "lcoal", f"ray://{closed}", "127.0.0.1:x"
        ).stdout.splitlines()
    assert f"cannot reach a Ray cluster at {closed}" in lines[0]
    assert len(lines) == 4
    assert all("is not 'local', 'auto' or the host:port" in line for line in lines[1:])


def test_a_second_cluster_is_refused(embedded):
    import haloband as hb

    with pytest.raises(hb.RefusedError, match="already uses cluster 'local'"):
        hb.gaussian_filter([[1.0]], 1, cluster="127.0.0.1:1")
