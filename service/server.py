"""Starting and stopping the service."""

import contextlib
import socket
import sqlite3
import sys
from urllib.parse import quote

import uvicorn
from filelock import FileLock, Timeout

from haloband.planner.errors import RefusedError
from haloband.service.app import make_app
from haloband.service.core import Service
from haloband.service.logs import log, log_to_stderr
from haloband.service.settings import Settings
from haloband.service.state import StateFolder
from haloband.service.store import Store

REQUEST_GRACE = 5
"""Seconds that open requests get once the service is asked to stop."""
KEEP_ALIVE = 75
"""Longer than clients and proxies keep an idle connection, so that they close it first."""


class Server(uvicorn.Server):
    def __init__(self, service: Service, token: str) -> None:
        config = uvicorn.Config(
            make_app(service, token),
            lifespan="on",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE,
            timeout_graceful_shutdown=REQUEST_GRACE,
        )
        super().__init__(config)
        self._service = service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.scheduler.drain()
        await super().shutdown(sockets)


def serve(settings: Settings) -> None:
    """Returns after SIGTERM or Ctrl-C."""
    state = StateFolder(settings.state_dir)
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(_listen(settings.host, settings.port))
        try:
            state.create()
            stack.enter_context(FileLock(state.lock("service"), timeout=0))
            token = state.token()
            store = stack.enter_context(contextlib.closing(Store(state.database)))
        except Timeout:
            raise RefusedError(
                f"another service uses the state folder {str(state.path)!r}: set --state-dir"
            ) from None
        except (OSError, sqlite3.Error) as error:
            cause = getattr(error, "strerror", None) or error
            raise RefusedError(
                f"cannot use the state folder {str(state.path)!r}: {cause}"
            ) from None
        log_to_stderr()
        _announce(listener, state, token)
        # Uvicorn raises the signal again once it has stopped.
        with contextlib.suppress(KeyboardInterrupt):
            Server(Service(settings, store), token).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        cause = error.strerror.partition(" (")[0] if error.strerror else error
        raise RefusedError(
            f"cannot listen on {host}:{port}: {cause}; set --host or --port"
        ) from None


def _announce(listener: socket.socket, state: StateFolder, token: str) -> None:
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    log("listening", url=url, state=str(state.path))
    if sys.stdout.isatty():
        print(f"\n  Token: {token}\n  Page:  {url}/#token={quote(token, safe='')}\n", flush=True)
