"""The web page in headless Chromium. `make browser` runs this, and keeps screenshots."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import haloband as hb
from haloband.planner.picture import picture
from haloband.planner.steps import STEPS
from tests.service.running import PATIENCE, TOKEN, npy, until
from tests.service.test_client import network

SCREENSHOTS = Path(__file__).parents[2] / "build" / "screenshots"
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
DROP = """([name, bytes]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    const event = new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true });
    document.getElementById("drop").dispatchEvent(event);
}"""

expect.set_options(timeout=1000 * PATIENCE / 4)


def scene(height=400, width=600):
    y, x = np.mgrid[:height, :width]
    rings = np.hypot(y - height / 2, x - width / 2) // 16 % 2
    return np.dstack([255 * x / width, 60 + 160 * rings, 255 * y / height]).astype("uint8")


@pytest.fixture(scope="module")
def chromium():
    names = [os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"]
    path = next(filter(None, map(shutil.which, names)), None)
    assert path, "install Chromium, or name it in CHROMIUM"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=QUIET)
        yield browser
        browser.close()


@pytest.fixture
def blank_page(chromium, service):
    """Fails the test if a script raises, breaks the page's policy or asks another host."""
    context = chromium.new_context(viewport={"width": 1280, "height": 900})
    page, faults, asked = context.new_page(), [], []
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
    page.on("request", lambda request: asked.append(request.url))
    yield page
    context.close()
    assert faults == []
    assert [url for url in asked if not url.startswith((service.url, "blob:", "data:"))] == []
    assert not any(TOKEN in url.partition("#")[0] for url in asked)


@pytest.fixture
def page(blank_page, service):
    blank_page.goto(f"{service.url}/#token={TOKEN}")
    expect(blank_page.locator("#run")).to_be_visible()
    return blank_page


def shoot(page, name):
    page.screenshot(path=SCREENSHOTS / f"{name}.png", full_page=True)


def downloaded(page):
    with page.expect_download() as started:
        page.get_by_role("button", name="Download").click()
    return started.value


def test_signing_in(blank_page, service):
    page = blank_page
    page.goto(service.url)
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_text("That token is wrong.")).to_be_visible()
    shoot(page, "sign-in")
    page.get_by_label("Token").fill(TOKEN)
    page.keyboard.press("Enter")
    expect(page.locator("#add-step option")).to_have_text(["Add a step…", *STEPS])
    page.get_by_role("button", name="Run", exact=True).click()
    expect(page.locator("#error")).to_have_text("Choose an image first.")
    shoot(page, "empty")


def test_an_image_is_chosen_with_its_side_files(page, tmp_path):
    Image.fromarray(scene()).save(tmp_path / "map.png")
    (tmp_path / "map.pgw").write_text("2 0 0 -2 1 -1")
    page.locator("#image").set_input_files([tmp_path / "map.pgw", tmp_path / "map.png"])
    expect(page.locator("#image-note")).to_contain_text("map.pgw")
    page.get_by_role("button", name="Run", exact=True).click()
    with tifffile.TiffFile(downloaded(page).path()) as made:
        assert made.pages.first.tags["ModelPixelScaleTag"].value == (2, 2, 0)


def test_drop_run_compare_and_download(page, tmp_path):
    assert TOKEN not in page.url
    Image.fromarray(scene()).save(tmp_path / "rings.png")
    page.evaluate(DROP, ["rings.png", list((tmp_path / "rings.png").read_bytes())])
    page.get_by_label("sigma").fill("[5, 3]")
    page.get_by_label("Add a step").select_option("correlate")
    (tmp_path / "k.csv").write_text("0,0.5\n0.25,0.25\n")
    page.get_by_label("kernel file").set_input_files(tmp_path / "k.csv")
    page.get_by_label("Move correlate up").click()
    page.get_by_label("bands").fill("4")
    page.get_by_role("button", name="Run", exact=True).click()
    expect(page.locator("#viewer-state")).to_contain_text("400 × 600 × 3 YXC float32 as tiff")  # noqa: RUF001
    expect(page.get_by_label("Compare")).to_be_visible()
    expect(page.locator("#jobs tr").first).to_contain_text("succeeded")
    shoot(page, "compare")

    def sharpness(split):
        page.get_by_label("Compare").fill(split)
        page.locator("#stage").screenshot(path=tmp_path / "stage.png")
        green = np.asarray(Image.open(tmp_path / "stage.png"), float)[60:-20, 20:-20, 1]
        return np.abs(np.diff(green, axis=0)).max()

    assert sharpness("100") > 3 * sharpness("0")
    file = downloaded(page)
    assert file.suggested_filename == "rings-result.tif"
    expected = hb.Pipeline([f"correlate:kernel={tmp_path}/k.csv", "gaussian:sigma=[5,3]"])(scene())
    np.testing.assert_array_equal(tifffile.imread(file.path()), expected)
    page.set_viewport_size({"width": 390, "height": 800})
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    shoot(page, "phone-dark")


