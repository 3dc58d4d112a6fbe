"""The part that a source's side files have in the key of a job."""

from haloband.planner.errors import RefusedError
from haloband.workers.formats.faults import explained
from haloband.workers.formats.gdal.sides import Notes, Sides
from haloband.workers.formats.places import Place
from haloband.workers.formats.table import sides_read
from haloband.workers.resume.key import digest, stamp_of


def with_sides(key: str, source: Place) -> str:
    """`key`, changed by what side files say, but not by the statistics that viewers save."""
    with explained(RefusedError, "read", source):
        if not (files := sides_read(source)):
            return key
        said = [stamp_of(place) for side, place in files.items() if side != "aux.xml"]
        if (notes := Sides(files).notes) != Notes():
            said.append(repr(notes))
    return digest([key, *said]) if said else key
