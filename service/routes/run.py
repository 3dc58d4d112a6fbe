"""An image in and its result out, in one request."""

import json
from typing import Any
from urllib.parse import quote

import anyio
from fastapi import APIRouter, Request, Response

from haloband.planner.errors import RefusedError
from haloband.planner.options import Options
from haloband.service import results
from haloband.service.instant import run_now
from haloband.service.models import REPORT_HEADER
from haloband.service.problems import documented
from haloband.service.routes import RAW_BODY, service_of
from haloband.service.routes.results import ANY_RESULT
from haloband.service.schemas import SERVER_OPTIONS
from haloband.service.transfer import read_body

router = APIRouter(prefix="/v1", tags=["run"])

TEXT = {"type": "string"}
PARAMETERS: list[dict[str, Any]] = [
    {"name": "name", "description": "Of the image.", "schema": TEXT, "example": "in.png"},
    {
        "name": "step",
        "description": "As on the command line; once for each step.",
        "required": True,
        "schema": {"type": "array", "items": TEXT, "minItems": 1},
        "example": ["gaussian:sigma=2"],
    },
    *(
        {"name": name, "description": field.description, "schema": TEXT}
        for name, field in Options.model_fields.items()
        if name not in SERVER_OPTIONS
    ),
]
REPORT = {REPORT_HEADER: {"description": "The report, as JSON.", "required": True, "schema": TEXT}}


@router.post(
    "/run",
    response_class=Response,
    openapi_extra=RAW_BODY | {"parameters": [each | {"in": "query"} for each in PARAMETERS]},
    responses={200: ANY_RESULT | {"headers": REPORT}} | documented(408, 413),
)
async def run_image(request: Request) -> Response:
    """Runs steps on a small image while the caller waits. Nothing is queued or kept."""
    service, query = service_of(request), request.query_params
    steps = query.getlist("step")
    values = {key: value for key, value in query.items() if key != "step"}
    if not steps or len(steps) + len(values) != len(query.multi_items()):
        raise RefusedError(
            "give step at least once, as in step=sobel, and each option at most once"
        )
    name = values.pop("name", "image")
    async with service.runs:
        body = await read_body(request, service.limits, "run_upload")
        content, report = await anyio.to_thread.run_sync(
            run_now, body, name, steps, values, service.references()
        )
    file = quote(results.result_name(name, report.format))
    headers = {
        REPORT_HEADER: json.dumps(report.model_dump(mode="json")),
        "Content-Disposition": f"attachment; filename*=utf-8''{file}",
    }
    return Response(content, headers=headers, media_type=results.media_type(report.format))
