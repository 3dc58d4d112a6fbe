"""What needs a real GPU: its arrays, its memory and its tuning."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import haloband as hb
from haloband.workers.gpu import kernels, program, tuning
from haloband.workers.gpu.lanes import Lane
from haloband.workers.gpu.runtime import INTERPRETED, is_pinned
from tests import cases, manual, models
from tests.networks import test_graphs as graphs
from tests.reference import assert_same_bits

pytestmark = pytest.mark.skipif(INTERPRETED, reason="the interpreter has no memory of its own")


def noise(*shape):
    return np.random.default_rng(shape).random(shape, np.float32)


def on_card(array):
    return torch.from_numpy(array).cuda()


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("make", [cases.filter_case, cases.conv_case])
def test_tensors_give_the_bits_of_host_arrays(make, seed):
    case = make(seed)
    there = case._replace(image=on_card(case.image))
    for bands in case.band_counts()[:3]:
        result = there.run(bands=bands)
        assert result.is_cuda
        assert_same_bits(result.cpu().numpy(), case.run())


@pytest.mark.parametrize("dtype", ["bool", "u2", "u8", "f2", "c8"])
def test_tensors_of_every_kind(dtype):
    image, pipeline = (
        (noise(2, 30, 41) * 2).astype(int).astype(dtype),
        hb.Pipeline(["box:size=3,mode=wrap"]),
    )
    options = {"axes": "CYX", "dtype": "same", "bands": 3}
    assert_same_bits(pipeline(on_card(image), **options).cpu().numpy(), pipeline(image, **options))


def test_other_libraries_get_their_own_arrays_back():
    cupy, image, kernel = pytest.importorskip("cupy"), noise(50, 300), noise(3, 5)
    result = hb.correlate(cupy.asarray(image)[::-1, ::2], cupy.asarray(kernel))
    assert isinstance(result, cupy.ndarray)
    assert_same_bits(result.get(), hb.correlate(image[::-1, ::2], kernel))
    out = cupy.zeros((300, 50), np.uint8).T
    assert hb.correlate(cupy.asarray(image), kernel, out=out) is out
    assert_same_bits(out.get(), hb.correlate(image, kernel, dtype="uint8"))


def test_jax_arrays(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax, image = pytest.importorskip("jax"), noise(50, 300)
    there = jax.numpy.asarray(image)
    result = hb.gaussian_filter(there, 1)
    assert isinstance(result, jax.Array)
    assert result.device == there.device
    assert_same_bits(np.asarray(result), hb.gaussian_filter(image, 1))
    with pytest.raises(hb.RefusedError, match="cannot be changed"):
        hb.gaussian_filter(there, 1, out=there + 0)


def test_a_modules_own_weights_and_layout():
    layer = torch.nn.Conv2d(32, 16, 3).cuda()
    x = on_card(noise(2, 32, 20, 70)).contiguous(memory_format=torch.channels_last).requires_grad_()
    result = hb.conv2d(x, layer.weight, layer.bias)
    assert result.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(result.double(), layer.double()(x.double()), rtol=0, atol=1e-6)


@pytest.mark.parametrize("graph", [graphs.squeeze_and_excite, graphs.style_transfer])
@pytest.mark.parametrize("mode", ["reflect", "wrap"])
def test_pixels_never_visit_the_host(graph, mode, tmp_path, monkeypatch):
    model = graphs.built(graph, tmp_path)[1].steps
    pipeline = hb.Pipeline([f"laplace:mode={mode}", *model, "standardize:percentiles=[1,99]"])
    x, crossed, copy, fetch = noise(1, 3, 512, 512), [], Lane._move, torch.Tensor.cpu
    expected, there = pipeline(x), on_card(x)

    def noting(lane, lines, *others, **how):
        crossed.append(lines.array.nbytes)
        copy(lane, lines, *others, **how)

    monkeypatch.setattr(Lane, "_move", noting)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda it: crossed.append(it.nbytes) or fetch(it))
    result = pipeline(there, bands=2)
    assert 0 < max(crossed) < x.nbytes / 20
    assert_same_bits(result.cpu().numpy(), expected)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (lambda x: {"device": "cpu"}, "set device to cuda"),
        (lambda x: {"cluster": "local"}, "leave cluster out"),
        (lambda x: {"out": x}, "overlaps"),
        (lambda x: {"out": x.clone().requires_grad_()}, "requires grad"),
        (lambda x: {"out": np.zeros((9, 9), "f4")}, "out is not"),
        (lambda x: {"out": x[:5].clone()}, r"shape \(9, 9\)"),
    ],
)
def test_refusals(options, cause):
    x = on_card(noise(9, 9))
    with pytest.raises(hb.RefusedError, match=cause):
        hb.uniform_filter(x, 3, **options(x))


def test_a_tensor_past_two_billion_samples():
    image = torch.randint(256, (2**16 + 9, 2**15), dtype=torch.uint8, device="cuda")
    for bands in (1, 3):
        result = hb.correlate(image, [[0, 0, 1], [0, 0, 0], [0, 0, 0]], dtype="same", bands=bands)
        assert torch.equal(result[1:, :-1], image[:-1, 1:])


@pytest.mark.parametrize(
    "steps",
    [
        ["gaussian:sigma=10"],
        ["sobel", "gaussian:sigma=6,mode=wrap"],
        [{"op": "correlate", "kernel": noise(41, 41)}],
        [{"op": "correlate", "kernel": noise(101, 101)}],
        [
            {"op": "conv2d", "weight": noise(32, 1, 3, 3)},
            *models.chain(np.random.default_rng(0), 2, 32),
            "argmax",
        ],
    ],
)
def test_an_image_larger_than_its_budget(steps):
    image, pipeline, budget = noise(9000, 9000), hb.Pipeline(steps), 300 << 20
    image[500:700, 500:700] = 0
    options = {"device_memory": budget, "workers": 2}
    assert hb.plan(image, pipeline, **options).device_memory <= budget
    idle = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    result = pipeline(image, **options)
    assert torch.cuda.max_memory_allocated() - idle <= budget
    assert np.array_equal(result, pipeline(on_card(image)).cpu().numpy())


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_no_tile_changes_a_bit_and_choices_are_kept(precision, tmp_path, monkeypatch):
    layers = [(3, 32, 3), (32, 64, 3), (64, 128, 3), (128, 24, 1)]
    steps = [{"op": "conv2d", "weight": noise(n, c, k, k) - 0.5} for c, n, k in layers]
    steps, x = ["gaussian:sigma=1", *steps, "max_pool:kernel_size=2"], on_card(noise(1, 3, 75, 300))
    x[..., 20:50, 100:200] *= 1e-9
    monkeypatch.setattr(tuning, "folder", lambda name: tmp_path)
    monkeypatch.setattr(program, "WORTH_TUNING", 0)
    expected = hb.Pipeline(steps)(x, precision=precision)
    records = list(tmp_path.iterdir())
    assert len(records) >= len(steps)
    for number in range(5):
        for record in records:
            record.write_text(str(number))
        assert torch.equal(hb.Pipeline(steps)(x, precision=precision), expected)
        assert {record.read_text() for record in records} == {str(number)}


@pytest.mark.parametrize("shape", [(1500, 1600), (1500, 1601), (900, 800, 3)])
def test_pinned_arrays(shape):
    image = noise(*shape)
    source, out = (torch.from_numpy(each).pin_memory().numpy() for each in (image, image * 0))
    assert [*map(is_pinned, (source, out[5:9], image))] == [True, True, False]
    for steps in (["gaussian:sigma=1"], ["standardize"]):
        pipeline = hb.Pipeline(steps)
        expected = pipeline(image, bands=2)
        assert_same_bits(pipeline(source, out=out, bands=2), expected)


def test_out_may_lie_between_the_inputs_rows_and_autograd_sees_it_change():
    both, weight = on_card(noise(9, 16)), torch.ones(8, device="cuda", requires_grad=True)
    source, out = both[:, :8], both[:, 8:]
    loss = (weight * out).sum()
    assert torch.equal(
        hb.uniform_filter(source, 3, out=out), hb.uniform_filter(source, 3, dtype=torch.float32)
    )
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_wrapped_tensor_stays_in_its_budget():
    image, budget = on_card(noise(4000, 4000)), 8 << 20
    out = torch.empty_like(image)
    idle = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    hb.uniform_filter(image, 3, mode="wrap", bands=2, device_memory=budget, out=out)
    assert torch.cuda.max_memory_allocated() - idle <= budget


@pytest.mark.parametrize(
    ("shape", "most"),
    [
        ((40, 3, 700, 700), 200 << 20),
        ((3000, 64, 8, 8), 4 << 20),
        ((3000, 64, 8, 8), 200 << 20),
        ((1, 1, 5000, 5000), 50 << 20),
    ],
)
@pytest.mark.parametrize("step", ["standardize", "standardize:percentiles=[1,99]"])
def test_statistics_of_a_tensor_stay_in_their_budget(step, shape, most):
    image, pipeline = on_card(noise(*shape)), hb.Pipeline([step])
    options = {"axes": "NCYX", "device_memory": most, "bands": 4}
    budget = hb.plan(image, pipeline, **options).device_memory
    out = torch.empty_like(image)
    idle = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    pipeline(image, out=out, **options)
    assert torch.cuda.max_memory_allocated() - idle <= budget <= most
    assert_same_bits(out.cpu().numpy(), pipeline(noise(*shape), axes="NCYX"))


def test_a_launch_that_fails_ends_its_job_alone(monkeypatch):
    image, load = noise(2000, 2000), kernels.kernel
    with monkeypatch.context() as patch:
        patch.setattr(kernels, "kernel", lambda *given: load(*given)._replace(threads=1 << 20))
        for array in (image, on_card(image)):
            with pytest.raises(hb.JobError, match="the GPU failed"):
                hb.Pipeline(["abs"])(array)
    assert_same_bits(hb.Pipeline(["abs"])(image), image)


def test_a_new_thread_may_make_the_first_call():
    image = on_card(noise(50, 70))
    expected = hb.gaussian_filter(image, 1)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(hb.gaussian_filter, image, 1).result()
    assert torch.equal(result, expected)


def test_jobs_on_several_threads_and_in_inference_mode():
    x, steps = noise(1, 16, 300, 300), models.chain(np.random.default_rng(0), 3, 16)
    with torch.inference_mode():
        expected = hb.Pipeline(steps)(x)
    with ThreadPoolExecutor(6) as pool:
        for result in pool.map(lambda bands: hb.Pipeline(steps)(x, bands=bands), range(1, 13)):
            assert_same_bits(result, expected)


def test_the_manuals_example_runs():
    assert sum(map(manual.run_python, manual.blocks("docs/gpu.md", "python")))
