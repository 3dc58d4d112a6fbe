"""`haloband serve`."""

from pathlib import Path
from typing import Annotated

from typer import Option


def serve(
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(help="The port to listen on; 0 picks a free one.")] = 8000,
    state_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Holds the token, jobs, uploads and results.")
    ] = None,
    data_root: Annotated[
        Path | None, Option(metavar="DIR", help="Jobs may read and write under this folder.")
    ] = None,
    cluster: Annotated[
        str, Option(metavar="ADDRESS", help="A Ray cluster to join instead of starting one.")
    ] = "local",
    allow_url: Annotated[
        list[str] | None,
        Option(metavar="PREFIX", help="Jobs may use URLs under s3://bucket/folder."),
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="A host name that callers reach it by.")
    ] = None,
    keep_hours: Annotated[
        float | None, Option(help="How long uploads and finished jobs are kept; 24 by default.")
    ] = None,
    limit: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="Changes a limit, as in upload=1GiB.")
    ] = None,
) -> None:
    """Serve the HTTP API and the web page, running jobs on Ray actors."""
    from haloband.service.server import serve
    from haloband.service.settings import parse_settings

    values = {
        "host": host,
        "port": port,
        "state_dir": state_dir,
        "data_root": data_root,
        "cluster": cluster,
        "allow_urls": allow_url,
        "allow_hosts": allow_host,
        "keep_hours": keep_hours,
        "limits": dict(each.partition("=")[::2] for each in limit or ()),
    }
    serve(parse_settings(values))
