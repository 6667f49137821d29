"""What the commands that report on a running controller share."""

import contextlib
import json
from collections.abc import Iterator
from typing import Annotated

import typer

from viceroy import _views
from viceroy._commands import job

Words = Annotated[
    list[str] | None, typer.Argument(metavar="[MESH] [RANKS]", help="Such as: trainers 0:8:2")
]
Controller = Annotated[
    int | None, typer.Option(metavar="PID", help="Which controller, if several are running.")
]
Pid = Annotated[int | None, typer.Option("--pid", metavar="PID", help=job.PID_HELP)]
SlurmJob = Annotated[str | None, typer.Option(metavar="ID", help=job.SLURM_JOB_HELP)]
Hosts = Annotated[str | None, typer.Option(metavar="LIST", help=job.HOSTS_HELP)]
From = Annotated[
    str | None,
    typer.Option("--from", metavar="RUN", help="Read a past run: `last`, or its folder."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@contextlib.contextmanager
def refusals() -> Iterator[None]:
    """Bad input, an unusable folder or a controller's going away ends the command, in one line."""
    try:
        yield
    except BrokenPipeError:
        raise
    except (LookupError, ValueError, OSError) as error:
        typer.echo(f"viceroy: {error}", err=True)
        raise typer.Exit(2) from None


@contextlib.contextmanager
def joined(controller: int | None) -> Iterator[None]:
    """Acts as a guest of the controller."""
    from viceroy._runtime.core import connection

    with refusals():
        connection.join(controller)
        yield


def show(report: _views.Report, as_json: bool) -> None:
    typer.echo(json.dumps(report.to_json()) if as_json else str(report))
