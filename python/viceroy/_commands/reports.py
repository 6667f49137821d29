"""What `diagnose`, `stacks`, `vitals` and `logs` do, as commands and as magics. Each imports only
what its job needs, since one that was started without Viceroy has no runtime."""

import os

from viceroy._commands.job import Job
from viceroy._views import Report


def diagnose(job: Job, replicas: str | None, timeline: str | os.PathLike[str] | None) -> Report:
    from viceroy import diagnosis

    if outside := job.outside({"--replicas": replicas, "--timeline": timeline}):
        return diagnosis.diagnose(**outside)
    if run := job.open({"--replicas": replicas}, with_notes=True):
        if timeline is not None:
            run.timeline(job.text, timeline)
        return run.diagnose(job.text)
    if timeline is not None:
        try:
            diagnosis.timeline(job.target(), timeline)
        except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
            raise ValueError(f"cannot save the timeline: {error}") from None
    return diagnosis.diagnose(job.target(), replicas=replicas)


def stacks(job: Job, native: bool, locals: bool, unfolded: bool, seconds: float | None) -> Report:
    from viceroy.stacks import profile
    from viceroy.stacks import stacks as read

    if outside := job.outside({"--profile": seconds}):
        return read(None, native, locals, fold=not unfolded, **outside)
    options = {"--native": native, "--locals": locals, "--all": unfolded, "--profile": seconds}
    if run := job.open(options, with_notes=True):
        return (found := run.stacks(job.text))._with_states(run._states(found._meshes))
    if seconds is None:
        from viceroy.top._monitor import read_states

        found = read(job.target(), native, locals, fold=not unfolded)
        answered = {g.mesh for g in found.groups if g.state != "no answer"}
        ranks = read_states({k: mesh for k, mesh in found._meshes.items() if k in answered})
        return found._with_states({(each.mesh, each.rank): each.state for each in ranks})
    if locals or unfolded:
        raise ValueError("--profile cannot be combined with --locals or --all")
    return profile(job.target(), seconds, native=native)


def vitals(job: Job, steps: int | None) -> Report:
    from viceroy.vitals import vitals as read

    if run := job.open():
        return run.vitals(job.text, steps=steps)
    return read(job.target(), steps=steps)


def logs(job: Job, pattern: str | None, tail: int) -> Report:
    from viceroy._reports.logs import read

    if run := job.open():
        return run.logs(job.text, pattern, tail)
    return read(job.text, job.namespace or {}, pattern, tail)
