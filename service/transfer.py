"""Bodies in and files out, within limits and in constant memory."""

import asyncio
import shutil
from collections.abc import AsyncIterator
from pathlib import Path
from typing import BinaryIO

from fastapi import Request
from fastapi.responses import FileResponse
from starlette.exceptions import HTTPException
from starlette.types import Message, Receive, Scope, Send

from haloband.planner.errors import RefusedError
from haloband.service.problems import problem
from haloband.service.settings import LimitError, Limits
from haloband.workers.formats.places import sync
from haloband.workers.formats.raw import start_flush

IDLE_SECONDS = 60
BATCH_BYTES = 2 << 20
"""An upload holds two such batches: one arrives while the other is written."""
RESERVE_BYTES = 256 << 20
"""Uploads leave this much of the disk for the job store."""


async def pieces(request: Request, limits: Limits, name: str) -> AsyncIterator[bytes]:
    """The body, refused as soon as it is known to be over the limit called `name`."""
    stream, size = request.stream(), 0
    try:
        limits.check(name, _declared(request), "the body")
        while True:
            async with asyncio.timeout(IDLE_SECONDS):
                piece = await anext(stream, b"")
            if not piece:
                return
            size += len(piece)
            limits.check(name, size, "the body")
            yield piece
    except LimitError as error:
        raise HTTPException(413, str(error)) from None
    except TimeoutError:
        raise HTTPException(408, f"the body paused for {IDLE_SECONDS} s: send it again") from None


def _declared(request: Request) -> int:
    return int(request.headers.get("content-length", 0))


async def read_body(request: Request, limits: Limits, name: str) -> bytes:
    return b"".join([piece async for piece in pieces(request, limits, name)])


async def save_body(request: Request, limits: Limits, path: Path) -> int:
    """Writes an upload to a new file, and returns its size once it is on the disk."""
    loop, size = asyncio.get_running_loop(), 0
    with path.open("wb", buffering=0) as file:
        batch: list[bytes] = []
        written, writing = 0, None
        try:
            async for piece in pieces(request, limits, "upload"):
                if not size:
                    _check_room(path, _declared(request))
                batch.append(piece)
                size += len(piece)
                if size - written >= BATCH_BYTES:
                    if writing:
                        await writing
                    writing = loop.run_in_executor(None, _append, file, path, batch)
                    batch, written = [], size
        finally:
            if writing:
                await writing
        if not size:
            raise RefusedError("the file is empty: send its bytes as the body")

        def finish() -> None:
            _append(file, path, batch)
            sync([path, path.parent, path.parent.parent])

        await asyncio.to_thread(finish)
    return size


def _check_room(path: Path, size: int) -> None:
    if size + RESERVE_BYTES > shutil.disk_usage(path.parent).free:
        raise HTTPException(413, "the service's disk has no room: delete some jobs or files")


def _append(file: BinaryIO, path: Path, batch: list[bytes]) -> None:
    start = file.tell()
    for piece in batch:
        view = memoryview(piece)
        while view:
            view = view[file.write(view) :]
    _check_room(path, 0)
    # The disk starts on these bytes now, so that the final sync has little left to do.
    start_flush(file.fileno(), start, file.tell() - start)


class Download(FileResponse):
    """A file with ranges, whose refusals of a range are problem documents too."""

    chunk_size = 1 << 20

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refused = False

        async def send_or_replace(message: Message) -> None:
            nonlocal refused
            if (status := message.get("status", 0)) >= 400:
                refused = True
                size = self.headers["content-length"]
                detail = f"cannot give that range of {size} bytes: write Range: bytes=FIRST-LAST"
                answer = problem(status, detail, {"Content-Range": f"bytes */{size}"})
                await answer(scope, receive, send)
            elif not refused:
                await send(message)

        await super().__call__(scope, receive, send_or_replace)
