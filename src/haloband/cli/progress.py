"""The progress bar."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float], None]]:
    """Gives a function that takes progress from 0 to 1. Logs get a line for each tenth."""
    if not sys.stderr.isatty():
        yield _log(label)
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(label, total=1.0)
        yield lambda done: bar.update(task, completed=done)


def _log(label: str) -> Callable[[float], None]:
    shown = 0

    def show(done: float) -> None:
        nonlocal shown
        if int(10 * done + 1e-9) > shown:
            shown = int(10 * done + 1e-9)
            print(f"{label}: {10 * shown}%", file=sys.stderr)

    return show
