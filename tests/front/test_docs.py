"""The manual's examples run as written, its links lead somewhere, and its tables are complete."""

import re

import pytest

from haloband.planner.onnx.importer import CONVERTERS
from haloband.planner.options import Options
from haloband.planner.steps import STEPS
from haloband.service.settings import Limits
from tests.manual import PAGES, ROOT, SERVICE, blocks, run_page

ON_THIS_MACHINE = [
    page
    for page in PAGES
    if (examples := "".join(blocks(page, "(?:sh|python)")))
    and SERVICE not in examples
    and page not in ("docs/gpu.md", "docs/performance.md")
]
"""The service's tests run the pages that need one, and the GPU's tests its page."""


@pytest.mark.usefixtures("embedded")
@pytest.mark.parametrize("page", ON_THIS_MACHINE)
def test_examples_run(page, tmp_path, monkeypatch):
    assert run_page(page, tmp_path, monkeypatch)


def prose(path):
    return re.sub(r"^```.*?^```", "", path.read_text(), flags=re.S | re.M)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(ROOT / page)):
        name, _, anchor = link.partition("#")
        yield ((ROOT / page).parent / name if name else ROOT / page).resolve(), anchor


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path)


def test_the_readme_leads_to_every_page_and_the_pages_to_every_picture():
    assert {ROOT.resolve() / page for page in PAGES[1:]} <= {path for path, _ in links(PAGES[0])}
    shown = {path for page in PAGES for path, _ in links(page)}
    assert set((ROOT.resolve() / "docs/pictures").iterdir()) <= shown


def quoted(page):
    return set(re.findall(r"`([\w-]+)`", (ROOT / page).read_text()))


def test_every_step_and_argument_is_documented():
    names = {name for op, step in STEPS.items() for name in (op, *step.model_fields)}
    assert names - quoted("docs/steps.md") == {"op"}


def test_every_option_and_limit_is_documented():
    assert {f"--{name.replace('_', '-')}" for name in Options.model_fields} <= quoted("docs/cli.md")
    assert set(Limits.model_fields) <= quoted("docs/service.md")


def test_every_operator_is_documented():
    assert set(CONVERTERS) <= set(re.findall(r"\w+", (ROOT / "docs/models.md").read_text()))
