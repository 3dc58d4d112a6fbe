"""Filters beside SciPy, and inputs on which comparable tools have failed."""

import numpy as np
import pytest
from scipy import ndimage, signal

import haloband as hb
from tests import reference
from tests.reference import assert_accurate, assert_same_bits

MODES = reference.MODES[:5]


def noise(*shape, dtype=np.float32):
    return np.random.default_rng(shape).random(shape).astype(dtype)


def banded(function, *arguments, **options):
    """The result, once it has had the same bits for several band counts."""
    whole = function(*arguments, bands=1, **options)
    for bands in (2, 7):
        assert_same_bits(function(*arguments, bands=bands, **options), whole)
    return whole


def step(text, image, **options):
    return banded(hb.Pipeline([text]), image, **options)


KERNELS = {
    "stencil": noise(5, 5),
    "separable": np.outer(noise(15), noise(13)),
    "low rank": 1 + np.outer(noise(9, dtype=float), noise(9, dtype=float)),
    "box": np.ones((31, 41)),
    "fourier": noise(63, 63),
    "low and wide": noise(9, 63),
    "ring": 1.0 * (np.abs(np.hypot(*np.mgrid[-14:15, -14:15]) - 12) < 2),
    "signed": noise(25, 19) - 0.5,
}
every_algorithm = pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("shape", "origin"), [((4, 4), 0), ((19, 4), (-9, 1)), ((3, 5), (1, -2))])
@pytest.mark.parametrize("name", ["correlate", "convolve"])
def test_origins_are_scipys(name, shape, origin, mode):
    image, kernel, arguments = (
        noise(40, 50),
        noise(*shape),
        {"mode": mode, "cval": 2, "origin": origin},
    )
    expected = getattr(ndimage, name)(image.astype(float), kernel, **arguments)
    assert_accurate(getattr(hb, name)(image, kernel, **arguments), expected)


@pytest.mark.parametrize("mode", MODES)
@every_algorithm
def test_every_algorithm_matches_scipy(kernel, mode):
    image = noise(150, 420)
    expected = ndimage.correlate(image.astype(float), kernel, mode=mode, cval=0.5)
    result = banded(hb.correlate, image, kernel, mode=mode, cval=0.5)
    assert_accurate(result, expected, np.full(image.shape, np.abs(kernel).sum() / 2))


@pytest.mark.parametrize(
    ("sigma", "order"), [(0.8, 0), (5, 0), ((0, 2), 0), ((1, 3), (1, 2)), (2, (0, 3)), (90, 0)]
)
def test_gaussians(sigma, order):
    image = noise(70, 300)
    expected = ndimage.gaussian_filter(image.astype(float), sigma, order)
    assert_accurate(banded(hb.gaussian_filter, image, sigma, order=order), expected, image / 4)


@pytest.mark.parametrize("size", [1, 2, 7, (19, 4), (1, 40), (40, 1), 64, 101, 700, (1999, 1997)])
def test_boxes(size):
    image = noise(90, 300, 3)
    expected = ndimage.uniform_filter(image.astype(float), size, axes=(0, 1))
    assert_accurate(banded(hb.uniform_filter, image, size), expected)


def test_the_other_filters():
    image = noise(60, 300)
    wide = image.astype(float)
    x, y = ndimage.sobel(wide, 1), ndimage.sobel(wide, 0)
    disk = np.hypot(*np.mgrid[-3:4, -3:4]) <= 3.2
    for text, expected in {
        "sobel:axis=x": x,
        "sobel:axis=y": y,
        "sobel": np.hypot(x, y),
        "laplace": ndimage.laplace(wide),
        "disk:radius=3.2": ndimage.correlate(wide, disk / disk.sum()),
        "unsharp:sigma=2,amount=1.5": wide + 1.5 * (wide - ndimage.gaussian_filter(wide, 2)),
        "unsharp:sigma=1,mode=valid": (2 * wide - ndimage.gaussian_filter(wide, 1))[4:-4, 4:-4],
        "correlate:kernel=[[1,2,1]],normalize=true": ndimage.correlate(wide, [[0.25, 0.5, 0.25]]),
    }.items():
        assert_accurate(step(text, image), expected)


