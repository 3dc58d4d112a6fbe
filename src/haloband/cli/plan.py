"""`haloband plan`."""

import json
from typing import Annotated, Any

import typer

from haloband.cli.arguments import Json, Source, Steps, read_pipeline, with_options
from haloband.planner.options import parse_options


@with_options()
def plan(
    source: Source,
    steps: Steps,
    target: Annotated[str | None, typer.Option(help="Plan for this target's format.")] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Show how a job would run, reading no pixels."""
    from haloband.workers.runner import plan_job

    made = plan_job(source, read_pipeline(steps).steps, parse_options(options), target)
    print(json.dumps(made.to_dict()) if as_json else made)
