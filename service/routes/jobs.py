"""Submitting, following and ending jobs."""

import asyncio
import json
from collections.abc import AsyncIterable
from typing import Annotated

from fastapi import APIRouter, Depends, Header, HTTPException, Query, Request, Response
from fastapi.sse import EventSourceResponse

from haloband.service.models import JobPage, JobStatus, State
from haloband.service.problems import documented
from haloband.service.routes import service_of
from haloband.service.schemas import EXAMPLES
from haloband.service.settings import Limits
from haloband.service.store import Job
from haloband.service.transfer import read_body

router = APIRouter(prefix="/v1", tags=["jobs"])

LAST = (1 << 63) - 1
JOB_BODY = {
    "requestBody": {
        "required": True,
        "content": {
            "application/json": {
                "schema": {"$ref": "#/components/schemas/JobRequest"},
                "examples": EXAMPLES,
            }
        },
    }
}
LOCATION = {"Location": {"required": True, "schema": {"type": "string"}}}


async def known_job(request: Request, id: str) -> Job:
    return service_of(request).job(id)


@router.post(
    "/jobs",
    status_code=202,
    openapi_extra=JOB_BODY,
    responses={202: {"headers": LOCATION}} | documented(408, 409, 413, 429),
)
async def submit_job(
    request: Request,
    response: Response,
    idempotency_key: Annotated[str, Header(max_length=255)] = "",
) -> JobStatus:
    """Checks a job and queues it. Once accepted, it survives a restart of the service.

    The same body under the same `Idempotency-Key` gives the same job, for as long as that is kept.
    """
    service = service_of(request)
    job = await service.submit(
        await read_body(request, service.limits, "body"), idempotency_key or None
    )
    response.headers["Location"] = f"/v1/jobs/{job.id}"
    return service.status(job)


@router.post(
    "/plan",
    openapi_extra=JOB_BODY,
    response_model=dict[str, object],
    responses=documented(408, 413),
)
async def plan_job(request: Request) -> Response:
    """How a job would run, as `haloband plan --json` shows it. Reads no pixels."""
    service = service_of(request)
    plan = await service.planning(service.plan, await read_body(request, service.limits, "body"))
    return Response(json.dumps(plan), media_type="application/json")


@router.get("/limits")
async def get_limits(request: Request) -> Limits:
    """What one request may ask of this service."""
    return service_of(request).limits


@router.get("/jobs")
async def list_jobs(
    request: Request,
    limit: Annotated[int, Query(ge=1, le=500)] = 50,
    cursor: Annotated[int | None, Query(ge=0, lt=1 << 53)] = None,
    state: State | None = None,
) -> JobPage:
    """A page of jobs, newest first."""
    service = service_of(request)
    jobs = service.store.page(limit + 1, LAST if cursor is None else cursor, state)
    statuses = [service.status(job, bands=False) for job in jobs[:limit]]
    return JobPage(jobs=statuses, next=jobs[limit - 1].number if len(jobs) > limit else None)


@router.get("/jobs/{id}", responses=documented(404))
async def get_job(request: Request, id: str) -> JobStatus:
    """A job's state and progress, and its report or error."""
    service = service_of(request)
    return service.status(service.job(id))


@router.get("/jobs/{id}/events", response_class=EventSourceResponse, responses=documented(404))
async def follow_job(
    request: Request, known: Annotated[Job, Depends(known_job)]
) -> AsyncIterable[JobStatus]:
    """The job's status now and at each change, until it ends or the service stops."""
    service, last = service_of(request), None
    while job := service.store.job(known.id):
        live = service.scheduler.live.get(job.id)
        changed, status = live and live.changed, service.status(job)
        if status != last:
            yield (last := status)
        if status.done or not changed or service.scheduler.closing:
            return
        await changed.wait()


@router.post("/jobs/{id}/cancel", responses=documented(404, 409))
async def cancel_job(request: Request, id: str) -> JobStatus:
    """Stops a job. Nothing appears at its target."""
    service = service_of(request)
    await service.scheduler.cancel(id)
    job = service.job(id)
    if job.state != "cancelled":
        stage = "is being published" if job.state in ("queued", "running") else f"has {job.state}"
        raise HTTPException(409, f"too late to cancel: the job {stage}")
    return service.status(job)


@router.delete("/jobs/{id}", status_code=204, responses=documented(404, 409))
async def delete_job(request: Request, id: str) -> Response:
    """Stops a job, and removes it with its stored result. A caller's own target stays."""
    service = service_of(request)
    await service.scheduler.cancel(service.job(id).id)
    if id in service.scheduler.live:
        raise HTTPException(409, "the job's result is being published: try again in a moment")
    await asyncio.to_thread(service.keeper.remove_job, id)
    return Response(status_code=204)
