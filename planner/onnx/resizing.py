"""Resize and Upsample. Sizes fixed at export become ratios."""

import math
from fractions import Fraction

import numpy as np

from haloband.planner.errors import RefusedError
from haloband.planner.layers.network import HALF, Tensor
from haloband.planner.layers.resampling import resample
from haloband.planner.layers.statistics import is_whole_image
from haloband.planner.onnx.call import Call, Converter
from haloband.planner.ranges import COLUMNS, ROWS

TAPS = {"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4}
MOST_RATIO = 1024


def _is_old(call: Call) -> bool:
    return call.opset < 11 or call.operator.kind == "Upsample"


def _targets(call: Call) -> tuple[list[Fraction], list[int]]:
    """The ratio and the length of rows and of columns."""
    shape, old = call.pixels().shape, _is_old(call)
    scales, sizes = call.constant(1 if old else 2, "scales"), None if old else call.constant(3)
    axes = [axis % 4 for axis in call.get("axes", range(4))]
    ratios, lengths = [Fraction(1)] * 4, list(shape)
    if scales is not None:
        for axis, scale in zip(axes, scales.tolist(), strict=True):
            # A ratio such as a third is meant exactly, whatever float32 made of it.
            ratios[axis] = Fraction(scale).limit_denominator(1 << 12)
            # Runtimes multiply in float32, which no longer counts every row of a tall image.
            product = np.float32(scale) * np.float32(shape[axis])
            exact = max(product, shape[axis]) >= 1 << 23
            lengths[axis] = int(ratios[axis] * shape[axis] if exact else product)
    elif sizes is not None:
        basis = call.exported_shape() if call.fixed[3] else shape
        asked = {
            axis: Fraction(size, basis[axis])
            for axis, size in zip(axes, sizes.tolist(), strict=True)
        }
        if (policy := call.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
            asked = dict.fromkeys(asked, (min if policy == "not_larger" else max)(asked.values()))
        for axis, ratio in asked.items():
            # The batch is not the model's to fix.
            ratios[axis] = ratio if axis else Fraction(1)
            lengths[axis] = math.floor(ratio * shape[axis] + HALF * (policy != "stretch"))
    else:
        raise RefusedError("it has neither scales nor sizes")
    if ratios[:2] != [1, 1]:
        raise RefusedError("it can only resize rows and columns")
    return ratios[2:], lengths[2:]


def _positions(mode: str, ratio: Fraction, inputs: int, outputs: int) -> tuple[Fraction, Fraction]:
    """Where the first output lies among the inputs, and how far apart outputs are."""
    step = 1 / ratio
    if outputs == 1 and mode in ("align_corners", "pytorch_half_pixel"):
        return Fraction(0), step
    firsts = {
        "half_pixel": (step - 1) / 2,
        "pytorch_half_pixel": (step - 1) / 2,
        "half_pixel_symmetric": (step - 1 + inputs - outputs * step) / 2,
        "asymmetric": Fraction(0),
        "tf_half_pixel_for_nn": step / 2,
    }
    if mode == "align_corners":
        return Fraction(0), Fraction(inputs - 1, outputs - 1) or step
    if mode not in firsts:
        raise RefusedError(f"coordinate mode {mode!r} is not supported")
    return firsts[mode], step


def _nearest(mode: str, first: Fraction, step: Fraction) -> Fraction:
    """`first`, moved so that rounding down picks what `mode` does."""
    least = Fraction(1, 2 * math.lcm(first.denominator, step.denominator))
    ties = {"round_prefer_ceil": HALF, "round_prefer_floor": HALF - least}
    return first + {"floor": Fraction(0), "ceil": 1 - least, **ties}[mode]


def resize(call: Call) -> Tensor:
    x, (ratios, lengths) = call.image(), _targets(call)
    if is_whole_image(x.node) and min(lengths) >= 1:
        return call.spread(x, (lengths[0], lengths[1]))
    if min(lengths) < 1 or not 1 / MOST_RATIO <= min(ratios) <= max(ratios) <= MOST_RATIO:
        raise RefusedError(f"it leaves no pixel, or its ratio is beyond {MOST_RATIO}")
    old, taps = _is_old(call), TAPS[call.get("mode", "nearest")]
    if call.get("antialias") and taps > 1 and min(ratios) < 1:
        raise RefusedError("antialias is not supported")
    mode = call.get("coordinate_transformation_mode", "asymmetric" if old else "half_pixel")
    node, centres, steps = x.node, [HALF, HALF], [HALF, HALF]
    # Columns cost more, so they go where there are fewer rows.
    for axis in (COLUMNS, ROWS) if ratios[ROWS] > 1 else (ROWS, COLUMNS):
        first, step = _positions(mode, ratios[axis], node.size[axis], lengths[axis])
        centres[axis], steps[axis] = first if taps > 1 else (1 / ratios[axis] - 1) / 2, step
        if taps == 1:
            older = "floor" if ratios[axis] >= 1 else "ceil"
            first = _nearest(
                call.get("nearest_mode", older if old else "round_prefer_floor"), first, step
            )
            steps[axis] = 1 / ratios[axis]
        sharpness, drops = call.get("cubic_coeff_a", -0.75), bool(call.get("exclude_outside"))
        node = resample(
            node, axis, lengths[axis], first, step, taps, sharpness, drops_outside=drops
        )
    return x.resampled(node, centres, steps)


CONVERTERS: dict[str, Converter] = {"Resize": resize, "Upsample": resize}
