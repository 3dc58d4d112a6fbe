"""`haloband plan --picture`."""

import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import haloband as hb
from haloband.planner.picture import HEIGHT, MOST_BANDS, TOP, picture


def blocks(svg, kind):
    found = ElementTree.fromstring(svg).findall(f"{{*}}rect[@class='{kind}']")
    return {each[0].text: (float(each.get("y")), float(each.get("height"))) for each in found}


def test_cores_and_halos_are_drawn_where_they_lie():
    svg = picture(hb.plan(np.zeros((120, 50)), ["box:size=[6,1],mode=wrap"], bands=2))
    row = HEIGHT / 120
    expected = {
        "core": [(0, 0, 60), (1, 60, 120)],
        "halo": [(0, 60, 62), (0, 117, 120), (1, 0, 2), (1, 57, 60)],
    }
    for kind, spans in expected.items():
        assert blocks(svg, kind) == {
            f"band {band} {kind} [{a}, {b})": pytest.approx((TOP + a * row, (b - a) * row))
            for band, a, b in spans
        }


def test_of_many_bands_the_ends_are_drawn():
    cores = blocks(picture(hb.plan(np.zeros((5000, 8)), ["sobel"], bands=5000)), "core")
    assert len(cores) == MOST_BANDS
    assert {"band 0 core [0, 1)", "band 4999 core [4999, 5000)"} <= cores.keys()


def test_the_command_writes_it_and_replaces_nothing_unasked(tmp_path):
    def plan(*arguments):
        command = [sys.executable, "-m", "haloband.cli", "plan", "in.npy", "sobel", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True).returncode

    np.save(tmp_path / "in.npy", np.zeros((40, 30)))
    assert plan("--bands=3", "--picture=plan.svg") == 0
    assert plan("--picture=plan.svg") == plan("--picture=in.npy", "--overwrite") == 2
    assert len(blocks((tmp_path / "plan.svg").read_text(), "core")) == 3
