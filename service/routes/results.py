"""Results, and links that a browser can download from."""

import hmac
import time
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response

from haloband.service import results
from haloband.service.core import Service
from haloband.service.models import Link
from haloband.service.problems import documented
from haloband.service.routes import BINARY, service_of
from haloband.service.store import Job
from haloband.service.transfer import Download
from haloband.workers.report import Report

router = APIRouter(prefix="/v1", tags=["results"])
links = APIRouter(include_in_schema=False)

LINK_SECONDS = 60
ANY_RESULT: dict[str, Any] = {
    "content": {kind: {"schema": BINARY} for kind in (*results.MEDIA_TYPES.values(), results.OTHER)}
}


def report_of(job: Job) -> Report:
    """Refuses a job that has not succeeded."""
    if job.state != "succeeded" or job.report is None:
        raise HTTPException(409, f"the job has no result: its state is {job.state}")
    return Report.model_validate_json(job.report)


def _download(service: Service, job: Job) -> Download:
    report_of(job)
    if job.target:
        raise HTTPException(409, "the job wrote to its own target: read the result there")
    path, name = service.state.result(job.id), results.result_name(job.name, job.format)
    try:
        found = path.stat()
    except FileNotFoundError:
        raise HTTPException(404, "the result was removed: run the job again") from None
    return Download(
        path, media_type=results.media_type(job.format), filename=name, stat_result=found
    )


@router.head("/jobs/{id}/result", include_in_schema=False)
@router.get(
    "/jobs/{id}/result",
    response_class=Response,
    responses={200: ANY_RESULT, 206: ANY_RESULT} | documented(404, 409, 416),
)
async def get_result(request: Request, id: str) -> Response:
    """The stored result, or the part that `Range` asks for. A Zarr store comes zipped."""
    service = service_of(request)
    return _download(service, service.job(id))


@router.post("/jobs/{id}/link", responses=documented(404, 409))
async def make_link(request: Request, id: str) -> Link:
    """A short-lived link to the stored result, for a browser, which cannot send the token."""
    service = service_of(request)
    _download(service, service.job(id))
    until = str(int(time.time()) + LINK_SECONDS)
    return Link(url=f"/download/{id}/{until}/{_signed(service, id, until)}", seconds=LINK_SECONDS)


@links.get("/download/{id}/{until}/{signature}")
async def follow_link(request: Request, id: str, until: str, signature: str) -> Response:
    service = service_of(request)
    genuine = hmac.compare_digest(signature.encode(), _signed(service, id, until).encode())
    if not genuine or int(until) < time.time():
        raise HTTPException(403, "the link is wrong or has expired: ask for a new one")
    return _download(service, service.job(id))


def _signed(service: Service, job_id: str, until: str) -> str:
    return hmac.new(service.link_key, f"{job_id}/{until}".encode(), "sha256").hexdigest()
