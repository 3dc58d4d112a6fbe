"""The cards of a FITS header that describe an image, and keeping them true."""

import re
import string
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from astropy.io import fits
from astropy.utils.exceptions import AstropyWarning

from haloband.planner.signal import Grid

STORAGE = re.compile(
    r"SIMPLE|XTENSION|BITPIX|NAXIS\d*|EXTEND|NEXTEND|[PG]COUNT|INHERIT|EXT(NAME|VER|LEVEL)"
    r"|BSCALE|BZERO|Z?BLANK|Z?CHECKSUM|Z?DATASUM|ZHECKSUM|END"
)
STATISTICS = re.compile(
    r"(DATA|GOOD|SNR|IRAF-|SDQ)(MIN|MAX|MEAN|MEDN|RMS|STD)|NGOODPIX|MIPS-(LO|HI)"
)
LOOKUP_TABLES = re.compile(
    r"(C[PQ](DIS|ERR)|D[PQ]|D2IM(DIS|ERR)?)\d.*|D2IM(EXT|ERR)|NPOLEXT|AXISCORR"
)
"""These point to distortion tables in other HDUs, which a result does not have."""
DROPPED = (STORAGE, STATISTICS, LOOKUP_TABLES)
PLATE_PIXELS = {1: "XPIXELSZ", 2: "YPIXELSZ"}
SIP_TERM = re.compile(r"([AB])P?_(\d+)_(\d+)")


@contextmanager
def leniently() -> Iterator[None]:
    """Real headers bend the standard in ways that astropy repairs, with a warning each."""
    with warnings.catch_warnings(action="ignore", category=AstropyWarning):
        yield


def descriptive(own: fits.Header, primary: fits.Header | None) -> str:
    """The cards that a result keeps: an image's own, then any that it inherits."""
    kept = fits.Header()
    inherited = [] if primary is None else [c for c in primary.cards if c.keyword not in own]
    for card in (*own.cards, *inherited):
        if not any(pattern.fullmatch(card.keyword) for pattern in DROPPED):
            card.verify("silentfix+ignore")
            kept.append(card, useblanks=False, end=True)
    return _text(kept)


def _text(header: fits.Header) -> str:
    return str(header.tostring(sep="\n", endcard=False, padding=False))


def parse(text: str) -> fits.Header:
    return fits.Header.fromstring(text, sep="\n")


def without_unit(text: str) -> str:
    with leniently():
        header = parse(text)
        header.remove("BUNIT", ignore_missing=True, remove_all=True)
        return _text(header)


def resampled(text: str, rows: Grid, columns: Grid) -> str:
    """The header of an image whose pixels lie on these grids, at the same places on the sky."""
    with leniently():
        header = parse(text)
        grids = {1: columns, 2: rows}
        steps = {axis: float(grid.spacing) for axis, grid in grids.items()}

        def move(keyword: str, axis: int) -> None:
            shifted = header.get(keyword, 0.0) - 0.5 - float(grids[axis].origin)
            header[keyword] = shifted / steps[axis] + 0.5

        for version in ("", *string.ascii_uppercase):
            if any(
                f"{n}{a}{version}" in header for n in ("CTYPE", "CRPIX", "CRVAL") for a in grids
            ):
                for axis in grids:
                    move(f"CRPIX{axis}{version}", axis)
                _stretch(header, version, steps)
        if any(f"LTV{axis}" in header or f"LTM{axis}_{axis}" in header for axis in grids):
            for axis in grids:
                move(f"LTV{axis}", axis)
                header.setdefault(f"LTM{axis}_{axis}", 1.0)
                for keyword in {f"LTM{axis}_1", f"LTM{axis}_2"} & set(header):
                    header[keyword] /= steps[axis]
        for axis, size in PLATE_PIXELS.items():
            if f"CNPIX{axis}" in header and size in header:
                # The corner of a Digitized Sky Survey image on its plate, in pixels from zero.
                corner = header[f"CNPIX{axis}"] + float(grids[axis].origin)
                header[f"CNPIX{axis}"] = corner / steps[axis]
                header[size] *= steps[axis]
        for keyword in list(header):
            if term := SIP_TERM.fullmatch(keyword):
                factor = steps[1] ** int(term[2]) * steps[2] ** int(term[3])
                header[keyword] *= factor / steps[1 + (term[1] == "B")]
        for keyword in ("DATASEC", "TRIMSEC", "BIASSEC"):
            header.remove(keyword, ignore_missing=True)
        return _text(header)


def _stretch(header: fits.Header, version: str, steps: dict[int, float]) -> None:
    """Scales one world coordinate system's matrix, whichever way it is written."""
    if set(steps.values()) == {1}:
        return
    has_matrix = False
    for keyword in list(header):
        term = re.fullmatch(rf"(CD|PC)(\d+)_(\d+){version}", keyword)
        if term := term or re.fullmatch(rf"(CD|PC)(\d\d\d)(\d\d\d){version}", keyword):
            header[keyword] *= steps.get(int(term[3]), 1)
            has_matrix |= term[1] == "CD"
            if term[1] == "PC":
                header[keyword] /= steps.get(int(term[2]), 1)
    for axis, step in steps.items():
        keyword = f"CDELT{axis}{version}"
        if keyword in header or not has_matrix:
            header[keyword] = header.get(keyword, 1.0) * step
