"""What needs no token: the page, the API reference, the probes and the metrics."""

from pathlib import Path

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import FileResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from haloband.service import metrics
from haloband.service.problems import documented
from haloband.service.routes import service_of

router = APIRouter(tags=["health"], responses=documented(400, 403))

PAGE = Path(__file__).parent.parent / "page"
FRESH = {"Cache-Control": "no-cache"}


@router.get("/", include_in_schema=False)
async def page() -> Response:
    return FileResponse(PAGE / "index.html", headers=FRESH)


@router.get("/docs", include_in_schema=False)
async def reference() -> Response:
    return FileResponse(PAGE / "docs.html", headers=FRESH)


@router.get("/healthz")
async def healthz() -> dict[str, str]:
    """Whether the service answers."""
    return {"status": "ok"}


@router.get("/readyz", responses=documented(503))
async def readyz(request: Request) -> dict[str, str]:
    """Whether Ray is up, with warm actors. Jobs are accepted and queued even when it is not."""
    scheduler = service_of(request).scheduler
    if scheduler.closing or not scheduler.driver.ready:
        raise HTTPException(503, "Ray is not up: try again shortly", {"Retry-After": "1"})
    return {"status": "ready"}


@router.get("/metrics", response_class=PlainTextResponse)
async def get_metrics() -> Response:
    """Metrics for Prometheus."""
    return Response(generate_latest(metrics.REGISTRY), media_type=CONTENT_TYPE_PLAIN_0_0_4)
