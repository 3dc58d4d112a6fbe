"""The jobs of a batch, from a manifest or from a pattern."""

import glob
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from haloband.cli.arguments import read_pipeline
from haloband.planner.errors import HalobandError, RefusedError
from haloband.planner.options import Options, parse_options
from haloband.workers.batch import Entry, Result, Treatment
from haloband.workers.formats.faults import explained
from haloband.workers.formats.gdal.names import attendants
from haloband.workers.formats.places import Place, locate
from haloband.workers.formats.staging import ZARR_MARKS

STEM = "{stem}"


class Shared(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    steps: list[Any] | None = None
    options: dict[str, Any] | None = None


class Listed(Shared):
    source: str
    target: str


class Manifest(Shared):
    """Its own steps and options are the defaults of its jobs."""

    version: Literal[1] = 1
    jobs: list[Listed]


class Batch:
    def __init__(self) -> None:
        self.names: list[tuple[str, str]] = []
        """Each job's source and target, as written."""
        self.entries: list[Entry] = []
        self.treatments: list[Treatment] = []
        self.refused: list[Result] = []
        """Jobs that failed as they were read."""
        self.workers: int | None = None
        """For the whole batch."""

    @classmethod
    def from_manifest(cls, path: Path, flags: dict[str, Any]) -> "Batch":
        """Files are found beside the manifest. A job's own options come before `flags`."""
        batch, manifest = cls(), _read(path)
        shared = {**(manifest.options or {}), **flags}
        batch.workers = parse_options({"workers": shared.get("workers")}).workers
        known: dict[str, int] = {}
        for job in manifest.jobs:
            steps = manifest.steps if job.steps is None else job.steps
            options = shared | (job.options or {})
            number, same = len(batch.names), repr((job.steps, job.options))
            batch.names.append((job.source, job.target))
            try:
                if same not in known:
                    batch.treatments.append(_treatment(steps, options, flags, path.parent))
                    known[same] = len(batch.treatments) - 1
                source, target = (_place(name, path.parent) for name in batch.names[-1])
                batch.entries.append(Entry(number, source.named, target.address, known[same]))
            except HalobandError as error:
                batch.refused.append(Result(number, "failed", error=str(error)))
        batch._check_apart()
        return batch

    @classmethod
    def from_pattern(cls, pattern: str, target: str, steps: list[str], options: Options) -> "Batch":
        """`target` is a folder, or a name with `STEM` in it. Matched subfolders are kept."""
        batch = cls()
        batch.treatments.append(Treatment(read_pipeline(steps).steps, options))
        batch.workers = options.workers
        if STEM not in target and "://" not in target and Path(target).is_file():
            raise RefusedError(
                f"{target!r} is a file: put the pattern in quotes, and follow it with a folder "
                f"or a name such as 'out/{STEM}.tif'"
            )
        pairs = [(source, _named(target, name)) for source, name in _matches(pattern)]
        # Run again, a pattern may match the results of the last time.
        results = {locate(made).address for _, made in pairs}
        for source, made in pairs:
            origin = locate(source)
            entry = Entry(len(batch.names), origin.named, locate(made).address, 0)
            if origin.address not in results or origin.address == entry.target:
                batch.names.append((source, made))
                batch.entries.append(entry)
        batch._check_apart()
        return batch

    def make_folders(self) -> None:
        """For the targets. One that cannot be made fails its own jobs."""
        for folder in {Path(e.target).parent for e in self.entries if "://" not in e.target}:
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)

    def cluster(self) -> str | None:
        named = {treatment.options.cluster for treatment in self.treatments} - {None}
        if len(named) > 1:
            raise RefusedError("a batch runs on one cluster: name it with --cluster")
        return next(iter(named), None)

    def _check_apart(self) -> None:
        """Jobs run in any order, so none may write what another reads or writes."""
        writers: dict[str, int] = {}
        for entry in self.entries:
            if (first := writers.setdefault(entry.target, entry.number)) != entry.number:
                raise RefusedError(
                    f"{self.names[first][0]!r} and {self.names[entry.number][0]!r} would both be "
                    f"written to {self.names[first][1]!r}: give each job its own target"
                )
        for entry in self.entries:
            if locate(entry.source).address in writers:
                raise RefusedError(
                    f"{self.names[entry.number][0]!r} is both a source and a target: "
                    "write elsewhere, or run two batches"
                )


def _read(path: Path) -> Manifest:
    with explained(RefusedError, "read the manifest", path):
        document = json.loads(path.read_bytes())
    if not isinstance(document, dict):
        raise RefusedError('a manifest must be {"jobs": [{"source", "target", "steps"}, ...]}')
    try:
        return Manifest.model_validate(document)
    except ValidationError as error:
        fault = error.errors(include_url=False)[0]
        where = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in fault["loc"])
        cause = "Input should be an object" if fault["type"] == "model_type" else fault["msg"]
        raise RefusedError(f"manifest {str(path)!r}: {where[1:]}: {cause}") from None


def _treatment(
    steps: list[Any] | None, options: dict[str, Any], flags: dict[str, Any], folder: Path
) -> Treatment:
    if steps is None:
        raise RefusedError('the job has no "steps", and the manifest has none for all its jobs')
    if "cluster" in flags:
        options = options | {"cluster": flags["cluster"]}
    parsed = parse_options(options)
    if parsed.scratch and parsed.scratch != flags.get("scratch"):
        parsed = parsed.model_copy(update={"scratch": _place(parsed.scratch, folder).address})
    return Treatment(read_pipeline(steps, folder).steps, parsed)


def _place(name: str, folder: Path) -> Place:
    is_relative = name and "://" not in name and not name.startswith("~")
    return locate(str(folder / name) if is_relative else name)


def _matches(pattern: str) -> Iterator[tuple[str, Path]]:
    """Each file or store, and its path below the last folder that the pattern names in full."""
    if "://" in pattern:
        raise RefusedError("a pattern matches local files only: list URLs in a manifest")
    pattern = os.path.expanduser(pattern)  # noqa: PTH111
    plain = (folder for folder in Path(pattern).parents if not glob.has_magic(str(folder)))
    root = next(plain, Path(pattern))
    found = glob.glob(pattern, recursive=True)  # noqa: PTH207
    if not found:
        raise RefusedError(f"no file matches {pattern!r}")
    return ((name, Path(name).relative_to(root)) for name in sorted(_images(found)))


def _images(found: list[str]) -> Iterator[str]:
    """A wide pattern also matches side files, the parts of stores, and the folders between."""
    paths = {name: Path(name) for name in found}
    stores = {path for path in paths.values() if any((path / m).is_file() for m in ZARR_MARKS)}
    folders = {folder for path in paths.values() for folder in path.parents} - stores
    sides = {path.parent / name for path in paths.values() for name in attendants(path.name)}
    for name, path in paths.items():
        if path not in sides and path not in folders and stores.isdisjoint(path.parents):
            yield name


def _named(target: str, name: Path) -> str:
    if STEM in target:
        return target.replace(STEM, str(name.with_suffix("")))
    return f"{target.rstrip('/')}/{name}"
