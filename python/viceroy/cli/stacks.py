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
    native: Annotated[bool, typer.Option("--native", "-n", help="Add C and C++ frames.")] = False,
    locals: Annotated[bool, typer.Option("--locals", "-l", help="Add short values.")] = False,
    all: Annotated[bool, typer.Option("--all", "-a", help="Keep Viceroy's own frames.")] = False,
    profile: Annotated[
        float | None,
        typer.Option("--profile", "-p", metavar="SECONDS", help="Sample, and compare the ranks."),
    ] = None,
    pid: Pid = None,
    slurm_job: SlurmJob = None,
    hosts: Hosts = None,
    source: From = None,
    controller: Controller = None,
    as_json: AsJson = False,
) -> None:
    """Group ranks by what they are doing, smallest group first."""
    job = Job(target, source, controller, pid, slurm_job, hosts)
    with refusals():
        show(reports.stacks(job, native, locals, all, profile), as_json)
