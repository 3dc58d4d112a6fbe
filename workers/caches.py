"""Where compiled leaves and tuning choices are kept."""

import atexit
import functools
import os
import shutil
import tempfile
from pathlib import Path

import platformdirs


@functools.cache
def folder(name: str) -> Path:
    """A folder that only this user can write to, since its files are run."""
    path = Path(os.environ.get("HALOBAND_CACHE_DIR") or platformdirs.user_cache_dir("haloband"))
    path /= name
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.stat()
        if status.st_uid == os.getuid() and not status.st_mode & 0o022 and os.access(path, os.W_OK):
            return path
    except OSError:
        pass
    private = tempfile.mkdtemp(prefix=f"haloband-{name}-")
    atexit.register(shutil.rmtree, private, ignore_errors=True)
    return Path(private)
