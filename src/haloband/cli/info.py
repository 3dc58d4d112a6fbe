"""`haloband info`."""

import json
from typing import Annotated, Any

import typer

from haloband.cli.arguments import Json, loading, with_options
from haloband.planner.options import parse_options


@with_options("hdu", "series", "level")
def info(
    source: Annotated[str | None, typer.Argument(help="A path or an s3:// URL.")] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Show what a file holds, or what this machine offers."""
    if source is None:
        facts = _machine()
    else:
        with loading():
            from haloband.workers.formats.summary import summarise

            facts = summarise(source, parse_options(options))
    if as_json:
        print(json.dumps(facts))
        return
    width = max(map(len, facts)) + 2
    for name, value in facts.items():
        lines = value if name == "contents" else [_plain(value)]
        print(name.replace("_", " ").ljust(width) + f"\n{' ' * width}".join(lines))


def _plain(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_plain(item)}" for name, item in value.items())
    return (", ".join(map(str, value)) or "none") if isinstance(value, list | tuple) else str(value)


def _machine() -> dict[str, Any]:
    from importlib.metadata import version

    from haloband.workers.cores import usable_cores
    from haloband.workers.cpu.unit import host_unit
    from haloband.workers.devices import gpus

    return {
        "version": version("haloband"),
        "vector_unit": host_unit().name,
        "cores": usable_cores(),
        "gpus": gpus(),
    }
