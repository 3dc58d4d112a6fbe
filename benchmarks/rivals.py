"""Every step, paired with the calls of other libraries that give the same result.

Each rival takes an array and its axes, and returns the result with those axes.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np

from benchmarks.peers import torch

Rival = Callable[[np.ndarray, str], np.ndarray]
DEPTHS = {"uint8": cv2.CV_8U, "uint16": cv2.CV_16U, "float32": cv2.CV_32F, "float64": cv2.CV_64F}
REFLECT = {"borderType": cv2.BORDER_REFLECT}
functional = torch.nn.functional


class Feature(NamedTuple):
    step: str | dict
    rivals: dict[str, Rival]


def opencv(call: Callable[..., np.ndarray], dtype: np.dtype) -> Rival:
    """`call(plane, dst)` for each frame, into one result."""

    def rival(array: np.ndarray, axes: str) -> np.ndarray:
        if not array.dtype.isnative or array.dtype.name not in (*DEPTHS, "int16"):
            array = array.astype(dtype)
        if axes[0] == "Y":
            return call(array, None)
        result = np.empty(array.shape, dtype)
        for plane, made in zip(array, result, strict=True):
            call(plane, made)
        return result

    return rival


def pytorch(call: Callable[[torch.Tensor], torch.Tensor], dtype: np.dtype) -> Rival:
    """`call` on a view of the array as NCYX."""

    def rival(array: np.ndarray, axes: str) -> np.ndarray:
        whole = "".join(name for name in "NC" if name not in axes) + axes
        array = array.astype(dtype, copy=False)[(None,) * (4 - len(axes))]
        made = call(torch.from_numpy(array).permute(*map(whole.index, "NCYX")))
        return made.permute(*map("NCYX".index, whole)).numpy()

    return rival


def filters(source: np.dtype, dtype: np.dtype) -> dict[str, Feature]:
    depth, found = DEPTHS[dtype.name], {}

    def add(name: str, step: str | dict, *calls: Callable[..., np.ndarray]) -> None:
        rivals = {f"OpenCV {n}": opencv(call, dtype) for n, call in enumerate(calls, 1)}
        found[name] = Feature(step, rivals)

    def dense(kernel: np.ndarray, border: int = cv2.BORDER_REFLECT) -> Callable[..., np.ndarray]:
        kernel = kernel.astype(np.result_type(dtype, "f4"))
        return lambda x, dst: cv2.filter2D(x, depth, kernel, dst, borderType=border)

    def blurs(sigma: float) -> list[Callable[..., np.ndarray]]:
        size = 2 * int(4 * sigma + 0.5) + 1
        bell = cv2.getGaussianKernel(size, sigma, max(depth, cv2.CV_32F))
        calls = [lambda x, dst: cv2.sepFilter2D(x, depth, bell, bell, dst, **REFLECT)]
        if source == dtype:
            calls.append(lambda x, dst: cv2.GaussianBlur(x, (size, size), sigma, dst, **REFLECT))
        return calls

    for size in (3, 7, 25):
        kernel = np.random.default_rng(size).random((size, size))
        kernel /= kernel.sum()
        add(f"dense {size}", {"op": "correlate", "kernel": kernel}, dense(kernel))
    for sigma in (1.3, 7):
        add(f"gaussian {sigma}", f"gaussian:sigma={sigma}", *blurs(sigma))
    for size in (3, 11, 51):
        mean = partial(cv2.boxFilter, ddepth=depth, ksize=(size, size), **REFLECT)
        add(f"box {size}", f"box:size={size}", lambda x, dst, mean=mean: mean(x, dst=dst))
    inside = np.hypot(*np.ogrid[-4:5, -4:5]) <= 4
    step = "disk:radius=4,mode=constant"
    add("disk 4", step, dense(inside / inside.sum(), cv2.BORDER_CONSTANT))
    blur = blurs(2)[-1]
    add(
        "unsharp",
        "unsharp:sigma=2",
        lambda x, dst: cv2.addWeighted(x, 2, blur(x, None), -1, 0, dst, depth),
    )
    if dtype.kind == "f":
        add("laplace", "laplace", lambda x, dst: cv2.Laplacian(x, depth, dst, **REFLECT))
        slope = partial(cv2.Sobel, ddepth=depth, **REFLECT)
        add(
            "sobel",
            "sobel",
            lambda x, dst: cv2.magnitude(slope(x, dx=1, dy=0), slope(x, dx=0, dy=1), dst),
        )
    return found


def others(dtype: np.dtype, channels: int) -> dict[str, Feature]:
    """The steps that are not filters, for a result of floats."""

    def over(axes: str) -> dict:
        return {"axis": (axes.index("Y"), axes.index("X")), "keepdims": True}

    def standardized(x: torch.Tensor) -> torch.Tensor:
        return functional.instance_norm(x, eps=1e-12)

    def stretched(array: np.ndarray, axes: str) -> np.ndarray:
        low, high = np.percentile(array, (1, 99), **over(axes)).astype(dtype)
        return (array - low) / (high - low)

    def by_torch(call: Callable[[torch.Tensor], torch.Tensor]) -> dict[str, Rival]:
        return {"PyTorch": pytorch(call, dtype)}

    found = {
        "scale": Feature("scale:factor=0.01", {"NumPy": lambda x, _: x * dtype.type(0.01)}),
        "sigmoid": Feature("sigmoid", by_torch(torch.sigmoid)),
        "threshold": Feature("threshold:value=100", {"NumPy": lambda x, _: (x > 100).view("u1")}),
        "standardize": Feature("standardize", by_torch(standardized)),
        "percentiles": Feature("standardize:percentiles=[1,99]", {"NumPy": stretched}),
        "max pool": Feature(
            "max_pool:kernel_size=3,stride=2,padding=1",
            by_torch(lambda x: functional.max_pool2d(x, 3, 2, 1)),
        ),
        "mean pool": Feature(
            "avg_pool:kernel_size=2,ceil_mode=true",
            by_torch(lambda x: functional.avg_pool2d(x, 2, ceil_mode=True)),
        ),
    }
    if channels > 1:
        found["softmax"] = Feature("softmax", by_torch(lambda x: x.softmax(1)))
        labels = {"NumPy": lambda x, axes: x.argmax(axes.index("C")).astype("u1")}
        found["argmax"] = Feature("argmax", labels | by_torch(lambda x: x.max(1, True).indices))
    return found
