"""Runs the `inside_` files, each in namespaces of its own, where real clusters can be started."""

from pathlib import Path

import pytest

from tests.workers.cluster import nodes


@pytest.mark.skipif(not nodes.can_isolate(), reason="this system allows no network namespace")
@pytest.mark.parametrize("name", ["inside_cluster.py", "inside_jobs_api.py"])
def test_in_isolation(name, tmp_path):
    arguments = ["-q", "-p", "no:cacheprovider", "--basetemp", tmp_path / "inside"]
    done = nodes.isolated("-m", "pytest", *arguments, Path(__file__).with_name(name), timeout=900)
    assert done.returncode == 0
