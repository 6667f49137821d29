"""Merges the stacks that are in a summary, as `viceroy stacks` merges those of a live job."""

import dataclasses
import json

from viceroy._native import stacks as native
from viceroy._reports.frames import Frame, Sources
from viceroy._reports.meshes import numbered, split_by_work
from viceroy._runtime.core.targets import Target
from viceroy.history._format import Json
from viceroy.stacks import Stacks
from viceroy.stacks._merged import Part, report_of


class SavedSources(Sources):
    def __init__(self, evidence: Json) -> None:
        self._known = {tuple(location): frame for location, frame in evidence["frames"]}

    def frame(self, function: str, file: str, line: int, native: bool) -> Frame:
        known = self._known.get((file, line, function), {"place": f"{file}:{line}", "source": ""})
        return Frame(function, file, line, native, known["place"], known["source"])


def _proc(proc: Json, mesh: Target, busy: list[Target]) -> Json:
    """In the form of debugger/stacks/json.cpp."""
    if not (reading := proc["now"]):
        return {"state": "no answer", "notes": [f"{proc['host']}: {proc['unreachable']}"]}
    if death := reading["death"]:
        frames = [{"file": f, "line": n, "function": name} for f, n, name in death["frames"]]
        how = f"ended by signal {death['signal']}" if death["signal"] else "exited"
        last = {"kind": "thread", "name": "", "tid": 1, "state": "dead", "frames": frames}
        return {"state": "dead", "notes": [how], "stacks": [last], "actor_threads": [1]}
    actors = reading["actors"][::-1]
    leading = [a["thread_id"] for a in actors if mesh.kind == "procs" or a["mesh_id"] == mesh.id]
    others = {each.id for each in busy} - {mesh.id}  # They have their own part.
    omitted = {actor["thread_id"] for actor in actors if actor["mesh_id"] in others}
    found: Json = reading.get("stacks") or {"state": "no answer", "stacks": []}
    stacks = [
        stack
        for stack in found["stacks"]
        if stack["tid"] not in omitted or stack["state"] == "holding the GIL"
    ]
    if found.get("forbidden"):
        found = {"state": "no answer", "notes": ["the system forbade reading its memory"]}
    return found | {"stacks": stacks, "actor_threads": leading}


def merge(evidence: Json, meshes: list[Target], asked: list[Target]) -> Stacks:
    procs = {(proc["proc_mesh_id"], proc["proc_rank"]): proc for proc in evidence["procs"]}
    busy: list[Target] = []
    if not asked:
        readings = [proc["now"] for proc in procs.values() if proc["now"]]
        at_work = {a["mesh_id"] for each in readings for a in each["actors"] if a["endpoint"]}
        busy, rest = split_by_work(meshes, at_work)
        asked = busy + rest
    parts = []
    for name, mesh in numbered(asked).items():
        found = [
            (_proc(proc, mesh, busy) if proc else {"state": "no answer"}) | {"ranks": [rank]}
            for rank in mesh.ranks
            for proc in [procs.get((mesh.proc_mesh_id, mesh.proc_rank(rank)))]
        ]
        merged = native.combine(json.dumps({"options": {}, "merged": [], "procs": found}))
        spare = bool(busy) and mesh.kind == "procs"
        parts.append(Part(name, json.loads(merged), SavedSources(evidence), spare))
    return dataclasses.replace(report_of(parts), _meshes=numbered(asked))
