"""`haloband batch`."""

import json
import sys
import time
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Final

import typer

from haloband.cli.arguments import Json, with_options
from haloband.planner.errors import JobError, RefusedError
from haloband.planner.options import parse_options

if TYPE_CHECKING:
    from haloband.workers.batch import Result

STATES: Final = ("succeeded", "skipped", "failed")


@with_options()
def batch(
    jobs: Annotated[str, typer.Argument(help="A manifest, or a pattern such as 'in/*.tif'.")],
    target: Annotated[
        str | None,
        typer.Argument(help="After a pattern: a folder, or a name such as 'out/{stem}.zarr'."),
    ] = None,
    steps: Annotated[list[str] | None, typer.Argument(help="After a pattern: the steps.")] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Run many jobs. Those already finished are skipped, and one that fails stops no other."""
    from haloband.cli.manifest import Batch
    from haloband.workers.batch import run_batch
    from haloband.workers.executors import executor_for

    started = time.perf_counter()
    flags = {name: value for name, value in options.items() if value not in (None, False)}
    if "scratch" in flags:
        flags["scratch"] = str(Path(flags["scratch"]).expanduser().resolve())
    parsed = parse_options(flags)
    if target is None:
        listed = Batch.from_manifest(Path(jobs), flags)
    elif steps:
        listed = Batch.from_pattern(jobs, target, steps, parsed)
    else:
        raise RefusedError("give a manifest alone, or a pattern, a target and steps")
    listed.make_folders()
    results: list[Result] = []

    def tell(result: "Result") -> None:
        results.append(result)
        source, made = listed.names[result.number]
        outcome = f"failed: {result.error}" if result.error else result.state
        line = f"[{len(results)}/{len(listed.names)}] {source} -> {made}: {outcome}"
        print(line, file=sys.stderr if as_json else sys.stdout, flush=True)

    for result in listed.refused:
        tell(result)
    executor = executor_for(listed.cluster())
    run_batch(listed.entries, listed.treatments, executor, listed.workers, tell)
    counts, seconds = Counter(result.state for result in results), time.perf_counter() - started
    if as_json:
        described = [_described(result, *listed.names[result.number]) for result in sorted(results)]
        totals = {state: counts[state] for state in STATES}
        print(json.dumps({"jobs": described, **totals, "seconds": seconds}))
    else:
        print(", ".join(f"{counts[state]} {state}" for state in STATES), f"in {seconds:.2f} s")
    if counts["failed"]:
        raise JobError(f"{counts['failed']} of {len(results)} jobs failed")


def _described(result: "Result", source: str, target: str) -> dict[str, Any]:
    report = result.report and result.report.model_dump(mode="json")
    return {
        "source": source,
        "target": target,
        "state": result.state,
        "report": report,
        "error": result.error,
    }
