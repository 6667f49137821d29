"""All that the dashboard draws of a job at one moment, as a function of diagnosis's evidence.

frontend/dashboard/src/data.ts has the types of the result."""

import collections
import re
from typing import Any

from viceroy._reports.meshes import numbered
from viceroy._runtime.core.targets import Target
from viceroy._views import states
from viceroy.diagnosis import Finding, _states
from viceroy.diagnosis._examine import diagnosis_of
from viceroy.diagnosis._readings import ProcId
from viceroy.history import _stacks
from viceroy.ui import _collectives, _sources
from viceroy.ui._sources import Cells, Json
from viceroy.vitals import Vitals

#: The kinds of finding that are about where a rank is now.
_OF_THE_PRESENT = ("missing_from_collective", "call_cycle", "stuck", "dead", "frozen", "paused")


def name_meshes(evidence: Json, meshes: list[Target]) -> tuple[Json, dict[str, Target]]:
    """The meshes that the evidence calls its procs by, and that evidence with a name of its own
    for each. Every proc is in exactly one."""
    ranks = collections.defaultdict(list)
    for proc in evidence["procs"]:
        ranks[proc["mesh"], proc["proc_mesh_id"]].append(proc["rank"])
    latest = {(mesh.name, mesh.proc_mesh_id): mesh for mesh in meshes}
    keys = [key for key in ranks if key in latest]  # Others have been stopped since.
    named = numbered(latest[key].select(ranks[key]) for key in keys)
    names = dict(zip(keys, named, strict=True))
    procs = [
        proc | {"mesh": names[key]}
        for proc in evidence["procs"]
        if (key := (proc["mesh"], proc["proc_mesh_id"])) in names
    ]
    focus = next(iter(named)) if len(named) == 1 else ""
    return evidence | {"procs": procs, "focus": focus}, named


def of_evidence(
    evidence: Json, named: dict[str, Target], vitals: Vitals, cells: Cells, started: float
) -> Json:
    """`evidence` and `named` are as `name_meshes` gives them."""
    meshes = list(named.values())
    measured = vitals.to_json()
    diagnosis = diagnosis_of(evidence, meshes, []).with_vitals(measured["findings"])
    stacks = _stacks.merge(evidence, meshes, meshes).to_json() if meshes else _no_stacks()
    frames = [
        {"file": file, "line": line, "place": frame["place"], "source": frame["source"]}
        for (file, line, _), frame in evidence["frames"]
    ]
    sources = _sources.excerpts(frames, cells, started)
    places = {
        frame["place"]: {"file": frame["file"], "line": frame["line"]}
        for frame in frames
        if frame["file"] in sources and frame["line"]
    }
    diagnosed = _states.diagnosed(diagnosis.findings, evidence["procs"])
    procs = collections.defaultdict(list)
    for proc in evidence["procs"]:
        procs[proc["mesh"]].append(proc)
    return {
        "states": [
            {"name": name, "colour": states.COLOURS[tone], "mark": mark, "meaning": meaning}
            for name, (tone, mark, meaning) in states.STATES.items()
        ],
        "findings": [
            found.to_json() | {"at": _place_of(found, stacks["groups"], places, sources)}
            for found in diagnosis.findings
        ],
        "notes": list(diagnosis.notes),
        "meshes": [_mesh(name, procs[name], diagnosed) for name in named],
        "stacks": stacks,
        "collectives": _collectives.tables(evidence["procs"]),
        "vitals": measured["meshes"],
        "places": places,
        "sources": sources,
    }


def _no_stacks() -> Json:
    return {"groups": [], "others": [], "notes": []}


def _place_of(found: Finding, groups: list[Json], places: Json, sources: Json) -> Any:
    """The line to show: where its culprit raised an error or is now, if the message names that,
    or else the first line that the message names, or else where its culprit is."""
    ranks = (found.ranks or found.victims)[:1]
    own = [
        frame["place"]
        for group in groups
        if group["mesh"] == found.mesh and any(rank in group["ranks"] for rank in ranks)
        for frame in reversed(group["frames"])
        if frame["place"] in places and not sources[frame["file"]]["library"]
    ]
    mentions = {
        place: match.start()
        for place in places
        if place in found.message
        and (match := re.search(rf"(?<![\w/]){re.escape(place)}(?!\d)", found.message))
    }
    in_order = sorted(mentions, key=mentions.__getitem__)
    _, _, of_error = found.message.partition(" raised ")
    best = [place for place in in_order if f" at {place} " in of_error][:1]
    best += [*(place for place in own if place in mentions), *in_order]
    best += own if found.kind in _OF_THE_PRESENT else []
    return places[best[0]] if best else None


def _mesh(name: str, procs: list[Json], diagnosed: dict[ProcId, str]) -> Json:
    """A column for each field, which is far shorter than an object for each rank."""
    procs.sort(key=lambda proc: proc["rank"])
    found = list(map(_states.as_read, procs))
    return {
        "name": name,
        "ranks": [proc["rank"] for proc in procs],
        "hosts": [proc["host"] for proc in procs],
        "states": [
            _states.refined(state, diagnosed.get((proc["proc_mesh_id"], proc["proc_rank"])))
            for proc, (state, _) in zip(procs, found, strict=True)
        ],
        "details": [detail for _, detail in found],
        "cpu": list(map(_cpu, procs)),
    }


def _cpu(proc: Json) -> float | None:
    """In percent of one core, between the two readings."""
    now, before = proc["now"] or {}, proc.get("before") or {}
    if "cpu_seconds" not in now or "cpu_seconds" not in before or now["now"] <= before["now"]:
        return None
    used = max(now["cpu_seconds"] - before["cpu_seconds"], 0)
    return float(round(100 * used / (now["now"] - before["now"]), 1))
