"""How a result travels: as one file, with a name and a media type."""

import shutil
import stat
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

from haloband.workers.formats.table import FORMATS

MEDIA_TYPES = {
    "tiff": "image/tiff",
    "png": "image/png",
    "jpeg": "image/jpeg",
    "fits": "application/fits",
    "zarr": "application/zip",
}
OTHER = "application/octet-stream"


def is_store(format: str) -> bool:
    return FORMATS[format].module == "zarr"


def media_type(format: str) -> str:
    return MEDIA_TYPES.get(FORMATS[format].module, OTHER)


def result_name(source: str, format: str) -> str:
    """A name that is safe in a header and in any folder."""
    stem = PurePosixPath(source.replace("\\", "/")).name.partition(".")[0]
    stem = "".join(c if c.isalnum() or c in " -_" else "_" for c in stem[:60]).strip()
    return f"{stem or 'image'}-result{usual_suffix(format)}{'.zip' * is_store(format)}"


def usual_suffix(format: str) -> str:
    suffixes = FORMATS[format].suffixes or FORMATS[FORMATS[format].module].suffixes
    return next((each for each in suffixes if each.endswith(".tif")), suffixes[0])


def settle(made: Path, file: Path, check: Callable[[], None] = lambda: None) -> None:
    """Moves a result to `file`. A store is zipped on the way."""
    if made.is_dir():
        pack(made, archive := file.with_suffix(".zip"), check)
        shutil.rmtree(made)
        made = archive
    made.replace(file)


def pack(store: Path, archive: Path, check: Callable[[], None] = lambda: None) -> None:
    """Zips a Zarr store, whose chunks are already compressed. `check` may raise between files."""
    with zipfile.ZipFile(archive, "w", strict_timestamps=False) as zipped:
        for path in _files(store):
            check()
            zipped.write(path, path.relative_to(store))


def _files(path: Path) -> Iterator[Path]:
    """Follows links, and passes over nothing: a chunk that is left out would read as fill."""
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        for inner in path.iterdir():
            yield from _files(inner)
    elif stat.S_ISREG(mode):
        yield path
