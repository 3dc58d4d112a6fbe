"""Exact, fast convolution of images too large for one machine's memory."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from haloband.client import Client
    from haloband.filters import conv2d, convolve, correlate, gaussian_filter, uniform_filter
    from haloband.jobs import plan, run
    from haloband.pipeline import Pipeline
    from haloband.planner.errors import CancelledError, HalobandError, JobError, RefusedError
    from haloband.planner.plan import Plan
    from haloband.workers.report import Report

# Names load on first use, so that the command line starts without NumPy.
_HOMES = {
    "CancelledError": "planner.errors",
    "Client": "client",
    "HalobandError": "planner.errors",
    "JobError": "planner.errors",
    "Pipeline": "pipeline",
    "Plan": "planner.plan",
    "RefusedError": "planner.errors",
    "Report": "workers.report",
    "conv2d": "filters",
    "convolve": "filters",
    "correlate": "filters",
    "gaussian_filter": "filters",
    "plan": "jobs",
    "run": "jobs",
    "uniform_filter": "filters",
}
__all__ = [
    "CancelledError",
    "Client",
    "HalobandError",
    "JobError",
    "Pipeline",
    "Plan",
    "RefusedError",
    "Report",
    "conv2d",
    "convolve",
    "correlate",
    "gaussian_filter",
    "plan",
    "run",
    "uniform_filter",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'haloband' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"haloband.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return __all__
