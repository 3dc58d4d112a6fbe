"""A job as a caller writes it: read, bounded and validated, before any file is touched."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pydantic_core

from haloband.planner.errors import RefusedError
from haloband.planner.options import Options, parse_options
from haloband.planner.steps import parse_steps
from haloband.planner.steps.base import Step
from haloband.service.schemas import SERVER_OPTIONS, conform
from haloband.service.settings import Limits


@dataclass(frozen=True)
class JobRequest:
    source: str
    target: str | None
    steps: tuple[Step, ...]
    """Their files are still the caller's references."""
    options: Options
    suffix: str
    """A stored result is written as a target with this ending would be."""


def read_document(body: bytes | str, limits: Limits) -> Any:
    try:
        document = pydantic_core.from_json(body)
    except ValueError as error:
        raise RefusedError(f"the body is not JSON: {error}") from None
    _check_bounds(document, limits)
    return document


def digest(document: Any) -> str:
    """The same for any spacing or order of names."""
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


def parse_request(document: Any, limits: Limits) -> JobRequest:
    conform("job", document)
    values, name = document.get("options") or {}, document.get("format")
    if name and values.get("format") not in (None, name):
        raise RefusedError("format and options.format differ: give one")
    options = read_options(values | {"format": name or values.get("format")}, limits)
    conform("options", values)
    steps = read_steps(document["steps"], limits)
    target, suffix = document.get("target"), document.get("suffix") or ""
    if target and suffix:
        raise RefusedError("a target has its own suffix: leave suffix out")
    return JobRequest(document["source"], target, steps, options, suffix)


def read_options(values: dict[str, Any], limits: Limits) -> Options:
    for name in SERVER_OPTIONS:
        if name in values:
            raise RefusedError(f"a request cannot set {name}: leave it out")
    _check_bounds(values, limits)
    options = parse_options(values)
    limits.check("bands", options.bands or 0, "bands")
    return options


def read_steps(written: Sequence[Any], limits: Limits) -> tuple[Step, ...]:
    limits.check("steps", len(written), "steps")
    _check_bounds([text for text in written if isinstance(text, str)], limits)
    steps = parse_steps(written)
    for step, given in zip(steps, written, strict=True):
        if not isinstance(given, str):
            conform(step.op, given)
    return steps


def _check_bounds(document: Any, limits: Limits) -> None:
    level, depth = [document], 0
    while level:
        texts = (item for item in level if isinstance(item, str))
        limits.check("text", max(map(len, texts), default=0), "characters in a string")
        holders = [item for item in level if isinstance(item, list | dict)]
        depth += bool(holders)
        limits.check("nesting", depth, "levels of lists and objects")
        level = [item for holder in holders for item in holder]
        level += [v for holder in holders if isinstance(holder, dict) for v in holder.values()]
