"""The table of steps, and the ways to write a pipeline: objects, text and JSON."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from haloband.planner.errors import RefusedError, refusal
from haloband.planner.steps import filters, layers, onnx, pointwise, standardize
from haloband.planner.steps.base import Step

PIPELINE_VERSION = 1
MAX_STEPS = 1000

STEPS: dict[str, type[Step]] = {
    "correlate": filters.Correlate,
    "convolve": filters.Convolve,
    "gaussian": filters.Gaussian,
    "box": filters.Box,
    "disk": filters.Disk,
    "unsharp": filters.Unsharp,
    "sobel": filters.Sobel,
    "laplace": filters.Laplace,
    "conv2d": layers.Conv2d,
    "conv_transpose2d": layers.ConvTranspose2d,
    "max_pool": layers.MaxPool,
    "avg_pool": layers.AvgPool,
    "onnx": onnx.Onnx,
    "softmax": layers.Softmax,
    "argmax": layers.Argmax,
    "standardize": standardize.Standardize,
    "scale": pointwise.Scale,
    "clip": pointwise.Clip,
    "abs": pointwise.Abs,
    "relu": pointwise.Relu,
    "sigmoid": pointwise.Sigmoid,
    "threshold": pointwise.Threshold,
}

StepLike = Step | Mapping[str, Any] | str


def parse_steps(steps: Sequence[StepLike]) -> tuple[Step, ...]:
    if isinstance(steps, str) or not isinstance(steps, Sequence):
        raise RefusedError('steps must be a list, such as [{"op": "gaussian", "sigma": 2}]')
    if len(steps) > MAX_STEPS:
        raise RefusedError(f"{len(steps)} steps are more than the limit of {MAX_STEPS}")
    return tuple(parse_step(step) for step in steps)


def parse_step(step: StepLike) -> Step:
    """A step from `{"op": ..., ...}`, or text such as `box:size=[19,4]` or `model.onnx`."""
    if isinstance(step, Step):
        return step
    values = _from_text(step) if isinstance(step, str) else step
    name = values.get("op") if isinstance(values, Mapping) else None
    if not isinstance(name, str):
        raise RefusedError('a step needs an "op", as in {"op": "gaussian", "sigma": 2}')
    if name not in STEPS:
        raise RefusedError(f"unknown step {name!r}: use one of {', '.join(STEPS)}")
    known = [field for field in STEPS[name].model_fields if field != "op"]
    if unknown := [key for key in values if key != "op" and key not in known]:
        takes = ", ".join(known) or "none"
        raise RefusedError(f"{name}: unknown argument {unknown[0]!r}; it takes {takes}")
    try:
        return STEPS[name].model_validate(values)
    except ValidationError as error:
        raise refusal(name, error) from None


def parse_pipeline(document: Any) -> tuple[Step, ...]:
    """The steps of a pipeline file, from its parsed JSON."""
    if not isinstance(document, dict) or set(document) - {"version"} != {"steps"}:
        raise RefusedError('a pipeline file must be {"version": 1, "steps": [...]}')
    if (version := document.get("version", PIPELINE_VERSION)) != PIPELINE_VERSION:
        raise RefusedError(
            f"pipeline version {version!r} is unknown: this haloband reads version 1, a number"
        )
    return parse_steps(document["steps"])


def _from_text(text: str) -> dict[str, Any]:
    name, _, arguments = text.partition(":")
    if text.lower().endswith(".onnx") and "=" not in arguments:
        return {"op": "onnx", "model": text}
    values: dict[str, Any] = {"op": name.strip()}
    # A comma ends a value only before the next `name=`, so lists and file names keep theirs.
    for argument in re.split(r",(?=\s*\w+\s*=)", arguments) if arguments else ():
        key, equals, value = (part.strip() for part in argument.partition("="))
        if not equals or key in values:
            raise RefusedError(f"cannot read step {text!r}: write op:name=value, each name once")
        try:
            values[key] = json.loads(value)
        except (ValueError, RecursionError):
            values[key] = value
    return values
