"""The stacks of a job that was started without Viceroy."""

import json
import re

from viceroy import _provenance, _views
from viceroy._native import stacks as native
from viceroy._outside import hosts, worlds
from viceroy._outside.job import RunningJob
from viceroy.stacks._merged import Json, Part, report_of
from viceroy.stacks._report import Stacks

_STANDARD_LIBRARY = re.compile(r".*/lib(?:64)?/python3\.\d+t?/(?!.*-packages/)")


def read(job: RunningJob, with_native: bool, locals: bool, fold: bool, timeout: float) -> Stacks:
    found = worlds.join(job, hosts.ask(job, timeout=timeout, native=with_native, locals=locals))
    sources = found.sources()
    report = report_of([Part(world.name, _merge(world, fold), sources) for world in found.worlds])
    report.notes += [
        f"{_views.name_in(world.name, world.unseen)}: not found. They run on hosts that were "
        "not read (see --hosts and --slurm-job), or have ended."
        for world in found.worlds
        if world.unseen
    ]
    report.notes += found.notes()
    return report


def _merge(world: worlds.World, fold: bool) -> Json:
    procs: list[Json] = [rank.proc | {"ranks": [number]} for number, rank in world.ranks.items()]
    files = (frame["file"] for p in procs for stack in p["stacks"] for frame in stack["frames"])
    folders = (found[0] for found in map(_STANDARD_LIBRARY.match, files) if found)
    standard = next(folders, _provenance.STANDARD_LIBRARY)
    options = {"viceroy": _provenance.VICEROY, "standard_library": standard} if fold else {}
    why = "no process is left. How it ended is in the launcher's output"
    procs.append({"ranks": world.gone, "state": "dead", "notes": [why]})
    whole = {"options": options, "merged": [], "procs": procs}
    merged: Json = json.loads(native.combine(json.dumps(whole)))
    return merged
