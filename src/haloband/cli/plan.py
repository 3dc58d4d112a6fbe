"""`haloband plan`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from haloband.cli.arguments import Json, Source, Steps, loading, read_pipeline, with_options
from haloband.planner.errors import RefusedError
from haloband.planner.options import parse_options

if TYPE_CHECKING:
    from haloband.planner.plan import Plan


@with_options()
def plan(
    source: Source,
    steps: Steps,
    target: Annotated[str | None, typer.Option(help="Plan for this target's format.")] = None,
    picture: Annotated[
        Path | None, typer.Option(metavar="FILE.svg", help="Also draw the cores and halos.")
    ] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Show how a job would run, reading no pixels."""
    with loading():
        from haloband.workers.runner import plan_job

        made = plan_job(source, read_pipeline(steps).steps, parse_options(options), target)
    if picture:
        _draw(made, picture, options["overwrite"])
    print(json.dumps(made.to_dict()) if as_json else made)


def _draw(made: "Plan", path: Path, overwrite: bool) -> None:
    from haloband.planner.picture import picture
    from haloband.workers.formats.faults import explained

    if path.suffix.lower() != ".svg":
        raise RefusedError(f"the picture is SVG: end the name {str(path)!r} in .svg")
    if path.exists() and not overwrite:
        raise RefusedError(f"{str(path)!r} exists: set overwrite to replace it")
    with explained(RefusedError, "write", path):
        path.write_text(picture(made), encoding="utf-8")
