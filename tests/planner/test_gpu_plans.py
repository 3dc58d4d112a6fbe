"""Plans for a GPU, which need none."""

import itertools
import re
from functools import partial

import numpy as np
import pytest

import haloband as hb
from haloband.planner.gpu.memory import lay_out, tensor_bytes
from haloband.planner.gpu.schedule import schedule
from tests import models
from tests.networks import test_graphs as graphs


def blank(*shape):
    return np.broadcast_to(np.float32(0), shape)


def scheduled(steps, *shape, **options):
    stage = hb.plan(blank(*shape), steps, device="cuda", **options).stages[-1]
    return schedule(stage, (), converts=False)


@pytest.mark.parametrize(
    ("steps", "options", "launches"),
    [
        (["sobel", "scale:factor=2", "clip:max=9"], {}, 1),
        (["unsharp:sigma=3"], {}, 1),
        (["gaussian:sigma=2"], {"nodata": 0}, 1),
        (["gaussian:sigma=10"], {}, 2),
        (["laplace", "laplace"], {}, 2),
        (["disk:radius=20", "abs"], {}, 1),
    ],
)
def test_pointwise_steps_and_short_passes_share_a_launch(steps, options, launches):
    assert len(scheduled(steps, 500, 500, **options).launches) == launches


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_plain_network_is_a_launch_a_layer_and_two_tensors(precision):
    steps = models.chain(np.random.default_rng(0), 5, 32)
    planned = scheduled(steps, 1, 32, 64, 64, precision=precision)
    assert len(planned.launches) == 5
    assert {dtype.name for dtype in planned.types.values()} == {precision}
    assert (
        lay_out(planned, 1, lambda node: node.size).size
        == 2 * 32 * 64 * 64 * np.dtype(precision).itemsize
    )


@pytest.mark.parametrize("graph", graphs.GRAPHS)
def test_no_launch_writes_over_a_tensor_that_is_still_to_be_read(graph, tmp_path):
    planned = scheduled(graphs.built(graph, tmp_path)[1], 1, 3, 40, 56)
    arena, launches = lay_out(planned, 1, lambda node: node.size), planned.launches

    def bytes_of(node):
        size = tensor_bytes((node.channels, *node.size), planned.types[node].itemsize)
        return arena.offsets[node], arena.offsets[node] + size

    for number, launch in enumerate(launches):
        made = {earlier.target for earlier in launches[:number]}
        assert launch.reads <= made | set(planned.stage.inputs)
        needed = made & set(itertools.chain(*(later.reads for later in launches[number:])))
        for other in needed - {launch.target} if launch.target in planned.types else ():
            (start, stop), (other_start, other_stop) = bytes_of(launch.target), bytes_of(other)
            assert stop <= other_start or other_stop <= start


def test_an_image_far_larger_than_any_card_fits_the_default_budget():
    steps = models.chain(np.random.default_rng(0), 8, 64)
    plan = hb.plan(blank(1, 64, 200_000, 300_000), steps, device="cuda")
    assert 0 < plan.device_memory <= 2 << 30
    assert plan.to_dict()["device_memory"] == plan.device_memory


@pytest.mark.parametrize(
    ("shape", "options", "cause"),
    [
        (
            (9000, 9000),
            {"device_memory": "4MiB"},
            r"needs .*MiB on a GPU and device_memory allows 4MiB",
        ),
        ((9, 2**28), {}, "set device to cpu"),
    ],
)
def test_what_cannot_fit_is_refused(shape, options, cause):
    step = {"op": "correlate", "kernel": np.random.default_rng(0).random((101, 101))}
    with pytest.raises(hb.RefusedError, match=cause):
        hb.plan(blank(*shape), [step], device="cuda", **options)


@pytest.mark.parametrize(
    ("steps", "options", "conveyed"),
    [
        (["gaussian:sigma=2"], {}, True),
        (["disk:radius=20"], {}, True),
        (["disk:radius=60"], {}, False),
        (["standardize"], {}, False),
        (["laplace"], {"bands": 5000}, False),
        (["gaussian:sigma=10,mode=wrap"], {"workers": 8, "device_memory": "40MiB"}, False),
    ],
)
def test_which_jobs_a_conveyor_takes(steps, options, conveyed):
    assert hb.plan(blank(9000, 9000), steps, device="cuda", **options).conveyed == conveyed


def test_many_threads_count_percentiles_in_little_memory():
    steps, options = ["standardize:percentiles=[2,98]"], {"workers": 16, "device_memory": "16MiB"}
    assert hb.plan(blank(8192, 8192), steps, device="cuda", **options).device_memory <= 16 << 20


@pytest.mark.parametrize("option", ["memory", "device_memory"])
def test_the_figure_in_a_refusal_is_enough(option):
    for side in range(1000, 1010):
        plan = partial(hb.plan, blank(side, side), ["disk:radius=60"], device="cuda")
        with pytest.raises(hb.RefusedError) as refusal:
            plan(**{option: "1MiB"})
        assert plan(**{option: re.search(r"needs (\S+)", str(refusal.value))[1]}).shape == (
            side,
            side,
        )


def test_what_a_stage_on_demand_reads_is_kept_until_its_reader_runs(tmp_path):
    net = models.Net(1, 16, "h", "w", opset=19)

    def gated(x):
        x = net.conv(x, 16, 16)
        return net.Mul(x, net.Sigmoid(net.GlobalAveragePool(x)))

    pooled = net.MaxPool(gated("x"), kernel_shape=[3, 3], pads=[1] * 4)
    wrapped = net.conv(net.Pad(pooled, [0, 0, 1, 1] * 2, mode="wrap"), 16, 16, pads=[0] * 4)
    pipeline = models.pipeline(net.model(net.Add(wrapped, gated(gated("x")))), tmp_path)
    x = blank(1, 16, 32, 32)
    assert hb.plan(x, pipeline, device="cuda", workers=1).kept_memory >= 3 * x.nbytes
