import json

import numpy as np
import pytest

import haloband as hb
from haloband.planner.steps import parse_step, parse_steps


def test_text_keeps_the_commas_of_lists_and_file_names():
    assert parse_step("box:size=[19,4],mode=wrap") == parse_step(
        {"op": "box", "size": (19, 4), "mode": "wrap"}
    )
    assert parse_step("correlate:kernel=a,b.csv,normalize=true").files() == {"kernel": "a,b.csv"}


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ("blur", "unknown step 'blur'"),
        ("gaussian", "sigma: Field required"),
        ("gaussian:sigma=-1", "sigma: .*greater than or equal to 0"),
        ("gaussian:sigma=[1,2,3]", "one value, or two"),
        ("gaussian:sigma=2,size=3", "unknown argument 'size'"),
        ("gaussian:sigma=2,mode=edge", "mode: .*'reflect'"),
        ("gaussian:2", "write op:name=value"),
        ("gaussian:sigma=1e9", "the limit is 32768"),
        ("disk:radius=1e4", "the limit is 32768"),
        ("clip:min=2,max=1", "min is above max"),
        ("correlate:kernel=[[1,2],[3]]", "lists of equal length"),
        ("correlate:kernel=[1,2,1]", "two axes"),
        ("correlate:kernel=[[NaN]]", "NaN or infinity"),
        ("correlate:kernel=[[1,-1]],normalize=true", "sums to zero"),
        ("correlate:kernel=[[1,1,1]],origin=[0,2]", "origin lies outside"),
        ("correlate:kernel=absent.csv", "absent.csv"),
        ("box:size=11,mode=valid", "does not fit"),
        ("scale:factor=[1,2]", "factor has 2 values"),
        ("standardize:percentiles=[99,1]", "low below high"),
        ("onnx:model=absent.onnx", "absent.onnx"),
        ({"sigma": 2}, 'needs an "op"'),
        ({"op": "conv2d", "weight": np.ones((2, 3, 1, 1))}, "takes 3 channels and the image has 1"),
        ({"op": "conv2d", "weight": np.ones((2, 1, 1, 1)), "bias": [1]}, r"must be \(2,\)"),
        ({"op": "conv2d", "weight": np.ones((1, 1, 11, 1))}, "does not fit"),
    ],
)
def test_a_bad_step_is_refused_in_one_line(step, cause):
    with pytest.raises(hb.RefusedError, match=cause) as refusal:
        hb.Pipeline([step])(np.zeros((8, 8)))
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_pipeline_file_finds_its_kernels_beside_it(tmp_path, encoding):
    (tmp_path / "kernel.csv").write_text("0,2,0\n")
    document = {"version": 1, "steps": [{"op": "correlate", "kernel": "kernel.csv"}]}
    (tmp_path / "steps.json").write_text(json.dumps(document), encoding)
    assert hb.Pipeline.load(tmp_path / "steps.json")(np.eye(2)).tolist() == [[2, 0], [0, 2]]


def test_text_may_give_a_fraction_or_name_a_model():
    fraction, model = parse_steps(["scale:factor=-1/255", "a:b/net.ONNX"])
    assert (fraction.factor, model.op, model.model) == ((-1 / 255,), "onnx", "a:b/net.ONNX")
    with pytest.raises(hb.RefusedError, match="factor"):
        parse_steps(["scale:factor=1/0"])


def test_a_later_pipeline_version_is_refused(tmp_path):
    (tmp_path / "steps.json").write_text('{"version": 2, "steps": []}')
    with pytest.raises(hb.RefusedError, match="version 2"):
        hb.Pipeline.load(tmp_path / "steps.json")
