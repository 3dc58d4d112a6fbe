"""Getting a job's source, kernels and models to a service."""

import contextlib
import io
import json
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from haloband.client.connection import Connection
from haloband.client.job import Progress
from haloband.pipeline import Pipeline
from haloband.planner.errors import RefusedError
from haloband.planner.onnx.model import Model
from haloband.planner.steps.base import Step
from haloband.service.results import pack
from haloband.service.state import FILE_ID
from haloband.workers.formats.faults import explained
from haloband.workers.formats.places import LocalPlace, Location, locate
from haloband.workers.formats.staging import ZARR_MARKS
from haloband.workers.formats.table import sides_read

ON_SERVER = "server:"
PIECE_BYTES = 1 << 20


def remote_name(location: Location) -> str | None:
    """What the service calls `location`; None if it is a file on this machine."""
    if not isinstance(location, str):
        return None
    if location.startswith(ON_SERVER):
        return location.removeprefix(ON_SERVER)
    return location if FILE_ID.fullmatch(location) or re.match(r"\w+://", location) else None


@dataclass
class Sender:
    connection: Connection
    sent: list[str] = field(default_factory=list)
    """The ids of its uploads."""

    def reference(self, location: Location, progress: Progress = None) -> str:
        return remote_name(location) or self.upload(location, progress)

    def step(self, step: Step) -> dict[str, Any]:
        """`step` as JSON, with its arrays and local files uploaded."""
        if not any(map(remote_name, step.files().values())):
            (step,) = Pipeline([step]).steps
        files = {name: getattr(step, name) for name in step.file_arguments}
        values = json.loads(step.model_dump_json(exclude=set(files), exclude_defaults=True))
        for name, content in files.items():
            if isinstance(content, np.ndarray):
                np.save(file := io.BytesIO(), content, allow_pickle=False)
                values[name] = self._send(file, f"{name}.npy", None)
            elif isinstance(content, Model):
                from haloband.client.networks import serialised

                values[name] = self._send(io.BytesIO(serialised(content)), f"{name}.onnx", None)
            elif content is not None:
                values[name] = self.reference(content)
        return {"op": step.op, **values}

    def upload(self, location: Location, progress: Progress = None) -> str:
        """Side files go with their image, and coordinates with an array of a dataset."""
        with explained(RefusedError, "read", location), contextlib.ExitStack() as stack:
            path = packed = Path(location).expanduser()
            if path.is_dir():
                packed = _packed(path, Path(stack.enter_context(tempfile.TemporaryDirectory())))
            name = os.fsencode(path.absolute().name).decode(errors="replace")
            file_id = self._send(stack.enter_context(packed.open("rb")), name, progress)
            for side, place in sides_read(locate(path)).items():
                with Path(place.address).open("rb") as file:
                    if file.peek(1):
                        self._transfer("PUT", f"files/{file_id}/{side}", file, place.name, None)
            return file_id

    def _send(self, file: BinaryIO, name: str, progress: Progress) -> str:
        self.sent.append(self._transfer("POST", "files", file, name, progress)["id"])
        return self.sent[-1]

    def _transfer(
        self, method: str, route: str, file: BinaryIO, name: str, progress: Progress
    ) -> Any:
        size = file.seek(0, os.SEEK_END)
        # A refusal would otherwise be heard only after the whole file had been sent.
        if size > PIECE_BYTES and size > (limit := self.connection.call("GET", "limits")["upload"]):
            raise RefusedError(f"{name!r} has {size} bytes and the service takes up to {limit}")

        def pieces() -> Iterator[bytes]:
            file.seek(0)
            while piece := file.read(PIECE_BYTES):
                yield piece
                if progress:
                    progress(file.tell() / size)

        def attempt() -> Any:
            headers = {"Content-Length": str(size), "Content-Type": "application/octet-stream"}
            return self.connection.call_once(
                method, route, params={"name": name}, headers=headers, content=pieces()
            )

        return self.connection.persist(attempt)

    def withdraw(self) -> None:
        """Removes its uploads. Any that stay will expire."""
        while self.sent:
            self.connection.tidy("DELETE", f"files/{self.sent.pop()}")


def _packed(store: Path, scratch: Path) -> Path:
    if not any((store / mark).exists() for mark in ZARR_MARKS):
        raise ValueError("it is a folder that is not a Zarr store")
    from haloband.workers.formats.zarr.read import as_own_dataset

    pack(as_own_dataset(LocalPlace(store.resolve()), scratch / "group"), scratch / "store.zip")
    return scratch / "store.zip"
