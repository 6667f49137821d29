"""`viceroy logs`"""

from typing import Annotated

import typer

from viceroy._commands import reports
from viceroy._commands.job import Job
from viceroy.cli._reporting import AsJson, Controller, From, Words, refusals, show


def command(
    words: Words = None,
    grep: Annotated[
        str | None, typer.Option("--grep", "-g", metavar="PATTERN", help="A regular expression.")
    ] = None,
    tail: Annotated[int, typer.Option("--tail", "-n", help="Lines for each mesh.")] = 200,
    source: From = None,
    controller: Controller = None,
    as_json: AsJson = False,
) -> None:
    """Show what ranks have printed, with equal lines folded."""
    with refusals():
        show(reports.logs(Job(words, source, controller), grep, tail), as_json)
