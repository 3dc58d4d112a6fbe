"""The command line. Each command is one file, and imports what it needs only when it runs."""

import atexit
import gc
import os
import signal
import sys

import typer

from haloband.cli import batch, info, plan, run, serve
from haloband.planner.errors import HalobandError, RefusedError

FAILED, REFUSED = 1, 2

app = typer.Typer(
    help="Exact, fast convolution of images too large for memory.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command()(run.run)
app.command()(plan.plan)
app.command()(batch.batch)
app.command()(serve.serve)
app.command()(info.info)


def main() -> None:
    # Ending on request takes the same path as Ctrl-C, which cleans up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Otherwise the interpreter spends 60 ms on a last search for garbage.
    atexit.register(gc.freeze)
    try:
        app(prog_name="haloband")
    except Exception as error:
        if os.environ.get("HALOBAND_TRACEBACK"):
            raise
        cause = str(error)
        if not isinstance(error, HalobandError):
            cause = f"unexpected {error!r}: set HALOBAND_TRACEBACK=1 to see where"
        print(f"haloband: {cause}", file=sys.stderr)
        sys.exit(REFUSED if isinstance(error, RefusedError) else FAILED)
