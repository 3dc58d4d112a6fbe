"""The manual's pages and examples that need a service."""

import re

import numpy as np
import onnx
import pytest
from PIL import Image

from tests import models
from tests.manual import PAGES, ROOT, SERVICE, blocks, run_page, run_script, upscaler
from tests.service.running import TOKEN
from tests.workers.formats.helpers import noise


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("HALOBAND_TOKEN", TOKEN)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if SERVICE in "".join(blocks(page, "(?:sh|python)"))]
)
def test_examples_run(service, page, tmp_path, monkeypatch):
    assert run_page(page, tmp_path, monkeypatch, service.url)


def test_every_route_and_metric_is_documented(service):
    page = (ROOT / "docs/service.md").read_text()
    assert [
        path for path in service.http.get("/openapi.json").json()["paths"] if path not in page
    ] == []
    for name in re.findall(r"# HELP (haloband_\w+)", service.http.get("/metrics").text):
        assert f"`{name}`" in page or name.endswith("_created")


def test_the_upscaled_photograph_is_the_models_result(service, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(photo := noise((31, 45, 3))).save("in.png")
    onnx.save(model := upscaler(), "net.onnx")
    arguments = ["--source=in.png", "--model=net.onnx", "--picture=pair.png"]
    run_script("examples/upscale.py", "out.png", f"--server={service.url}", *arguments)
    large = models.oracle(model, photo.transpose(2, 0, 1)[None] / np.float32(255))
    expected = (255 * large[0].transpose(1, 2, 0)).clip(0, 255)
    assert np.abs(np.asarray(Image.open("out.png")) - expected).max() < 0.501
    np.testing.assert_array_equal(
        np.asarray(Image.open("pair.png"))[:, -90:], Image.open("out.png")
    )
