"""`viceroy vitals`"""

from typing import Annotated

import typer

from viceroy._commands import reports
from viceroy._commands.job import Job
from viceroy.cli._reporting import AsJson, Controller, From, Words, refusals, show


def command(
    target: Words = None,
    steps: Annotated[
        int | None, typer.Option("--steps", "-n", metavar="N", help="Only the latest N steps.")
    ] = None,
    source: From = None,
    controller: Controller = None,
    as_json: AsJson = False,
) -> None:
    """Plot each rank's loss, gradient norm, step time and memory, by step."""
    with refusals():
        show(reports.vitals(Job(target, source, controller), steps), as_json)
