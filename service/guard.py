"""Who may ask: the host, origin and token checks, made before any body is read."""

import hmac
import ipaddress
import re
import socket

from fastapi import Response
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from haloband.service.problems import problem
from haloband.service.settings import Settings

AUTHORITY = re.compile(r"(?:\[(?P<six>[0-9a-f:.]+)\]|(?P<name>[\w.-]+))(?::\d{1,5})?")
SAFE_HEADERS = [
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (
        b"content-security-policy",
        b"default-src 'self'; img-src 'self' blob: data:; style-src 'self' 'unsafe-inline'; "
        b"base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
]


def _host_name(authority: str) -> str:
    match = AUTHORITY.fullmatch(authority)
    return match["six"] or match["name"] if match else ""


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def is_loopback(name: str) -> bool:
    address = _address(name)
    return address.is_loopback if address else name == "localhost"


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings, token: str) -> None:
        self._app, self._token = app, token.encode()
        self._public = not is_loopback(settings.host)
        self._given = {name.lower() for name in settings.allow_hosts}
        own = [settings.host, socket.gethostname()] if self._public else ["127.0.0.1"]
        self._names = {"localhost", *map(str.lower, own), *self._given}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_safely(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *SAFE_HEADERS]
            await send(message)

        handler = self._refusal(scope["path"], Headers(scope=scope)) or self._app
        return await handler(scope, receive, send_safely)

    def _refusal(self, path: str, headers: Headers) -> Response | None:
        host = headers.get("host", "").lower()
        if not self._is_ours(_host_name(host)):
            return problem(400, f"{host!r} is not this service: start it with --allow-host NAME")
        if "origin" in headers:
            origin = headers["origin"].lower().partition("://")[2]
            # A proxy may replace Host, and then only the operator knows the page's name.
            if origin != host and _host_name(origin) not in self._given:
                return problem(403, "requests from other sites' pages are refused")
        if path.startswith("/v1"):
            scheme, _, token = headers.get("authorization", "").partition(" ")
            given = token.strip().encode("latin-1")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given, self._token):
                detail = "the token is missing or wrong: send Authorization: Bearer TOKEN"
                return problem(401, detail, {"WWW-Authenticate": "Bearer"})
        return None

    def _is_ours(self, name: str) -> bool:
        """Another site can point its own name at this machine, but not a bare address."""
        return name in self._names or is_loopback(name) or (self._public and bool(_address(name)))
