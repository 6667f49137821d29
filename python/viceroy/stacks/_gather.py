"""Asks agents for a mesh's stacks, makes up for those that they cannot read, and merges it all."""

import dataclasses
import json
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from viceroy._native import stacks as native
from viceroy._reports.frames import Sources
from viceroy._reports.meshes import busy_meshes, cell_sources, named_meshes
from viceroy._runtime.core import services
from viceroy._runtime.core.targets import Target
from viceroy.stacks import _plugin, _self_report
from viceroy.stacks._merged import Json, Part

#: How long a proc has to report on itself, beyond any sampling, before it counts as silent.
SELF_REPORT_TIMEOUT = 3.0
#: Sampling is asked for in spells, so that agents do not go on long after an interrupt.
LONGEST_SPELL = 2.0

_GONE = "the proc mesh has been stopped"
_FORBIDDEN = "the system forbids reading its memory"
_REPORTED = (
    f"{_FORBIDDEN}, so it reported on itself, without native frames or child processes. "
    "Reading needs the right to ptrace, such as CAP_SYS_PTRACE"
)
_DUMPED = (
    f"{_FORBIDDEN} and it did not answer, as when a thread keeps the GIL. Its threads' innermost "
    "100 frames come from a signal handler"
)


@dataclasses.dataclass
class Gathered:
    """The answers about one mesh."""

    parts: list[Json] = dataclasses.field(default_factory=list)
    """What agents have merged."""
    procs: list[Json] = dataclasses.field(default_factory=list)
    """The procs that no agent read."""
    started: float = math.inf
    """When the oldest proc started."""

    def merge(self, request: Json) -> Json:
        whole = {"options": request, "merged": self.parts, "procs": self.procs}
        merged: Json = json.loads(
            native.combine(json.dumps(whole | {"compare": "rate" in request}))
        )
        return merged


def read_meshes(target: Any, request: Json, timeout: float) -> tuple[list[Part], dict[str, Target]]:
    """A part for each mesh, and those meshes by the names of their parts."""
    if target is None:
        busy, rest = busy_meshes(timeout)
        meshes = named_meshes(busy if busy and "seconds" in request else busy + rest)
    else:
        busy, meshes = [], named_meshes(target)
    abandoned = threading.Event()

    def read(mesh: Target) -> Gathered:
        omit = [other.id for other in busy if other.id != mesh.id]  # They have their own part.
        return gather(mesh, request | {"omit": omit}, timeout, abandoned)

    # Threads, so that meshes are sampled over the same seconds and silent hosts are awaited once.
    pool = ThreadPoolExecutor(max(1, len(meshes)), "viceroy-stacks")
    try:
        answers = list(pool.map(read, meshes.values()))
    finally:
        abandoned.set()
        pool.shutdown(wait=False)

    cells = cell_sources(meshes.values()) if meshes else {}
    parts = [
        Part(
            name,
            found.merge(request),
            Sources(cells, found.started),
            spare=bool(busy) and mesh.kind == "procs",
        )
        for (name, mesh), found in zip(meshes.items(), answers, strict=True)
    ]
    return parts, meshes


def gather(mesh: Target, request: Json, timeout: float, abandoned: threading.Event) -> Gathered:
    """Samples if the request has "seconds", and otherwise looks once."""
    # Agents give up on a proc early enough to answer for the rest.
    request = request | {"mesh": mesh.id if mesh.kind == "actors" else 0, "timeout": timeout * 0.7}
    found = Gathered()
    if not (left := request.get("seconds")):
        _ask_agents(found, mesh, "stacks", request, timeout)
        return found
    end = time.monotonic() + left
    while left > 0 and not abandoned.is_set():
        spell = min(left, LONGEST_SPELL)
        _ask_agents(found, mesh, "profile", request | {"seconds": spell}, spell + timeout)
        left = min(left - spell, end - time.monotonic())
    return found


def _ask_agents(found: Gathered, mesh: Target, service: str, request: Json, timeout: float) -> None:
    forbidden: dict[int, Json] = {}
    for answer in services.ask_agents(mesh, service, request, timeout):
        if answer.error:
            found.procs.append(_unread(answer.ranks, f"{answer.host}: {answer.error}"))
            continue
        found.parts.append(answer.value["merged"])
        gone = sorted({*answer.ranks} - {*answer.value["ranks"]})
        found.procs.append(_unread(gone, _GONE, "dead"))
        found.started = min(found.started, answer.value["started"])
        forbidden |= {proc["rank"]: proc for proc in answer.value["forbidden"]}
    if forbidden:
        found.procs += _ask_procs(mesh, forbidden, request)


def _unread(ranks: list[int], why: str, state: str = "no answer") -> Json:
    return {"ranks": ranks, "state": state, "notes": [why]}


def _ask_procs(mesh: Target, forbidden: dict[int, Json], request: Json) -> list[Json]:
    def proc(rank: int, state: str, stacks: list[Json], note: str, times: int = 1) -> Json:
        found = {"stacks": stacks, "actor_threads": forbidden[rank]["actor_threads"]}
        return _unread([rank] * times, note, state) | found

    awake = [rank for rank in sorted(forbidden) if not forbidden[rank]["stopped"]]
    procs = [_unread(sorted(forbidden.keys() - awake), _FORBIDDEN, "stopped")]
    if not awake:
        return procs

    seconds = request.get("seconds", 0)
    question = (
        (_self_report.sample, seconds, request["rate"])
        if seconds
        else (_self_report.look, request["locals"])
    )
    answers = services.gather_on(
        mesh.select(awake), *question, timeout=seconds + SELF_REPORT_TIMEOUT, lane="stacks"
    )
    for rank, answer in answers.items():
        if isinstance(answer, services.Failure):
            procs.append(_unread([rank], answer.text, "dead" if answer.dead else "no answer"))
        else:
            looks = answer if seconds else [(answer, 1)]
            procs += [proc(rank, "running", stacks, _REPORTED, times) for stacks, times in looks]

    if silent := [rank for rank in awake if rank not in answers]:
        dump = {"file": _plugin.DUMP_FILE, "signal": _plugin.DUMP_SIGNAL.value}
        for host in services.ask_agents(mesh.select(silent), "stack_dump", dump):
            if host.error:
                procs.append(_unread(list(host.ranks), f"{host.host}: {host.error}"))
            for one in host.value or []:
                stacks = _self_report.parse_dump(one["text"], one["from"])
                note = _DUMPED if stacks else f"{_FORBIDDEN}, and it did not answer"
                procs.append(proc(one["rank"], "no answer", stacks, note))
    return procs
