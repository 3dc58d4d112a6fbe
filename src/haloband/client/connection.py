"""Requests that outlast a full queue, a dropped connection and a restart of the service."""

import random
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import httpx

from haloband.planner.errors import HalobandError, JobError, RefusedError

T = TypeVar("T")

TEMPORARY = {408, 429, 502, 503, 504}
FIRST_CONTACT = 5.0
"""Seconds of patience with a service that has never answered: its address may be wrong."""
LONGEST_PAUSE = 2.0
TIDY_SECONDS = 5.0
TIMEOUT = httpx.Timeout(300, connect=10)


class Unavailable(Exception):
    """Worth trying again, no sooner than `after` seconds from now."""

    def __init__(self, cause: str, after: float = 0) -> None:
        super().__init__(cause)
        self.after = after


class Connection:
    def __init__(self, url: str, token: str, patience: float) -> None:
        if not (token.isascii() and token.isprintable()):
            raise RefusedError("the token must be printable ASCII: copy it again")
        try:
            address = httpx.URL(url)
        except httpx.InvalidURL:
            address = httpx.URL()
        if address.scheme not in ("http", "https") or not address.host:
            raise RefusedError(f"{url!r} is not a service's URL: write it as http://127.0.0.1:8000")
        headers = {"Authorization": f"Bearer {token}"}
        self._http = httpx.Client(base_url=address, headers=headers, timeout=TIMEOUT)
        self._url, self._patience, self._met = url, patience, False
        self.close = weakref.finalize(self, self._http.close)

    @contextmanager
    def stream(self, method: str, path: str, **arguments: Any) -> Iterator[httpx.Response]:
        """One try. Gives a response that is a success."""
        with self._http.stream(method, f"v1/{path}", **arguments) as response:
            self._met = True
            if not response.is_success:
                response.read()
                raise _fault(response)
            yield response

    def call(self, method: str, path: str, **arguments: Any) -> Any:
        """The JSON of the answer, after as many tries as it takes."""
        return self.persist(lambda: self.call_once(method, path, **arguments))

    def call_once(self, method: str, path: str, **arguments: Any) -> Any:
        with self.stream(method, path, **arguments) as response:
            try:
                return response.json() if response.read() else None
            except ValueError:
                raise RefusedError(
                    f"{self._url} is not a haloband service: check the URL"
                ) from None

    def tidy(self, method: str, path: str) -> None:
        """One short try at cleaning up, whose failure must not hide the outcome of a job."""
        with suppress(HalobandError, Unavailable, httpx.TransportError):
            self.call_once(method, path, timeout=TIDY_SECONDS)

    def persist(self, attempt: Callable[[], T], headway: Callable[[], object] = lambda: 0) -> T:
        """Repeats `attempt` until it works. Patience starts anew whenever `headway` changes."""
        mark, since, pause = None, 0.0, 0.0
        while True:
            try:
                return attempt()
            except (httpx.TransportError, Unavailable) as error:
                if mark != (mark := headway()):
                    since, pause = time.monotonic(), 0.05
                patience = self._patience if self._met else min(self._patience, FIRST_CONTACT)
                left = since + patience - time.monotonic()
                if left <= 0:
                    cause = str(error) or type(error).__name__
                    raise JobError(
                        f"gave up on {self._url} after {patience:g} s: {cause}"
                    ) from None
                wait = max(getattr(error, "after", 0), pause) * random.uniform(1, 1.5)
                time.sleep(min(wait, left))
                pause = min(2 * pause, LONGEST_PAUSE)


def _fault(response: httpx.Response) -> Exception:
    try:
        detail = str(response.json()["detail"])
    except (ValueError, KeyError, TypeError):
        detail = f"{response.url.copy_with(query=None)} answered {response.status_code}"
    if response.status_code in TEMPORARY:
        after = response.headers.get("Retry-After", "")
        return Unavailable(detail, int(after) if after.isdecimal() else 0)
    if response.status_code == httpx.codes.UNAUTHORIZED:
        return RefusedError("the service refused the token: set HALOBAND_TOKEN to the service's")
    return JobError(detail) if response.is_server_error else RefusedError(detail)
