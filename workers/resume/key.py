"""The key of a job: jobs with equal keys have equal results."""

import functools
import hashlib
import pickle
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from typing import Any

import numpy as np
from pydantic import BaseModel

from haloband.planner.errors import RefusedError
from haloband.planner.options import Options
from haloband.workers.cpu.unit import host_unit
from haloband.workers.devices import gpus
from haloband.workers.formats.faults import explained
from haloband.workers.formats.places import Place

NO_EFFECT = {"cluster", "workers", "bands", "memory", "device_memory", "overwrite", "scratch"}
"""Options that never change a result. A new option is part of the key until it is listed here."""
BITS = "0.1.0"
"""The version since which results have had the same bits. Older parts would leave seams."""


def job_key(source: Place, steps: str, options: Options) -> str:
    """Reads no pixels. `steps` is the `digest` of steps that hold the contents of their files."""
    with explained(RefusedError, "read", source):
        stamp = source.address, stamp_of(source)
    unit = host_unit().name if options.device == "cpu" else sorted(set(gpus()))
    return digest([BITS, unit, stamp, steps, options.model_dump_json(exclude=NO_EFFECT)])


def stamp_of(place: Place, *, moved: bool = False) -> str:
    """Changes when the file does, or any file of a store. With `moved`, not when it is renamed."""
    # A sum needs no order, so the names of a million chunks need not be held or sorted.
    stamps = (stamp._replace(touched=0) if moved else stamp for stamp in place.stamps())
    hashes = (hashlib.sha256(ascii(stamp).encode()).digest() for stamp in stamps)
    return f"{sum(map(int.from_bytes, hashes)):x}"


@functools.cache
def product_version() -> str:
    return version("haloband")


def digest(value: Any) -> str:
    found = hashlib.sha256()
    for part in _parts(value):
        found.update(len(part).to_bytes(8))
        found.update(part)
    return found.hexdigest()


def _parts(value: Any) -> Iterator[bytes | memoryview]:
    """Unlike a pickle, these do not depend on which equal objects are one object."""
    yield type(value).__name__.encode()
    if isinstance(value, BaseModel):
        yield from _parts([dict(value), value.__pydantic_private__])
    elif isinstance(value, Mapping):
        yield from _parts(list(value.items()))
    elif isinstance(value, list | tuple):
        yield str(len(value)).encode()
        for item in value:
            yield from _parts(item)
    elif isinstance(value, np.ndarray):
        yield f"{value.dtype.str}{value.shape}".encode()
        yield np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
    elif isinstance(value, bytes):
        yield value
    elif isinstance(value, str | int | float | None):
        yield ascii(value).encode()
    else:
        yield pickle.dumps(value)
