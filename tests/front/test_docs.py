"""The manual's examples on arrays run as written, and its tables are complete."""

import re
from pathlib import Path

import pytest

from haloband.planner.onnx.importer import CONVERTERS
from haloband.planner.steps import STEPS

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/steps.md"])
def test_examples_run(page, tmp_path, monkeypatch):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    monkeypatch.chdir(tmp_path)
    for example in examples:
        exec(example, {})


def test_every_step_and_argument_is_documented():
    named = set(re.findall(r"`(\w+)`", (ROOT / "docs/steps.md").read_text()))
    assert {name for op, step in STEPS.items() for name in (op, *step.model_fields)} - named == {
        "op"
    }


def test_every_operator_is_documented():
    assert set(CONVERTERS) <= set(re.findall(r"\w+", (ROOT / "docs/models.md").read_text()))
