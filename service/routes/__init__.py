"""The HTTP routes. They translate; the rules live beside this package."""

from typing import Any

from fastapi import Request

from haloband.service.core import Service

BINARY = {"type": "string", "format": "binary"}
RAW_BODY: dict[str, Any] = {
    "requestBody": {"required": True, "content": {"application/octet-stream": {"schema": BINARY}}}
}


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service
