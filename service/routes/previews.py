"""Thumbnails of a job's source and result, each made once."""

import json
from contextlib import suppress
from typing import Annotated, Literal

import anyio
from fastapi import APIRouter, HTTPException, Query, Request, Response

from haloband.planner.options import Options
from haloband.service.admission import check_source
from haloband.service.core import Service
from haloband.service.preview import own_axes, thumbnail
from haloband.service.problems import documented
from haloband.service.requests import parse_request
from haloband.service.routes import BINARY, service_of
from haloband.service.routes.results import report_of
from haloband.service.state import new_id
from haloband.service.store import Job
from haloband.workers.formats.places import locate
from haloband.workers.formats.source import open_source

router = APIRouter(prefix="/v1", tags=["results"])


@router.get(
    "/jobs/{id}/preview",
    response_class=Response,
    responses={200: {"content": {"image/png": {"schema": BINARY}}}} | documented(404, 409),
)
async def get_preview(
    request: Request, id: str, of: Annotated[Literal["result", "source"], Query()] = "result"
) -> Response:
    """A PNG thumbnail of the first frame of the job's result, or of its source."""
    service = service_of(request)
    job = service.job(id)
    picture = await anyio.to_thread.run_sync(_preview, service, job, of, limiter=service.previews)
    return Response(picture, media_type="image/png")


def _preview(service: Service, job: Job, of: str) -> bytes:
    kept = service.state.folder(job.id) / f"{of}.png"
    with suppress(FileNotFoundError):
        return kept.read_bytes()
    references, body = service.references(), service.store.request(job.id)
    if body is None:
        raise HTTPException(404, "the job was deleted")
    asked = parse_request(json.loads(body), service.limits)
    with references.in_callers_terms():
        if of == "source":
            location = references.image(asked.source)
            options = asked.options.model_copy(update={"axes": job.axes})
        else:
            report = report_of(job)
            stored = references.name(service.state.result(job.id), "result")
            location = references.source(asked.target) if asked.target else stored
            options = Options(axes=own_axes(locate(location)) or report.axes)
        source = open_source(locate(location), options, None)
        check_source(source, service.limits)
        picture = thumbnail(source, eight_bit=job.eight_bit)
    with suppress(FileNotFoundError):
        draft = kept.with_name(new_id("draft"))
        draft.write_bytes(picture)
        draft.replace(kept)
    return picture
