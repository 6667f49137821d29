from pathlib import Path
from typing import Annotated

import typer

from viceroy._commands.job import Job
from viceroy.cli._reporting import Controller, From, refusals


def command(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE.html", help="The file to write.")
    ] = Path("viceroy-report.html"),
    source: From = None,
    controller: Controller = None,
) -> None:
    """Save the dashboard as one HTML file, which opens with no network and holds no secret."""
    from viceroy._views import format_bytes
    from viceroy.ui import report

    with refusals():
        run = Job(source=source, controller=controller).open()
        path = report(output, run)
        typer.echo(f"Saved {path} ({format_bytes(path.stat().st_size)}).")
