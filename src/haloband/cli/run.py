"""`haloband run`."""

import sys
from typing import Annotated, Any

import typer

from haloband.cli.arguments import Json, Source, Steps, read_pipeline, with_options
from haloband.cli.progress import progress_bar
from haloband.planner.options import parse_options


@with_options()
def run(
    source: Source,
    target: Annotated[str, typer.Argument(help="Its name gives its format.")],
    steps: Steps,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Run steps on an image, and write the result."""
    from haloband.workers.runner import prepare

    job = prepare(source, target, read_pipeline(steps).steps, parse_options(options))
    with progress_bar(target) as show:
        report = job.run(lambda _, done: show(done))
    if as_json:
        print(report.model_dump_json())
        return
    shape = "x".join(map(str, report.shape))
    chosen = report.image and f", from {report.image}"
    print(f"{target}: {shape} {report.axes} {report.dtype} in {report.seconds:.2f} s{chosen}")
    if report.clipped:
        print(f"{report.clipped} samples were clipped to fit {report.dtype}", file=sys.stderr)
