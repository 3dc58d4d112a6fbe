"""The one place that starts Ray, or joins it.

Left to itself, Ray listens on every interface and queries cloud metadata addresses. It reads the
settings that prevent this on import, so no module imports Ray before `connect` has run.
"""

import atexit
import fcntl
import logging
import os
import secrets
import shutil
import socket
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import psutil

from haloband.planner.errors import HalobandError, RefusedError
from haloband.workers.cores import usable_cores

LOOPBACK = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Otherwise any call made after a shutdown starts a Ray with the default settings.
    "RAY_ENABLE_AUTO_CONNECT": "0",
}
NODE: dict[str, Any] = {"num_gpus": 0, "resources": {"TPU": 0}, "include_dashboard": False}
"""Counting accelerators would query a metadata address."""
DRIVER: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
ANSWER_SECONDS = 15
"""A cluster whose head is silent for this long has gone."""
LONGEST_PARENT = 16
"""Ray's sockets go in its folder, and their paths hold only 103 bytes on some systems."""
SMALLEST_STORE = 80 << 20


class Session:
    """This process's connection to Ray."""

    def __init__(self, cluster: str | None) -> None:
        self.cluster = cluster
        """None if the caller started Ray, which is then left running."""
        self.cleanup = ExitStack()
        self._process = os.getpid()
        self._node: Any = None
        self._gone = False

    @property
    def embedded(self) -> bool:
        return self.cluster == "local"

    def open(self) -> None:
        if self.cluster:
            started: Future[None] = Future()
            threading.Thread(target=self._keep, args=[started], daemon=True).start()
            try:
                started.result()
            except KeyboardInterrupt:
                # A half-started Ray could neither be used nor started again.
                started.exception()
                self.close()
                raise
        from ray._private import worker

        self._node = worker._global_node

    def _keep(self, started: Future[None]) -> None:
        """Ray's processes die with the thread that started them, so this one stays until the end.

        Off the main thread, Ray also leaves the program's signal handlers alone.
        """
        closed = threading.Event()
        self.cleanup.callback(closed.set)
        try:
            with warnings.catch_warnings(action="ignore"):
                assert self.cluster
                _embed(self.cleanup) if self.embedded else _join(self.cluster, self.cleanup)
        except BaseException as error:
            self.cleanup.close()
            started.set_exception(error)
        else:
            started.set_result(None)
            closed.wait()

    def alive(self) -> bool:
        """Whether Ray can still run jobs. A no can be slow to come, and is final."""
        self._gone = self._gone or not self._answers()
        return not self._gone

    def _answers(self) -> bool:
        import ray
        from ray._private import worker

        if not ray.is_initialized() or worker._global_node is not self._node:
            return False
        if self.embedded:
            return not {"raylet", "gcs_server"} & {name for name, _ in self._node.dead_processes()}
        try:
            here = ray.NodeID.from_hex(self._node.node_id)
            return all(self._node.get_gcs_client().check_alive([here], ANSWER_SECONDS))
        except ray.exceptions.RayError:
            return False

    def close(self) -> None:
        if os.getpid() == self._process:
            with warnings.catch_warnings(action="ignore"):
                self.cleanup.close()


_lock = threading.RLock()
_session: Session | None = None


def connect(cluster: str) -> Session:
    """The session for `cluster`, made if there is none or its Ray has gone."""
    global _session
    with _lock:
        if _session and not _session.alive():
            disconnect()
        if not _session:
            session = Session(None if running() else cluster)
            try:
                session.open()
            except HalobandError:
                raise
            except Exception as error:
                cause = " ".join(str(error).split())
                raise RefusedError(f"cannot use cluster {cluster!r}: {cause}") from error
            _session = session
            # Handlers run last to first, and this must come before Ray's own.
            atexit.register(disconnect)
        if _session.cluster not in (None, cluster) and cluster != "auto":
            raise RefusedError(
                f"this process already uses cluster {_session.cluster!r} and Ray allows one at a "
                f"time: use that, or run the job for {cluster!r} in another process"
            )
        return _session


