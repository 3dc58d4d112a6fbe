"""tifffile logs what it finds wrong with a file, and carries on."""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager

DAMAGE = re.compile(
    "invalid (page |value )?offset|corrupted tag list|ImageJ series metadata invalid"
    "|missing (data )?ByteCounts|incorrect Strip"
)
"""What it says when pages or tags are lost."""
_FILTERS = threading.Lock()


@contextmanager
def watching_for_damage() -> Iterator[None]:
    """Keeps this thread's messages off the terminal, and raises if they report lost data."""
    thread, damage = threading.get_ident(), []

    def note(record: logging.LogRecord) -> bool:
        if record.thread == thread and DAMAGE.search(record.getMessage()):
            damage.append(record)
        return record.thread != thread

    logger = logging.getLogger("tifffile")
    # Another thread may be walking the list, so it is replaced rather than changed.
    with _FILTERS:
        logger.filters = [*logger.filters, note]
    try:
        yield
    finally:
        with _FILTERS:
            logger.filters = [other for other in logger.filters if other is not note]
        if damage:
            raise ValueError("parts that its header lists are missing: it is truncated or corrupt")
