"""A real Ray cluster of several nodes on this machine, and drivers for it.

Only for use inside the namespaces that `isolated` makes, where it can reach nothing else.
"""

import ctypes
import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from haloband.workers.cluster import session
from tests.workers.cluster.support import ROOT

UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
MARK = "HALOBAND_TEST_ISOLATED"
SIOCSIFFLAGS, IFF_UP, CLONE_NEWNS = 0x8914, 0x1, 0x20000
SETTINGS = {
    "worker_niceness": 0,
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 3,
    "kill_worker_timeout_milliseconds": 1000,
}


def can_isolate():
    try:
        return not subprocess.run([*UNSHARE, "true"], capture_output=True).returncode
    except FileNotFoundError:
        return False


def isolated(*arguments, **run):
    """Runs Python with its own network, processes and Ray folder. All it starts ends with it."""
    with tempfile.TemporaryDirectory(prefix="hb-", dir="/tmp") as folder:
        own = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        own |= {MARK: "1", "RAY_TMPDIR": folder}
        # A shell as the first process reaps orphans.
        command = [*UNSHARE, "sh", "-c", '"$@"; exit $?', "sh", sys.executable, *arguments]
        return subprocess.run(command, env=own, cwd=ROOT, **run)


def enter():
    """Checks the isolation, and brings loopback up."""
    assert os.environ.get(MARK), "start this through `isolated`"
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", IFF_UP))


class Nodes:
    """A head with no CPUs, and nodes that have one each."""

    def __init__(self, cluster):
        self._cluster, self.address = cluster, cluster.address

    @property
    def workers(self):
        return sorted(self._cluster.worker_nodes, key=lambda node: node.node_id)

    def add(self, hidden=None):
        """With `hidden`, the node has an empty folder of its own in place of that one."""

        def start():
            if hidden:
                libc = ctypes.CDLL(None)
                assert libc.unshare(CLONE_NEWNS) == 0
                assert libc.mount(b"tmpfs", bytes(hidden), b"tmpfs", 0, None) == 0
            return self._cluster.add_node(num_cpus=1, **session.NODE)

        # Mounts belong to a thread and to what it starts.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(start).result()

    def kill(self, node):
        self._cluster.remove_node(node, allow_graceful=False)


@contextmanager
def cluster(workers):
    enter()
    with session.private_ray():
        from ray.cluster_utils import Cluster

        head = {"num_cpus": 0, "_system_config": SETTINGS, **session.NODE}
        started = Cluster(initialize_head=True, head_node_args=head, shutdown_at_exit=False)
        nodes = Nodes(started)
        try:
            for _ in range(workers):
                nodes.add()
            yield nodes
        finally:
            for node in (*nodes.workers, started.head_node):
                nodes.kill(node)


DRIVER = """
import json, sys, haloband as hb
from tests.workers.cluster.support import actors
job = json.loads(sys.argv[1])
pause = job.pop("pause")
def progress(done):
    global pause
    if done >= pause:
        pause = 2
        print(json.dumps([done, [hello._asdict() for hello in actors(job["cluster"])]]), flush=True)
        sys.stdin.readline()
print(hb.run(**job, progress=progress).model_dump_json())
"""


class Driver(subprocess.Popen):
    """`haloband.run` in a process of its own, which pauses once when `pause` of it is done."""

    def __init__(self, pause=2, **job):
        command = [sys.executable, "-c", DRIVER, json.dumps(job | {"pause": pause}, default=str)]
        super().__init__(
            command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self._deadline = threading.Timer(180, self.kill)
        self._deadline.start()

    def paused(self):
        """How much is done, and its actors."""
        return json.loads(self.stdout.readline())

    def report(self):
        output, _ = self.communicate("\n")
        assert self.returncode == 0, "the job failed or hung"
        return json.loads(output)

    def __exit__(self, *error):
        self._deadline.cancel()
        self.kill()
        super().__exit__(*error)
