"""The key of a job: jobs with equal keys have equal results."""

import hashlib
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from pydantic import BaseModel

from haloband.planner.errors import RefusedError
from haloband.planner.options import Options
from haloband.workers.cpu.unit import host_unit
from haloband.workers.devices import gpus
from haloband.workers.formats.faults import explained
from haloband.workers.formats.places import Place
from haloband.workers.formats.source import StoredSource

NO_EFFECT = {"cluster", "workers", "bands", "memory", "device_memory", "overwrite", "scratch"}
"""Options that never change a result. A new option is part of the key until it is listed here."""
MEANING = "0.1.0"
"""The version since which a job has meant the same, to within the accuracy promised."""


def job_key(place: Place, source: StoredSource, steps: str, options: Options) -> str:
    """Reads no pixels. `steps` is the `digest` of steps that hold the contents of their files."""
    with explained(RefusedError, "read", place):
        stamp, said = (place.address, stamp_of(place)), _said_beside(source)
    unit = host_unit().name if options.device == "cpu" else sorted(set(gpus()))
    key = digest([MEANING, unit, stamp, steps, options.model_dump_json(exclude=NO_EFFECT)])
    # A source with neither of these keeps the key that the first release gave it.
    key = digest([key, source.revision]) if source.revision else key
    return digest([key, *said]) if said else key


def _said_beside(source: StoredSource) -> list[str]:
    """What side files say, but for the statistics that viewers save in them."""
    if not source.sides:
        return []
    from haloband.workers.formats.gdal.sides import Notes, Sides

    said = [stamp_of(place) for side, place in source.sides.items() if side != "aux.xml"]
    notes = Sides(source.sides).notes
    return said if notes == Notes() else [*said, repr(notes)]


def stamp_of(place: Place, *, moved: bool = False) -> str:
    """Changes when the file does, or any file of a store. With `moved`, not when it is renamed."""
    # A sum needs no order, so the names of a million chunks need not be held or sorted.
    stamps = (stamp._replace(touched=0) if moved else stamp for stamp in place.stamps())
    hashes = (hashlib.sha256(ascii(stamp).encode()).digest() for stamp in stamps)
    return f"{sum(map(int.from_bytes, hashes)):x}"


def digest(value: Any) -> str:
    """Unlike a pickle's, it does not depend on which equal objects are one object."""
    found = hashlib.sha256()

    def add(part: bytes | memoryview) -> None:
        found.update(len(part).to_bytes(8))
        found.update(part)

    _walk(value, add)
    return found.hexdigest()


def _walk(value: Any, add: Callable[[bytes | memoryview], None]) -> None:
    add(type(value).__name__.encode())
    if isinstance(value, str | int | float | None):
        add(ascii(value).encode())
    elif isinstance(value, list | tuple):
        add(str(len(value)).encode())
        for item in value:
            _walk(item, add)
    elif isinstance(value, np.ndarray):
        add(f"{value.dtype.str}{value.shape}".encode())
        add(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    elif isinstance(value, BaseModel):
        _walk([dict(value), value.__pydantic_private__], add)
    elif isinstance(value, Mapping):
        _walk(list(value.items()), add)
    else:
        add(value if isinstance(value, bytes) else pickle.dumps(value))
