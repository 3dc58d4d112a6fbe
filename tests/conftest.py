import pytest

from haloband.workers.executors import executor_for


@pytest.fixture(scope="session")
def embedded():
    """The name of an embedded Ray with two warm actors, for the `cluster` option."""
    cluster = executor_for("local")
    cluster.start(2)
    yield "local"
    cluster.stop()