def test_pointwise_steps():
    image = (noise(9, 37, 3) - 0.5) * 40
    image[0, 0], image[0, 1] = (np.nan, np.inf, -np.inf), (200, -200, 0)
    wide = image.astype(float)
    for text, expected in {
        "scale:factor=[1,2,3],offset=-1": wide * [1, 2, 3] - 1,
        "clip:min=-2,max=5": wide.clip(-2, 5),
        "abs": np.abs(wide),
        "relu": np.maximum(wide, 0),
        "sigmoid": 1 / (1 + np.exp(-wide)),
        "threshold:value=3": wide > 3,
    }.items():
        np.testing.assert_allclose(step(text, image), expected, 2e-6, 1e-37, err_msg=text)
    assert step("threshold:value=3", image).dtype == np.uint8


@pytest.mark.parametrize("mode", MODES)
def test_a_kernel_larger_than_the_image_repeats_its_extension(mode):
    image, kernel = noise(10, 3), noise(10, 10)
    assert_accurate(
        banded(hb.correlate, image, kernel, mode=mode), reference.correlate(image, kernel, mode)
    )


@pytest.mark.parametrize("mode", MODES)
def test_a_chain_equals_one_filter_after_the_other(mode):
    image, steps = noise(16, 16), [f"gaussian:sigma=1,mode={mode}", f"sobel:mode={mode},cval=1"]
    first, second = (hb.Pipeline([text]) for text in steps)
    assert_same_bits(hb.Pipeline(steps)(image, bands=4), second(first(image)))


def test_sobel_of_bytes_does_not_wrap_around():
    edge = np.array([[0, 0, 255, 255, 0, 0]] * 7, np.uint8)
    assert step("sobel:axis=x", edge)[3].tolist() == [0, 1020, 1020, -1020, -1020, 0]


def test_a_mean_of_ones_is_one():
    assert (hb.uniform_filter(np.ones((20, 20), np.uint8), 7, dtype="same") == 1).all()


def test_a_small_slope_on_a_large_offset():
    ramp = np.tile(np.arange(30, dtype=np.int32), (9, 1)) + 10**8
    assert (step("sobel", ramp)[:, 1:-1] == 8).all()


@pytest.mark.parametrize("scale", [1e-30, 1e25])
def test_a_magnitude_neither_vanishes_nor_overflows(scale):
    image = noise(20, 20)
    assert_accurate(
        step("sobel", image * np.float32(scale)).astype(float) / scale, step("sobel", image)
    )


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@every_algorithm
def test_what_is_not_finite_stays_within_reach(kernel, value):
    image = noise(200, 330)
    image[70, 150] = image[199, 3] = image[150:154, 300:305] = value
    expected = reference.correlate(image, kernel)
    result = banded(hb.correlate, image, kernel)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(np.isfinite(result), finite)
    assert_accurate(
        result[finite], expected[finite], np.full(finite.sum(), np.abs(kernel).sum() / 2)
    )
    if kernel is not KERNELS["low rank"]:
        np.testing.assert_array_equal(result[~finite], expected[~finite])


@pytest.mark.parametrize("star", [1e4, 1e9, 3e30])
@every_algorithm
def test_the_sky_beyond_a_stars_reach_is_right(kernel, star):
    image = 1 + noise(200, 330)
    image[70, 150] = star
    expected, scale = (reference.correlate(image, k) for k in (kernel, np.abs(kernel)))
    assert (np.abs(banded(hb.correlate, image, kernel) - expected) <= 2e-4 * scale).all()


@every_algorithm
def test_zeros_wider_than_the_kernel_stay_zero(kernel):
    image = noise(200, 330) * 1000
    image[40:140, 100:220] = 0
    assert not banded(hb.correlate, image, kernel)[75:105, 135:185].any()


@pytest.mark.parametrize("fill_holes", [False, True])
@every_algorithm
def test_missing_samples_in_every_algorithm(kernel, fill_holes):
    image = noise(260, 330) + 5
    image[20:100, 100:200] = image[130, 20] = np.nan
    expected = reference.correlate_with_holes(image, kernel, fill_holes=fill_holes)
    marked = np.nan_to_num(image, nan=-9999)
    result = banded(hb.correlate, marked, kernel, nodata=-9999, fill_holes=fill_holes)
    assert_accurate(result, expected, np.full(image.shape, 5 * np.abs(kernel).sum()))
    assert np.isnan(result[60, 150])


def test_holes_change_nothing_beyond_their_reach():
    image = noise(300, 400)
    plain = hb.gaussian_filter(image, 2)
    image[150, 200] = np.nan
    result = banded(hb.gaussian_filter, image, 2, nodata=np.nan)
    result[142:159, 192:209] = plain[142:159, 192:209]
    assert_same_bits(result, plain)