def running() -> bool:
    """Whether this process is connected to a Ray, of its own or its caller's."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def current() -> Session | None:
    return _session


def disconnect() -> None:
    """Ends the actors, and Ray itself if it is embedded."""
    global _session
    with _lock:
        session, _session = _session, None
        atexit.unregister(disconnect)
        if session:
            session.close()


@contextmanager
def private_ray() -> Iterator[None]:
    """While this lasts, Ray nodes that start are on loopback, behind a new token, and silent."""
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with _settings({LOOPBACK: "0", **token}):
        from ray._private.node import Node

        # The API server's usage module makes a metadata query, even when it is disabled.
        silent = mock.patch.object(Node, "start_api_server", _ignore)
        # Where Ray's extras are installed, each node would also run a far larger agent for it.
        small = mock.patch("ray._private.utils.get_dashboard_dependency_error", ImportError)
        # Nothing scales this Ray or reads its logs, and each of these takes half a second to start.
        bare = mock.patch.multiple(Node, start_monitor=_ignore, start_log_monitor=_ignore)
        with silent, small, bare:
            yield


@contextmanager
def _settings(values: Mapping[str, str]) -> Iterator[None]:
    """Sets Ray's variables, and refreshes its copies of them in case it was imported earlier."""
    values = {**QUIET, **values}
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    from ray._private import auto_init_hook, ray_constants
    from ray._raylet import AuthenticationTokenLoader, Config

    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()
    auto_init_hook.enable_auto_connect = False
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    ray_constants.ENABLE_RAY_CLUSTER = ray_constants.env_bool(LOOPBACK, sys.platform == "linux")
    try:
        # Ray would print pages about each lost actor on standard output, which may be JSON.
        with mock.patch("ray._private.worker.print_to_stdstream", new=_ignore):
            yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})


def _ignore(*_: object, **__: object) -> None: ...


def _embed(cleanup: ExitStack) -> None:
    folder = cleanup.enter_context(_private_folder())
    cleanup.enter_context(private_ray())
    import ray

    cleanup.callback(ray.shutdown, wait_for_processes=True)
    ray.init(
        address="local",
        num_cpus=usable_cores(),
        object_store_memory=_store_bytes(),
        # Ray opens its own folder to every user.
        _temp_dir=str(folder / "r"),
        # The actors stand in for this process's threads, so they get the same priority.
        _system_config={"worker_niceness": 0, "enable_metrics_collection": False},
        **NODE,
        **DRIVER,
    )


def _store_bytes() -> int:
    """Only array calls use the object store. It takes memory as it fills, then spills to disk."""
    size = min(psutil.virtual_memory().available // 4, 2 << 30)
    with suppress(FileNotFoundError):
        size = min(size, shutil.disk_usage("/dev/shm").free * 9 // 10)
    return max(size, SMALLEST_STORE)


@contextmanager
def _private_folder() -> Iterator[Path]:
    """A folder for Ray's sockets and logs. Those left by killed processes are removed."""
    parent = tempfile.gettempdir()
    parent, prefix = parent if len(parent) <= LONGEST_PARENT else "/tmp", "hb-ray-"
    for lock in Path(parent).glob(f"{prefix}*/held"):
        with suppress(OSError), lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(lock.parent)
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    with (folder / "new").open("wb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        (folder / "new").rename(folder / "held")
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _join(cluster: str, cleanup: ExitStack) -> None:
    address = _discover() if cluster == "auto" else cluster
    # Without this, a driver asks the route to a public address for its own.
    cleanup.enter_context(_settings({LOOPBACK: "0"} if _probe(address) else {}))
    import ray

    cleanup.callback(ray.shutdown)
    ray.init(address=address, **DRIVER)


def _discover() -> str:
    with _settings({}):
        from ray._private.services import get_ray_address_from_environment

        try:
            return str(get_ray_address_from_environment("auto", None))
        except ConnectionError:
            raise RefusedError(
                "no Ray cluster is running on this machine: start one, or use cluster 'local'"
            ) from None


def _probe(address: str) -> bool:
    """Whether the cluster is on loopback. Ray would try a wrong address for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port or "/" in address:
        raise RefusedError(
            f"cluster {address!r} is not 'local', 'auto' or the host:port of a Ray head; "
            "to reach a cluster from outside, submit the command as a Ray job"
        )
    try:
        with socket.create_connection((host, port), timeout=5) as connection:
            return ip_address(connection.getpeername()[0]).is_loopback
    except OSError as error:
        raise RefusedError(
            f"cannot reach a Ray cluster at {address}: {error.strerror or error}; check the address"
        ) from None
