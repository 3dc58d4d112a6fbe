import gc

import pytest

import haloband as hb
from haloband.workers.executors import executor_for

CALLS = ["correlate", "convolve", "gaussian_filter", "uniform_filter", "conv2d", "plan", "run"]


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the device of calls that name none")


def pytest_ignore_collect(collection_path, config):
    """The GPU's own tests import PyTorch."""
    if collection_path.name == "gpu" and config.getoption("device") == "cpu":
        return True
    return None


def pytest_collection_finish():
    """Compiling makes much garbage, and each full collection would search every library."""
    gc.freeze()


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    """Makes `--device` the default, so that the same tests hold every device to the promises."""
    name = request.config.getoption("device")
    for call in (hb.Pipeline.__call__, *(getattr(hb, each) for each in CALLS)):
        monkeypatch.setitem(call.__kwdefaults__, "device", name)
    return name


@pytest.fixture(scope="session")
def embedded():
    """The name of an embedded Ray with two warm actors, for the `cluster` option."""
    cluster = executor_for("local")
    cluster.start(2)
    yield "local"
    cluster.stop()
