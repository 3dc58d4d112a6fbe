"""Kernels and weights from the files that people keep them in."""

import csv
import math
import re
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from haloband.planner.errors import RefusedError
from haloband.planner.image import Array
from haloband.planner.kernels import MAX_WEIGHTS
from haloband.planner.options import Options
from haloband.workers.formats import table
from haloband.workers.formats.faults import explained
from haloband.workers.formats.places import locate
from haloband.workers.formats.samples import interpret
from haloband.workers.formats.source import open_stored

MAX_TEXT_BYTES = 64 << 20
COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?]).*")
"""A spreadsheet's errors, such as `#DIV/0!`, are not comments."""
TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat")


def load_array(path: str | Path) -> Array:
    """The numbers in a text file, which always have two axes, or in an image file."""
    with explained(RefusedError, "read", path):
        return _text(Path(path)) if Path(path).suffix.lower() in TEXT_SUFFIXES else _image(path)


def _image(path: str | Path) -> Array:
    place = locate(path)
    if place.is_folder():
        raise ValueError("it is a folder: give a .npy, text, TIFF or FITS file")
    with ExitStack() as stack:
        name = table.identify(place)
        stored = interpret(open_stored(name, place, Options(), stack), None)
        if math.prod(stored.shape) > MAX_WEIGHTS or stored.scratch > 16 * MAX_WEIGHTS:
            raise ValueError(f"shape {stored.shape} is past the limit of {MAX_WEIGHTS} weights")
        array = stored.read(tuple(slice(0, length) for length in stored.shape))
    # Radio astronomers save a beam with one frequency and one polarisation.
    plane = name == "fits" and math.prod(array.shape[:-2]) == 1
    return array.reshape(array.shape[-2:]) if plane else array


def _text(path: Path) -> Array:
    if path.stat().st_size > MAX_TEXT_BYTES or not path.is_file():
        raise ValueError(f"a text kernel is a file of up to {MAX_TEXT_BYTES >> 20}MiB: use .npy")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text: save it as UTF-8") from None
    lines = [COMMENT.sub("", line).replace("\xa0", " ").strip(" ") for line in text.splitlines()]
    if lines and re.fullmatch(r"sep=.", lines[0]):
        lines[0] = ""
    delimiter = _delimiter(lines)
    parsed = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    cells = ([cell.strip() for cell in row] for row in parsed)
    rows = {number: row for number, row in enumerate(cells, 1) if any(row)}
    if not rows:
        raise ValueError("it holds no numbers")
    # Spreadsheets save the empty columns beside a table.
    left = min(next(at for at, cell in enumerate(row) if cell) for row in rows.values())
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
    _check_clear(rows, commas=delimiter == ",")
    return np.array(matrix)


def _check_clear(rows: dict[int, list[str]], *, commas: bool) -> None:
    """Refuses numbers that read as a kernel but were probably saved as another."""
    (number, first), *rest = rows.items()
    if 2 < len(first) == len(rest) and first == [str(at) for at in range(len(first))]:
        raise ValueError(
            f"line {number} may be the numbers of the columns, as pandas saves them: "
            "remove it, or start it with 0.0 if it holds weights"
        )
    split = [re.fullmatch(r"[-−]?0,(\d+)", ",".join(row)) for row in rows.values()]
    if commas and all(split) and any(len(match[1]) > 1 for match in split if match):
        raise ValueError(
            f"line {number}: the comma in {','.join(first)!r} may mark decimals or part two "
            "weights: write decimals with a point"
        )


def _delimiter(lines: list[str]) -> str:
    text = "\n".join(lines)
    # Where spaces alone part two numbers, a comma can only mark decimals.
    spaced = re.search(r'[\d."] +[-+−.\d"]', text)
    return next((mark for mark in (";", "\t", spaced and " ", ",") if mark and mark in text), " ")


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
