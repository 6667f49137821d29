from pathlib import Path
from typing import Annotated

import typer

from viceroy._commands import reports
from viceroy._commands.job import Job
from viceroy.cli._reporting import (
    AsJson,
    Controller,
    From,
    Hosts,
    Pid,
    SlurmJob,
    Words,
    refusals,
    show,
)


def command(
    target: Words = None,
    replicas: Annotated[
        str | None,
        typer.Option(metavar="EXPRESSION", help="Also compare this model, such as self.model."),
    ] = None,
    timeline: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also save calls and collectives, for Perfetto."),
    ] = None,
    pid: Pid = None,
    slurm_job: SlurmJob = None,
    hosts: Hosts = None,
    source: From = None,
    controller: Controller = None,
    as_json: AsJson = False,
) -> None:
    """Name the rank at fault in a hang, a crash or a slow job."""
    job = Job(target, source, controller, pid, slurm_job, hosts)
    with refusals():
        show(reports.diagnose(job, replicas, timeline), as_json)
