"""Kernels and weights from the files that people keep them in."""

import csv
import math
import re
from pathlib import Path

import numpy as np

from haloband.planner.errors import RefusedError
from haloband.planner.image import Array
from haloband.planner.kernels import MAX_WEIGHTS

MAX_TEXT_BYTES = 64 << 20


def load_array(path: str | Path) -> Array:
    """The numbers in a `.npy`, text, TIFF or FITS file. Text always gives two axes."""
    path = Path(path)
    loader = _LOADERS.get(path.suffix.lower())
    if loader is None:
        raise RefusedError(
            f"cannot read numbers from {str(path)!r}: use a file ending in {', '.join(_LOADERS)}"
        )
    try:
        return loader(path)
    except (OSError, ValueError, EOFError, csv.Error) as error:
        cause = getattr(error, "strerror", None) or error
        raise RefusedError(f"cannot read {str(path)!r}: {cause}") from None


def _check_size(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MAX_WEIGHTS:
        raise ValueError(f"shape {shape} is more than the limit of {MAX_WEIGHTS} weights")


def _npy(path: Path) -> Array:
    mapped = np.lib.format.open_memmap(path, "r")
    _check_size(mapped.shape)
    return np.array(mapped)


def _tiff(path: Path) -> Array:
    import tifffile

    with tifffile.TiffFile(path, is_ome=False) as file:
        _check_size(file.series[0].shape)
        return file.series[0].asarray()


def _fits(path: Path) -> Array:
    from astropy.io import fits

    with fits.open(path, memmap=False) as hdus:
        for hdu in hdus:
            if hdu.is_image and hdu.shape:
                _check_size(hdu.shape)
                return np.array(hdu.data)
    raise ValueError("it holds no image")


def _text(path: Path) -> Array:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise ValueError(f"text kernels are limited to {MAX_TEXT_BYTES >> 20}MiB: save it as .npy")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text: save it as UTF-8") from None
    lines = [line.partition("#")[0] for line in text.splitlines()]
    if lines and re.fullmatch(r"sep=.", lines[0]):
        lines[0] = ""
    delimiter = next((mark for mark in ";\t," if any(mark in line for line in lines)), " ")
    cells = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = {number: [cell.strip() for cell in row] for number, row in enumerate(cells, 1)}
    if delimiter in " \t":
        # Runs of tabs and spaces align columns; a cell left empty shows as a short row.
        rows = {number: " ".join(row).split() for number, row in rows.items()}
    rows = {number: row for number, row in rows.items() if any(row)}
    if not rows:
        raise ValueError("it holds no numbers")
    # Spreadsheets save the empty columns beside a table.
    left = min(next(i for i, cell in enumerate(row) if cell) for row in rows.values())
    matrix: list[list[float]] = []
    for number, row in rows.items():
        while not row[-1]:
            row.pop()
        matrix.append([_number(cell, number) for cell in row[left:]])
        if len(matrix[-1]) != len(matrix[0]):
            raise ValueError(
                f"line {number} has {len(matrix[-1])} numbers and the first has {len(matrix[0])}: "
                "make the rows equally long"
            )
    return np.array(matrix)


def _number(cell: str, line: int) -> float:
    text = cell.replace("−", "-")
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):
        raise ValueError(
            f"line {line}: the comma in {cell!r} may mark decimals or thousands: "
            "write decimals with a point, and no thousands marks"
        )
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise ValueError(
            f"line {line}: {cell[:40]!r} is not a number: "
            "keep only the weights, and start other lines with #"
        ) from None


_LOADERS = {
    ".npy": _npy,
    ".csv": _text,
    ".tsv": _text,
    ".txt": _text,
    ".tif": _tiff,
    ".tiff": _tiff,
    ".fits": _fits,
    ".fit": _fits,
    ".fts": _fits,
}