def test_a_valid_result_never_equals_the_marker():
    image = np.array([[0, 1, 1, 1, -1, -1, -1, 1]] * 7, np.int16)
    result = step("box:size=[1,2]", image, nodata=0, dtype="same")
    assert result[0].tolist() == [0, 1, 1, 1, 1, -1, -1, 1]


def test_class_zero_stays_valid_under_nodata_zero():
    image = np.array([[0, 3, 9]] * 7, np.uint8)
    assert step("threshold:value=5", image, nodata=0)[0].tolist() == [255, 0, 1]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_kernel_over_a_thousand_samples_wide(dtype):
    image, kernel = noise(300, 1500, dtype=dtype), noise(40, 1101)
    wide = reference.padded(image.astype(float), reference.margins(kernel.shape), "reflect")
    expected = signal.fftconvolve(wide, kernel[::-1, ::-1].astype(float), "valid")
    tolerance = 5e-6 if dtype is np.float32 else 1e-13
    assert_accurate(
        banded(hb.correlate, image, kernel, memory="128MiB"), expected, tolerance=tolerance
    )


@pytest.mark.parametrize("text", ["gaussian:sigma=3", "box:size=25,mode=wrap", "disk:radius=9"])
def test_column_blocks_and_streamed_stores_change_no_bit(text):
    image, pipeline = noise(130, 30011), hb.Pipeline([text])
    assert_same_bits(pipeline(image, bands=1), pipeline(image, bands=9, memory="24MiB"))
    assert_accurate(pipeline(image)[:, 20000:20100], pipeline(image[:, 19900:20200])[:, 100:200])


@pytest.mark.parametrize("size", [(1, 1999), (1999, 1)])
def test_long_sums_feel_nothing_from_afar(size, device):
    assert ("box sum" if device == "cpu" else "stencil") in str(
        hb.plan(noise(9, 9), [{"op": "box", "size": size}])
    )
    image = np.ones([6000 if n > 1 else 20 for n in size], np.float32)
    image[3, 3], image[-1, -1] = 1e9, np.nan
    expected = ndimage.correlate1d(image.astype(float), np.full(1999, 1 / 1999), np.argmax(size))
    np.testing.assert_allclose(banded(hb.uniform_filter, image, size), expected, 2e-6)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shape", [(1, 301), (301, 1), (1, 1)])
@every_algorithm
def test_one_row_or_column(kernel, shape, mode):
    image = noise(*shape)
    expected = reference.correlate(image[None, None], kernel, mode=mode, cval=0.5)[0, 0]
    result = hb.correlate(image, kernel, mode=mode, cval=0.5)
    assert_accurate(result, expected, np.full(shape, np.abs(kernel).sum() / 2))


def test_weights_that_cancel_still_spread_nan_along_one_row():
    row = np.array([[1, 2, np.nan, 4, 5]], np.float32)
    assert np.isnan(hb.Pipeline(["sobel:axis=y"])(row)).tolist() == [[0, 1, 1, 1, 0]]


@pytest.mark.parametrize("text", ["abs", "gaussian:sigma=1,mode=wrap", "box:size=9", "standardize"])
@pytest.mark.parametrize(("shape", "dtype"), [((77, 203), "f4"), ((77, 203, 3), "u1")])
def test_fortran_order_changes_no_bit(text, shape, dtype):
    image = (noise(*shape) * 255).astype(dtype)
    assert_same_bits(step(text, np.asfortranarray(image)), step(text, image))


def test_a_repeated_call_reads_and_fills_the_arrays_that_it_is_given():
    pipeline, images = hb.Pipeline(["gaussian:sigma=1"]), noise(3, 60, 140)
    for view in (np.s_[:, :70], np.s_[:, ::2], np.s_[::-1, 70:]):
        outs = np.zeros((3, 60, 75), np.float32)
        for image, out in zip(images, outs, strict=True):
            pipeline(image[view], out=out[:, 2:72], workers=2)
        expected = ndimage.gaussian_filter(images[:, *view].astype(float), 1, axes=(1, 2))
        assert_accurate(outs, np.pad(expected, [(0, 0), (0, 0), (2, 3)]))


@pytest.mark.parametrize("size", [3, 9, (1, 30), (1, 171), (201, 3)])
def test_a_box_of_huge_samples_is_finite(size):
    image = np.ones((40, 60), np.float32)
    image[10:12, 10:12] = np.finfo("f4").min
    kernel = np.full(np.broadcast_to(size, 2), 1 / np.prod(np.broadcast_to(size, 2)))
    expected = ndimage.correlate(image.astype(float), kernel)
    np.testing.assert_allclose(hb.uniform_filter(image, size), expected, 1e-6)
