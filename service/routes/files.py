"""Uploads."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request, Response

from haloband.service import metrics
from haloband.service.models import StoredFile
from haloband.service.problems import documented
from haloband.service.routes import RAW_BODY, service_of
from haloband.service.state import new_id
from haloband.service.store import Upload
from haloband.service.transfer import save_body
from haloband.workers.formats.gdal.names import Side, side_names
from haloband.workers.formats.places import sync

router = APIRouter(prefix="/v1", tags=["files"])

NO_FILE = "there is no such file: it may have been deleted, or have expired"
NEEDED = "an unfinished job needs this file: wait for it, or cancel it"


@router.post("/files", status_code=201, openapi_extra=RAW_BODY, responses=documented(408, 413))
async def upload_file(
    request: Request,
    name: Annotated[str, Query(min_length=1, max_length=255, examples=["scene.tif"])] = "upload",
) -> StoredFile:
    """Stores the raw body: an image, a zipped Zarr store, a kernel or a model.

    Kernels and models are read by the suffix of `name`, and images by their first bytes.
    """
    service, file_id = service_of(request), new_id("file")
    try:
        service.state.folder(file_id).mkdir()
        size = await save_body(request, service.limits, service.state.upload(file_id, name))
        await service.scheduler.write(service.store.add_upload, Upload(file_id, name, size))
    except Exception:
        await asyncio.to_thread(service.state.remove, file_id)
        raise
    metrics.UPLOADED.inc(size)
    return StoredFile(id=file_id, name=name, size=size)


@router.put(
    "/files/{id}/{side}",
    status_code=204,
    openapi_extra=RAW_BODY,
    responses=documented(404, 408, 409, 413),
)
async def upload_side_file(request: Request, id: str, side: Side) -> Response:
    """Stores the raw body beside an uploaded image, as one of GDAL's side files.

    `wld` stands for any world file, and `rpb` also for `_rpc.txt`.
    """
    service = service_of(request)
    if not (upload := service.store.upload(id)):
        raise HTTPException(404, NO_FILE)
    image = service.state.upload(id, upload.name)
    path, draft = image.with_name(side_names(image.name)[side][0]), image.with_name(new_id("draft"))
    try:
        metrics.UPLOADED.inc(await save_body(request, service.limits, draft))
        if service.store.is_needed(id):
            raise HTTPException(409, NEEDED)
        draft.replace(path)
        await asyncio.to_thread(sync, [path.parent])
    except FileNotFoundError:
        raise HTTPException(404, NO_FILE) from None
    finally:
        draft.unlink(missing_ok=True)
    return Response(status_code=204)


@router.delete("/files/{id}", status_code=204, responses=documented(404, 409))
def delete_file(request: Request, id: str) -> Response:
    """Removes an upload before it expires."""
    service = service_of(request)
    if service.keeper.remove_upload(id):
        return Response(status_code=204)
    if service.store.upload(id):
        raise HTTPException(409, NEEDED)
    raise HTTPException(404, NO_FILE)
