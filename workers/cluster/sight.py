"""Whether the nodes of a cluster see the driver's files."""

import socket
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import ray

from haloband.planner.errors import RefusedError
from haloband.workers.cluster import deadlines

Sights = dict[Path, tuple[str, int | None]]
"""For each path, what a message calls it, and its size if it is a file."""


def sights(paths: Iterable[Path]) -> Sights:
    """Those of `paths` that this process sees."""
    found: Sights = {}
    for path in paths:
        with suppress(OSError):
            size = path.stat().st_size
            found[path] = str(path), size if path.is_file() else None
    return found


def require_seen(expected: Sights) -> None:
    """Runs on a node."""
    if cause := _unseen(expected):
        raise RefusedError(cause)


def _unseen(expected: Sights) -> str | None:
    found = sights(expected)
    for path, (name, size) in expected.items():
        if path not in found or found[path][1] != size:
            return (
                f"node {socket.gethostname()} ({ray.util.get_node_ip_address()}) cannot see "
                f"{name!r}: use storage that every node mounts at the same path, or s3:// URLs"
            )
    return None


@contextmanager
def shared_with_all(sources: Iterable[Path], folders: Iterable[Path]) -> Iterator[Sights]:
    """Refuses paths that some node cannot see. Gives what a node that joins later must see."""
    files = sights(sources)
    # A source may be removed as the batch runs, which fails that job alone.
    expected = sights({path.parent for path in files})
    with ExitStack() as stack:
        # A node may have a folder of its own under the same name, so it must find a new file.
        for folder in folders:
            with suppress(OSError):
                probe = tempfile.NamedTemporaryFile(prefix=".haloband-", dir=folder)  # noqa: SIM115
                expected[Path(stack.enter_context(probe).name)] = str(folder), 0
        _ask_every_node(files | expected)
        yield expected


def _ask_every_node(expected: Sights) -> None:
    """Of those that could run an actor. One that does not answer is passed over."""
    look, given = ray.remote(num_cpus=0, max_retries=0)(_unseen), ray.put(expected)
    answers = [
        look.options(label_selector={"ray.io/node-id": node["NodeID"]}).remote(given)
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get("CPU")
    ]
    if not answers:
        return
    ready, late = ray.wait(answers, num_returns=len(answers), timeout=deadlines.silence())
    for answer in late:
        ray.cancel(answer)
    for answer in ready:
        with suppress(ray.exceptions.RayError):
            if cause := ray.get(answer):
                raise RefusedError(cause)