def test_a_model_and_a_refusal(page, tmp_path):
    import onnx

    model = onnx.load(network(tmp_path / "net.onnx")).SerializeToString()
    page.evaluate(DROP, ["grey.npy", list(npy(grey := scene(60, 90)[..., 1]))])
    page.get_by_label("sigma").fill("-1")
    page.get_by_role("button", name="Run", exact=True).click()
    expect(page.locator("#error")).to_contain_text("gaussian: sigma")
    page.get_by_label("Remove gaussian").click()
    page.locator("#model").set_input_files({"name": "net.onnx", "mimeType": "", "buffer": model})
    page.get_by_role("button", name="Run", exact=True).click()
    expected = hb.Pipeline.load(tmp_path / "net.onnx")(grey)
    np.testing.assert_array_equal(np.load(downloaded(page).path()), expected)
    shoot(page, "model")


def test_bands_fill_in_until_the_job_is_cancelled(page, service, folder):
    np.save(folder / "large.npy", np.tile(scene()[..., 1], (20, 20)))
    steps = [
        {"op": "conv2d", "weight": np.ones(shape).tolist(), "padding": 1}
        for shape in ((96, 1, 3, 3), (96, 96, 3, 3), (1, 96, 3, 3))
    ]
    job = service.submit(
        f"{folder.name}/large.npy", steps, format="tiff", options={"bands": 4, "workers": 2}
    )
    row = page.locator("#jobs tr", has_text="large.npy")
    row.get_by_role("button", name="large.npy").click()
    expect(page.locator(".band")).to_have_count(4)
    expect(page.locator("#before")).to_be_visible()
    expect(page.locator(".band").first).to_have_attribute(
        "style", re.compile(r"--done: ([5-9]|\d\d)")
    )
    shoot(page, "bands")
    row.get_by_role("button", name="Cancel").click()
    expect(page.locator("#viewer-state")).to_have_text("cancelled")
    row.get_by_role("button", name="Delete").click()
    expect(row).to_have_count(0)
    until(lambda: service.http.get(f"/v1/jobs/{job}").status_code == 404)


def test_a_file_name_stays_text(page):
    name = '<img id="made" src=x onerror=alert(1)>&amp;.npy'
    page.evaluate(DROP, [name, list(b"not an image")])
    expect(page.locator("#image-name")).to_have_text(name)
    page.get_by_role("button", name="Run", exact=True).click()
    expect(page.locator("#error")).to_contain_text(name)
    page.evaluate(DROP, [name, list(npy(scene(20, 30)))])
    page.get_by_role("button", name="Run", exact=True).click()
    expect(page.locator("#viewer-name")).to_have_text(f"{name}: gaussian")
    expect(page.locator("#jobs tr td").first).to_have_text(name)
    expect(page.locator("#made")).to_have_count(0)


def test_the_api_reference_needs_no_other_host(blank_page, service):
    blank_page.goto(f"{service.url}/docs")
    blank_page.locator("#operations-jobs-submit_job").click()
    expect(blank_page.locator("#operations-jobs-submit_job")).to_contain_text('"sigma": 2')
    shoot(blank_page, "reference")


def test_the_plan_picture_holds_all_its_text(blank_page):
    svg = picture(hb.plan(np.zeros((600, 900), "uint16"), ["gaussian:sigma=9,mode=wrap"], bands=5))
    blank_page.set_content(svg)
    frame = blank_page.locator("svg").bounding_box()
    for box in (text.bounding_box() for text in blank_page.locator("text").all()):
        assert frame["x"] <= box["x"] <= frame["x"] + frame["width"] - box["width"]
    blank_page.locator("svg").screenshot(path=SCREENSHOTS / "plan.png")
