"""`stacks` and `profile`: from a target to a report."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from viceroy import _views
from viceroy._outside.job import running_job
from viceroy._reports import stack_options
from viceroy.stacks._merged import Json, Part, ranks_in, report_of
from viceroy.stacks._profile import Difference, Profile, Sampled
from viceroy.stacks._report import Stacks

NO_MESHES = "There are no meshes."
LONGEST_PROFILE = 3600
HIGHEST_RATE = 1000


def stacks(
    target: Any = None,
    native: bool = False,
    locals: bool = False,
    *,
    fold: bool = True,
    timeout: float = 10,
    pid: int | None = None,
    slurm_job: int | str | None = None,
    hosts: str | Iterable[str] | None = None,
) -> Stacks:
    """Groups the ranks of `target` by what they are doing, without their help.

    With no target, each actor mesh that is in an endpoint is looked at, and idle procs are only
    mentioned. `native` adds C and C++ frames, and `locals` short values of variables. `fold=False`
    keeps Viceroy's own frames and threads. A host has `timeout` seconds to answer.

    `pid`, `slurm_job` and `hosts` name a job that was started without Viceroy.
    """
    _check("timeout", timeout, math.inf)
    if job := running_job(pid, slurm_job, hosts, target):
        from viceroy.stacks import _running_job

        return _running_job.read(job, native, locals, fold, timeout)
    parts, meshes = _read(target, stack_options.options(native, locals, fold), timeout)
    report = dataclasses.replace(report_of(parts), _meshes=meshes)
    if not report.groups and not report.notes:
        report.notes.append(NO_MESHES)
    return report


def profile(
    target: Any = None, seconds: float = 3, *, rate: float = 50, native: bool = False
) -> Profile:
    """Samples what each rank of `target` is doing, `rate` times a second, and compares the ranks.

    It measures time by the clock, so waiting counts. The rate falls on a host where reading
    would take more than half a core.
    """
    _check("seconds", seconds, LONGEST_PROFILE)
    _check("rate", rate, HIGHEST_RATE)
    result = Profile([], [], seconds, [])
    request = stack_options.options(native) | {"seconds": seconds, "rate": rate}
    for part in _read(target, request, timeout=10)[0]:
        for entry in part.merged["groups"]:
            group = part.group(entry)
            if group.state in ("dead", "no answer"):
                result.notes.append(f"{_views.name_in(part.name, group.ranks)}: {group.state}.")
            elif entry["lead"]:
                more = dict(entry["repeats"])
                samples = {rank: 1 + more.get(rank, 0) for rank in group.ranks}
                result.stacks.append(Sampled(part.name, group.frames, samples))
        for found in part.merged["differences"]:
            frames = [part.sources.frame(**frame) for frame in found["frames"]]
            shares = found["share"], found["others_share"]
            result.differences.append(
                Difference(part.name, ranks_in(found["ranks"]), frames, *shares)
            )
        result.notes += part.notes()
    result.differences.sort(key=lambda found: found.others_share - found.share)
    if not result.stacks and not result.notes:
        result.notes.append(NO_MESHES)
    return result


def _check(name: str, value: float, most: float) -> None:
    if not 0 < value <= most or math.isinf(value):
        limit = f" and at most {most}" if math.isfinite(most) else " and finite"
        raise ValueError(f"{name} must be above 0{limit}, not {value}")


def _read(target: Any, request: Json, timeout: float) -> tuple[list[Part], dict[str, Any]]:
    from viceroy.stacks._gather import read_meshes  # A job outside Viceroy needs no runtime.

    return read_meshes(target, request, timeout)
