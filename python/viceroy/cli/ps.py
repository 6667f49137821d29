import json
from typing import Annotated

import typer

from viceroy.cli._reporting import AsJson, Controller, joined, refusals, show


def command(
    controllers: Annotated[
        bool, typer.Option("--controllers", help="List the running controllers instead.")
    ] = False,
    controller: Controller = None,
    as_json: AsJson = False,
) -> None:
    """List a job's actors: their processes, and the state of each. If several
    controllers are running and none is picked, list those."""
    from viceroy._commands import actor_table
    from viceroy._runtime.core import connection

    with refusals():
        running = connection.controllers()
    if controllers or controller is None and len(running) > 1:
        if as_json:
            typer.echo(json.dumps([{"pid": each.pid, "command": each.command} for each in running]))
            return
        typer.echo("".join(f"{each.pid:>8}  {each.command}\n" for each in running), nl=False)
        if not controllers:
            typer.echo("Pick one with --controller PID.", err=True)
        return
    with joined(controller):
        show(actor_table.actors(), as_json)
