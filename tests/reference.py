"""The plain float64 meaning of every operation: explicit padding, then a valid correlation."""

import math

import numpy as np

NUMPY_MODES = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap"}
TORCH_MODES = {"zeros": "constant", "reflect": "mirror", "replicate": "nearest", "circular": "wrap"}
MODES = ["reflect", "mirror", "nearest", "wrap", "constant", "valid"]
ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "leaky_relu": lambda x: np.where(x < 0, 0.01 * x, x),
    "sigmoid": lambda x: 0.5 + 0.5 * np.tanh(x / 2),
    "tanh": np.tanh,
    "silu": lambda x: x * (0.5 + 0.5 * np.tanh(x / 2)),
    "gelu": lambda x: x * 0.5 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
}


def widened(array):
    return np.asarray(array).astype(np.result_type(array, np.float64))


def padded(image, margins, mode, cval=0.0):
    """Pads the last two axes."""
    widths = [(0, 0)] * (image.ndim - 2) + list(margins)
    if mode == "valid":
        return image
    if mode == "constant":
        return np.pad(image, widths, constant_values=cval)
    return np.pad(image, widths, NUMPY_MODES[mode])


def margins(shape, origin=(0, 0)):
    return [(n // 2 + o, n - 1 - n // 2 - o) for n, o in zip(shape, origin, strict=True)]


def correlate(image, kernel, mode="reflect", cval=0.0, origin=(0, 0)):
    """Over the last two axes. A zero tap reads nothing."""
    kernel = np.asarray(kernel, float)
    wide = padded(widened(image), margins(kernel.shape, origin), mode, cval)
    height, width = (n - k + 1 for n, k in zip(wide.shape[-2:], kernel.shape, strict=True))
    total = np.zeros((*wide.shape[:-2], height, width), wide.dtype)
    with np.errstate(invalid="ignore"):
        for y, x in np.argwhere(kernel):
            total += kernel[y, x] * wide[..., y : y + height, x : x + width]
    return total


def correlate_with_holes(image, kernel, mode="reflect", cval=0.0, fill_holes=False):
    """NaN is a missing sample."""
    kernel, holes = np.asarray(kernel, float), np.isnan(image)
    if kernel.min() < 0:
        return correlate(image, kernel, mode, cval)
    sums = correlate(np.where(holes, 0, image), kernel, mode, cval)
    weight = correlate(~holes, kernel, mode, 1.0)
    result = sums * kernel.sum() / np.where(weight == 0, np.nan, weight)
    if mode == "valid":
        (top, _), (left, _) = margins(kernel.shape)
        holes = holes[..., top : top + result.shape[-2], left : left + result.shape[-1]]
    return result if fill_holes else np.where(holes, np.nan, result)


def conv2d(
    x,
    weight,
    bias=None,
    stride=(1, 1),
    padding=((0, 0), (0, 0)),
    dilation=(1, 1),
    groups=1,
    padding_mode="zeros",
):
    wide = padded(widened(x), padding, TORCH_MODES[padding_mode])
    outputs, inputs, *size = weight.shape
    extent = [(k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(wide, extent, axis=(2, 3))
    windows = windows[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]
    windows = windows.reshape(len(x), groups, inputs, *windows.shape[2:])
    grouped = widened(weight).reshape(groups, outputs // groups, inputs, *size)
    result = np.einsum("ngcyxij,gocij->ngoyx", windows, grouped, optimize=True)
    result = result.reshape(len(x), outputs, *result.shape[-2:])
    return result if bias is None else result + widened(bias)[:, None, None]


def assert_accurate(result, expected, scale=None, tolerance=5e-6):
    """The promise of one step: the L2 error is a small part of the L2 norm of `scale`."""
    assert result.shape == expected.shape
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(np.isfinite(result), finite)
    np.testing.assert_array_equal(np.isnan(result), np.isnan(expected))
    norm = np.linalg.norm(np.nan_to_num(expected if scale is None else scale, posinf=0)[finite])
    assert np.linalg.norm(result[finite] - expected[finite]) <= tolerance * norm


def assert_same_bits(result, expected):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(result, expected)
    np.testing.assert_array_equal(
        np.signbit(result.real) | np.isnan(result), np.signbit(expected.real) | np.isnan(expected)
    )
