"""The `onnx` package's own cases, for the supported operators on 4-D inputs.

Inputs after the first become constants, and each image of a batch runs as a frame.
"""

import fnmatch
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import haloband as hb
from haloband.planner.onnx.importer import CONVERTERS
from tests import models

MANUAL = Path(__file__).parents[2] / "docs" / "models.md"


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        every = collect_testcases(None)
    return [
        case
        for case in every
        if len(case.model.graph.node) == 1
        and case.model.graph.node[0].op_type in CONVERTERS
        and getattr(case.data_sets[0][0][0], "ndim", 0) == 4
    ]


def run(case, folder):
    (image, *others), (expected, *_) = case.data_sets[0]
    graph = case.model.graph
    for value, array in zip(graph.input[1:], others, strict=True):
        graph.initializer.append(numpy_helper.from_array(np.asarray(array), value.name))
    pipeline = models.pipeline(case.model, folder, output=graph.output[0].name)
    result = pipeline(image, axes="NCYX")
    assert [n for n in result.shape if n > 1] == [n for n in expected.shape if n > 1], case.name
    np.testing.assert_allclose(
        result.reshape(expected.shape), expected, case.rtol, case.atol, err_msg=case.name
    )


def test_each_case_passes_or_is_refused_as_the_manual_says(cases, tmp_path):
    refused = set()
    for case in cases:
        try:
            run(case, tmp_path)
        except hb.RefusedError as refusal:
            assert f"({case.model.graph.node[0].op_type})" in str(refusal)  # noqa: PT017
            refused.add(case.name.removeprefix("test_"))
    section = MANUAL.read_text().partition("## Conformance")[2].partition("\n## ")[0]
    assert f"{len(cases) - len(refused)} pass" in section
    patterns = re.findall(r"`([\w*]+)`", "".join(re.findall(r"\n\| `[^|]*", section)))
    names = [case.name.removeprefix("test_") for case in cases]
    matches = {pattern: fnmatch.filter(names, pattern) for pattern in patterns}
    assert refused == {name for found in matches.values() for name in found}
    assert all(matches.values()), matches
