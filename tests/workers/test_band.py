"""What a band keeps, spills, skips and rebuilds."""

import numpy as np
import pytest

import haloband as hb
from haloband.workers.band import Band, Piece
from haloband.workers.cpu.engine import Processor, arena
from haloband.workers.formats.arrays import ArrayImage
from haloband.workers.leases import Leases
from tests import models
from tests.reference import assert_same_bits

IMAGE = np.random.default_rng(0).random((60, 50), np.float32)


class Gone:
    def request(self, stage, box):
        return [Piece(box.rows, lambda: None, remote=True)]


def test_halos_are_rebuilt_when_no_neighbour_answers():
    pipeline = hb.Pipeline(["gaussian:sigma=1,mode=wrap"])
    plan, out = hb.plan(IMAGE, pipeline, bands=3), np.empty_like(IMAGE)
    band = Band(
        plan, ArrayImage(plan.recipe.source, IMAGE), ArrayImage(plan.recipe.result, out), Gone()
    )
    done = [band.run(strip) for number in range(3) for strip in plan.strips(plan.phases[0], number)]
    assert_same_bits(out, pipeline(IMAGE))
    assert [(d.halo_bytes, d.halo_bytes_rebuilt) for d in done] == [(0, 8 * 50 * 4)] * 3


@pytest.mark.parametrize("dtype", ["float32", "same"])
@pytest.mark.parametrize(
    ("step", "period"), [("sobel", 1), ("box:size=5,mode=constant,cval=9,fill_holes=true", 5)]
)
def test_a_strip_that_is_all_missing_is_not_computed(step, period, dtype, monkeypatch):
    image, pipeline = (IMAGE * 200).astype(np.uint8), hb.Pipeline([step])
    image[10:55] = 0
    expected, computed, run = pipeline(image, nodata=0, dtype=dtype, bands=1), [], Processor.run

    def counting(self, stage, windows, rows, *others, **options):
        computed.append(rows.size)
        return run(self, stage, windows, rows, *others, **options)

    pipeline(image, nodata=0, dtype=dtype, bands=3, workers=1)
    monkeypatch.setattr(Processor, "run", counting)
    assert_same_bits(pipeline(image, nodata=0, dtype=dtype, bands=3, workers=1), expected)
    assert computed == [20, period, 20]


def test_a_result_too_large_to_keep_is_spilled(tmp_path):
    x = np.random.default_rng(0).random((2, 16, 500, 400), np.float32)
    pipeline = hb.Pipeline([*models.chain(np.random.default_rng(0), 2, 16), "standardize", "relu"])
    np.save(tmp_path / "in.npy", x)
    assert hb.plan(x, pipeline, memory="24MiB", workers=1).kept_memory < x.nbytes
    hb.run(tmp_path / "in.npy", tmp_path / "out.npy", pipeline, memory="24MiB", workers=1)
    assert_same_bits(np.load(tmp_path / "out.npy"), pipeline(x))
    assert sorted(file.name for file in tmp_path.iterdir()) == ["in.npy", "out.npy"]


def test_a_statistic_finishes_its_frames_in_turn():
    frames = np.broadcast_to(np.float32(0), (200, 256, 256))
    options = {"axes": "NYX", "workers": 1, "bands": 8, "memory": "16MiB"}
    plan = hb.plan(frames, ["standardize:percentiles=[1,99]"], **options)
    leases = Leases(plan, plan.phases[0])
    starts = [strip.box.frames.start for strip in iter(lambda: leases.take(0), None)]
    assert starts == sorted(starts)
    assert len(starts) == 8 * len(set(starts)) > 8


def test_margins_far_wider_than_the_image_are_in_the_plan():
    image, pipeline = np.zeros((600, 100), np.float32), hb.Pipeline(["box:size=[150,8000]"])
    arena.reserve(0)
    pipeline(image, workers=1)
    assert 8 << 20 < arena.size <= hb.plan(image, pipeline, workers=1).peak_memory
