"""What a request may name: uploads, paths under the data root, and URLs under allowed prefixes."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from haloband.planner.errors import HalobandError, RefusedError
from haloband.service.settings import Settings
from haloband.service.state import FILE_ID, StateFolder, plain_name
from haloband.service.store import Store
from haloband.workers.formats.faults import explained
from haloband.workers.formats.places import check_confined, locate
from haloband.workers.formats.table import sides_read

URL = re.compile(r"\w[\w+.-]*://")
CLIMBS = re.compile(r"(^|/)\.\.?(/|$)|//|\\|%(2e|2f|5c)", re.IGNORECASE)
"""What some server behind a URL might read as a way out of its prefix."""


@dataclass
class References:
    """Resolves the references of one request, and remembers them."""

    settings: Settings
    store: Store
    uploads: set[str] = field(default_factory=set)
    names: dict[str, str] = field(default_factory=dict)
    """What the caller calls each location."""
    _step_bytes: int = 0

    def image(self, reference: str) -> str:
        """As `source`, but a link stays a link, since side files lie beside that."""
        location, root = self.source(reference), self.settings.data_root
        if root is None or URL.match(reference) or FILE_ID.fullmatch(reference):
            return location
        named = locate(root / reference).named
        return self._with_sides(named, reference) if root in Path(named).parents else location

    def source(self, reference: str) -> str:
        if not FILE_ID.fullmatch(reference):
            return self._with_sides(self._location(reference), reference)
        upload = self.store.upload(reference)
        if upload is None:
            raise RefusedError(f"{reference} does not exist, or has expired: upload it again")
        self.uploads.add(reference)
        return self.name(
            StateFolder(self.settings.state_dir).upload(reference, upload.name), upload.name
        )

    def target(self, reference: str) -> str:
        if FILE_ID.fullmatch(reference):
            raise RefusedError("an upload cannot be a target: leave target out to store the result")
        return self._location(reference)

    def step_file(self, reference: str, scratch: Path) -> str:
        """The local path of a kernel or a model. One at a URL is fetched into `scratch`."""
        location = self.source(reference)
        place, name = locate(location), self.names[location]
        with explained(RefusedError, "read", name):
            if not place.is_file():
                raise ValueError("there is no such file")
            with closing(place.open()) as blob:
                self._step_bytes += blob.size
                self.settings.limits.check("step_files", self._step_bytes, "kernels and models")
                if not URL.match(location):
                    return location
                copy = scratch / str(len(self.names)) / plain_name(name)
                copy.parent.mkdir(parents=True, exist_ok=True)
                with copy.open("wb") as file:
                    shutil.copyfileobj(blob.stream, file, 4 << 20)
        return self.name(copy, name)

    def name(self, location: str | Path, name: str) -> str:
        self.names[str(location)] = name
        return str(location)

    @contextmanager
    def in_callers_terms(self) -> Iterator[None]:
        """Errors name files as the caller did, and keep the server's folders to themselves."""
        try:
            yield
        except HalobandError as error:
            names = {repr(location): repr(name) for location, name in self.names.items()}
            names |= {f"{root}/": "" for root in (self.settings.data_root,) if root}
            names |= {f"{self.settings.state_dir}/": ""}
            plain = {plain_name(name): name for name in self.names.values()}
            pattern = "|".join([*map(re.escape, names), *(f"^{re.escape(n)}" for n in plain)])
            names |= plain
            error.args = (re.sub(pattern, lambda match: names[match[0]], str(error)),)
            raise

    def _location(self, reference: str) -> str:
        if not reference.isprintable():
            raise RefusedError(f"{reference!r} holds a control character: use another name")
        return self.name((self._url if URL.match(reference) else self._path)(reference), reference)

    def _with_sides(self, location: str, reference: str) -> str:
        """Refuses an image whose side files lead out of the data root."""
        if self.settings.data_root and not URL.match(location):
            with explained(RefusedError, "read", reference):
                for side in sides_read(locate(location)).values():
                    check_confined(Path(side.address), self.settings.data_root)
        return self.name(location, reference)

    def _url(self, url: str) -> str:
        prefixes = tuple(f"{prefix.rstrip('/')}/" for prefix in self.settings.allow_urls)
        if not f"{url}/".startswith(prefixes) or CLIMBS.search(url.partition("://")[2]):
            raise RefusedError(
                f"{url!r} is not under an allowed prefix: upload the file, "
                "or start the service with --allow-url"
            )
        return url.rstrip("/")

    def _path(self, text: str) -> str:
        root = self.settings.data_root
        if root is None:
            raise RefusedError(
                f"{text!r} is not a file id: upload the file, or start the service with --data-root"
            )
        with explained(RefusedError, "use", text):
            real = Path(os.path.realpath(root / text))
            # A loop of links stops `realpath` early, which may leave links in the rest.
            if not real.is_relative_to(root) or real != Path(os.path.realpath(real)):
                raise RefusedError(f"{text!r} leads outside the data root: name a path under it")
            if real == root:
                raise RefusedError(f"{text!r} is the data root itself: name a file in it")
            check_confined(real, root)
        return str(real)
