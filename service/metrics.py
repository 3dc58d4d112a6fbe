"""Prometheus metrics, and the middleware that counts and logs each request."""

import time
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from haloband.service.logs import log
from haloband.service.state import JOB_ID

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

METHODS = {"GET", "HEAD", "POST", "PUT", "DELETE"}
UNLOGGED = {"/healthz", "/readyz", "/metrics"}
JOB_BUCKETS = (0.01, 0.1, 1, 10, 60, 600, 3600, 36000)

REQUESTS = Counter(
    "haloband_requests", "HTTP requests.", ["method", "route", "status"], registry=REGISTRY
)
REQUEST_SECONDS = Histogram(
    "haloband_request_seconds", "Time to answer a request.", ["route"], registry=REGISTRY
)
JOBS = Gauge("haloband_jobs", "Unfinished jobs.", ["state"], registry=REGISTRY)
JOBS_FINISHED = Counter("haloband_jobs_finished", "Finished jobs.", ["state"], registry=REGISTRY)
JOB_SECONDS = Histogram(
    "haloband_job_seconds", "From submission to the end.", buckets=JOB_BUCKETS, registry=REGISTRY
)
UPLOADED = Counter("haloband_uploaded_bytes", "Bytes of stored uploads.", registry=REGISTRY)
CLUSTER_READY = Gauge("haloband_cluster_ready", "1 while Ray takes jobs.", registry=REGISTRY)
RESTARTS = Counter("haloband_driver_restarts", "Losses of the Ray driver.", registry=REGISTRY)


class Observer:
    """Labels are route patterns, so that callers' text reaches neither metrics nor logs."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, status = time.perf_counter(), 500

        async def send_noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            return await self._app(scope, receive, send_noting)
        finally:
            seconds = time.perf_counter() - start
            route = getattr(scope.get("route"), "path", "other")
            method = scope["method"] if scope["method"] in METHODS else "other"
            REQUESTS.labels(method, route, status).inc()
            REQUEST_SECONDS.labels(route).observe(seconds)
            if route not in UNLOGGED:
                job = JOB_ID.search(scope["path"])
                fields: dict[str, Any] = {"method": method, "route": route, "status": status}
                log("request", **fields, seconds=round(seconds, 4), job=job and job[0])
