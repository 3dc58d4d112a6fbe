"""Every type and layout of input and result."""

import tracemalloc

import numpy as np
import pytest

import haloband as hb
from tests import reference
from tests.reference import assert_accurate, assert_same_bits

KERNEL = np.array([[1, -2, 0.5], [3, 1, -1], [0.25, 2, 1]])
RESULTS = {
    "float32": ["bool", "u1", "i1", "u2", ">i2", "f2", ">f4"],
    "float64": ["i4", ">u4", "i8", "u8", "f8", ">f8"],
    "complex64": ["c8"],
    "complex128": [">c16"],
}


def samples(dtype, *shape):
    random = np.random.default_rng(0)
    values = random.integers(0 if np.dtype(dtype).kind in "bu" else -100, 100, shape)
    return (values + 1j * values[::-1] if np.dtype(dtype).kind == "c" else values).astype(dtype)


@pytest.mark.parametrize(("result", "source"), [(r, s) for r in RESULTS for s in RESULTS[r]])
def test_input_types(source, result):
    image = samples(source, 12, 203)
    filtered = hb.correlate(image, KERNEL, mode="constant", cval=3)
    assert filtered.dtype == result
    np.testing.assert_array_equal(filtered, reference.correlate(image, KERNEL, "constant", 3))


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "i8", "u8"])
@pytest.mark.parametrize("source", ["f4", "f8"])
def test_integers_round_to_nearest_and_saturate(source, dtype):
    values = np.array([[-1e30, -1.5, -0.4, 0.5, 1.5, 2.5, 99.6, 1e30, np.inf, np.nan] * 4], source)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    expected = [low, max(low, -2), 0, 0, 2, 2, 100, high, high, 0] * 4
    assert hb.Pipeline([])(values, dtype=dtype)[0].tolist() == expected


def test_float64_filters_in_float64():
    image = np.random.default_rng(0).random((30, 40), np.float32)
    result = hb.correlate(image, KERNEL / 3, dtype="float64")
    assert_accurate(result, reference.correlate(image, KERNEL / 3), tolerance=1e-15)


@pytest.mark.parametrize("axes", ["CYX", "YXC"])
def test_complex_channels(axes):
    planar = samples("c8", 3, 20, 30)
    image = np.ascontiguousarray(planar.transpose(["CYX".index(name) for name in axes]))
    steps = [{"op": "correlate", "kernel": KERNEL}, "scale:factor=2,offset=1"]
    expected = (2 * reference.correlate(planar, KERNEL) + 1).transpose(
        ["CYX".index(name) for name in axes]
    )
    np.testing.assert_array_equal(hb.Pipeline(steps)(image, axes=axes, bands=2), expected)
    assert_accurate(hb.Pipeline([*steps, "abs"])(image, axes=axes), np.abs(expected))


LAYOUTS = {
    "fortran": np.asfortranarray,
    "every other": lambda a: np.repeat(np.repeat(a, 2, 0), 2, 1)[::2, ::2],
    "reversed": lambda a: a[::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1],
    "fewer channels": lambda a: np.concatenate([a, a], 2)[..., : a.shape[2]],
    "planes": lambda a: a.transpose(2, 0, 1).copy().transpose(1, 2, 0),
    "unaligned": lambda a: np.frombuffer(bytearray(1) + a.tobytes(), a.dtype, offset=1).reshape(
        a.shape
    ),
}


@pytest.mark.parametrize("channels", [1, 3, 19])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layout_changes_no_bit(layout, channels):
    image, pipeline = samples("f4", 21, 187, channels), hb.Pipeline(["unsharp:sigma=1"])
    expected, out = pipeline(image, axes="YXC"), layout(np.zeros_like(image))
    assert pipeline(layout(image), axes="YXC", out=out, bands=2) is out
    assert_same_bits(out, expected)


@pytest.mark.parametrize("axes", ["TCZYX", "XY", "YCX", "XTYC"])
def test_any_order_of_axes(axes):
    image = samples("u1", *({"Y": 11, "X": 13}.get(name, 2 + at) for at, name in enumerate(axes)))
    plane = [axes.index("Y"), axes.index("X")]
    expected = np.moveaxis(
        reference.correlate(np.moveaxis(image, plane, [-2, -1]), KERNEL), [-2, -1], plane
    )
    np.testing.assert_array_equal(hb.correlate(image, KERNEL, axes=axes), expected)


def test_a_read_only_map_is_converted_without_a_copy(tmp_path, device):
    np.save(tmp_path / "image.npy", samples(">i2", 3000, 3000))
    image, out = (
        np.load(tmp_path / "image.npy", mmap_mode="r").T,
        np.empty((3000, 3000), np.float32),
    )
    # Swapped bytes go to a GPU a strip at a time, so there the budget is what bounds the copy.
    options = {"memory": "8MiB", "workers": 1} if device == "cuda" else {}
    hb.correlate(image[:300], KERNEL, **options)
    tracemalloc.start()
    hb.correlate(image, KERNEL, out=out, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < image.nbytes / 4
    np.testing.assert_array_equal(out[-50:], reference.correlate(image[-51:], KERNEL)[1:])


def test_past_two_billion_samples():
    rows = 2**16 + 9
    column = np.arange(rows + 2**15) % 251
    image = np.lib.stride_tricks.sliding_window_view(column.astype(np.uint8), 2**15)[:rows]
    result = hb.correlate(image, [[1], [0], [0]], dtype="same")
    assert result.size > 2**31
    np.testing.assert_array_equal(result[-5:], image[-6:-1])


@pytest.mark.parametrize("step", ["abs", "box:size=7", "gaussian:sigma=1"])
@pytest.mark.parametrize("width", [3, 11, 37, 205])
def test_each_clipped_sample_is_counted_once(step, width, tmp_path):
    np.save(tmp_path / "in.npy", np.full((9, width), 300, np.float32))
    assert (
        hb.run(tmp_path / "in.npy", tmp_path / "out.npy", [step], dtype="uint8").clipped
        == 9 * width
    )
