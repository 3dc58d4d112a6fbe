"""Every error leaves as an RFC 9457 problem document."""

import errno
import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from haloband.planner.errors import HalobandError
from haloband.service.models import Problem

MEDIA_TYPE = "application/problem+json"
LONGEST_DETAIL = 1000
MEANINGS = {
    400: "The request is malformed, or its Host is not this service's.",
    401: "The token is missing or wrong.",
    403: "The request comes from another site's page.",
    404: "There is no such file or job.",
    408: "The body stopped arriving.",
    409: "The job or file is not in a state that allows this.",
    413: "The body is over a limit.",
    416: "The range lies outside the result.",
    422: "The request is refused; `detail` names the cause and the remedy.",
    429: "The queue is full; try again after `Retry-After` seconds.",
    503: "Ray is starting, or the service is stopping.",
}


def problem(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    title = HTTPStatus(status).phrase
    document = Problem.model_construct(title=title, status=status, detail=detail[:LONGEST_DETAIL])
    return Response(json.dumps(dict(document)), status, headers, MEDIA_TYPE)


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """The OpenAPI responses for these errors."""
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {status: {"description": MEANINGS[status], "content": content} for status in statuses}


async def _answer(request: Request, error: Exception) -> Response:
    match error:
        case HTTPException(status_code=405):
            # Starlette names the methods of one route, and a path may have several routes.
            path = getattr(request.scope.get("route"), "path", "")
            methods = {*map(str.upper, request.app.openapi()["paths"].get(path) or ["get"])}
            allowed = ", ".join(sorted(methods | {"HEAD"} if "GET" in methods else methods))
            return problem(405, f"this path takes {allowed}", {"Allow": allowed})
        case HTTPException():
            return problem(error.status_code, error.detail, error.headers)
        case RequestValidationError():
            fault = error.errors()[0]
            return problem(422, f"{' '.join(map(str, fault['loc'][:2]))}: {fault['msg']}")
        case HalobandError():
            return problem(422, str(error))
        case ClientDisconnect():
            return problem(400, "the body ended early")
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return problem(507, "the service's disk is full: delete some jobs or files")
    return problem(500, "the service failed: its log has the cause")


def install(app: FastAPI) -> None:
    for kind in (HTTPException, RequestValidationError, HalobandError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _answer)
