"""`haloband run`."""

import sys
from typing import Annotated, Any

import typer

from haloband.cli.arguments import Json, Source, Steps, loading, read_pipeline, with_options
from haloband.cli.progress import progress_bar
from haloband.planner.errors import RefusedError
from haloband.planner.options import parse_options


@with_options()
def run(
    source: Source,
    target: Annotated[str, typer.Argument(help="Its name gives its format.")],
    steps: Steps,
    server: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Run on this service, with the token in HALOBAND_TOKEN."),
    ] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Run steps on an image, and write the result."""
    with loading():
        pipeline = read_pipeline(steps)
    if server is not None:
        from haloband.client import Client

        if any([options.pop("cluster"), options.pop("scratch")]):
            raise RefusedError("a service has its own cluster and scratch: leave them out")
        with Client(server) as client, progress_bar(target) as show:
            report = client.run(source, target, pipeline, progress=show, **options)
    else:
        with loading():
            from haloband.workers.runner import prepare

            job = prepare(source, target, pipeline.steps, parse_options(options))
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
