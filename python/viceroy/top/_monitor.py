"""Reads each rank's state from its agent, so that neither a busy rank nor a hung one delays it."""

import signal
import time
from collections.abc import Iterator
from typing import Any

from viceroy._debugger.session.stopped import paused
from viceroy._reports.meshes import from_controller, named_meshes
from viceroy._runtime.core import services
from viceroy._runtime.core.targets import Target
from viceroy.top._report import Gpu, RankStatus, Top
from viceroy.top._stalls import Stalls

HOST_TIMEOUT = 3.0
#: The kernel counts CPU time in hundredths of a second, so a shorter span would be mostly noise.
SHORTEST_SPAN = 0.25

Json = dict[str, Any]
#: By mesh and rank.
Usage = dict[tuple[int, int], Json]
Actors = set[tuple[int, int]]


def top(target: Any = None) -> Top:
    """What each rank of `target` is doing and using. It takes a quarter second to measure CPU."""
    return Monitor(target).read()


class Monitor:
    """Reads `target` again and again; CPU use is since the reading before. With no target, it
    follows proc meshes as they come and go."""

    @staticmethod
    def _check_interval(seconds: float) -> None:
        if not SHORTEST_SPAN <= seconds <= 3600:
            raise ValueError(
                f"the interval must be from {SHORTEST_SPAN} to 3600 s, not {seconds:g}"
            )

    def __init__(self, target: Any = None) -> None:
        self._meshes = None if target is None else named_meshes(target)
        self._usage: Usage | None = None
        self._stalls = Stalls()

    def read(self) -> Top:
        meshes = named_meshes(None) if self._meshes is None else self._meshes
        if self._usage is None:
            self._usage = _read_usage(meshes)
            time.sleep(SHORTEST_SPAN if meshes else 0)
        before, self._usage = self._usage, _read_usage(meshes)
        ranks = list(_read_ranks(meshes, before, self._usage))
        return Top(self._stalls.applied(ranks, meshes), time.time())


def read_states(meshes: dict[str, Target], paused: Actors | None = None) -> list[RankStatus]:
    """Without CPU use, which takes time to measure. `paused` saves asking the controller."""
    return Stalls().applied(list(_read_ranks(meshes, {}, _read_usage(meshes), paused)), meshes)


def _read_usage(meshes: dict[str, Target]) -> Usage:
    """Whoever reads native stacks stops a proc for a moment, so a stop must be seen twice."""
    found = _ask_usage(meshes)
    if stopped := [key for key, usage in found.items() if usage["stopped"]]:
        time.sleep(SHORTEST_SPAN)
        again = _ask_usage(meshes)
        found |= {key: again[key] for key in stopped if key in again}
    return found


def _ask_usage(meshes: dict[str, Target]) -> Usage:
    return {
        (mesh.id, usage["rank"]): usage
        for mesh in meshes.values()
        for answer in services.ask_agents(mesh, "usage", {}, HOST_TIMEOUT)
        for usage in answer.value or []
    }


def _paused_actors() -> Actors:
    return {(stop.mesh, stop.rank) for stop in paused().stops}


def _read_ranks(
    meshes: dict[str, Target], before: Usage, now: Usage, paused: Actors | None = None
) -> Iterator[RankStatus]:
    if paused is None:
        paused = (from_controller(_paused_actors) if meshes else None) or set()
    for name, mesh in meshes.items():
        for answer in services.ask_agents(mesh, "procs", {}, HOST_TIMEOUT):
            procs = {proc["rank"]: proc for proc in answer.value or []}
            for rank in answer.ranks:
                fields: Json
                if answer.error:
                    fields = {"state": "no answer", "detail": answer.error}
                elif rank not in procs:
                    fields = {"state": "dead", "detail": "its mesh was stopped"}
                elif exit := procs[rank]["exit"]:
                    fields = {"state": "dead", "detail": _cause(exit), "pid": procs[rank]["pid"]}
                elif (usage := now.get((mesh.id, rank))) is None:
                    fields = {"state": "starting", "pid": procs[rank].get("pid")}
                else:
                    fields = _activity(mesh, procs[rank], usage["time"], paused)
                    fields |= _use(usage, before.get((mesh.id, rank)))
                yield RankStatus(name, rank, answer.host, **fields)


def _cause(exit: Json) -> str:
    if not exit["signal"]:
        return f"exit code {exit['code']}"
    return f"signal {exit['signal']} ({signal.strsignal(exit['signal'])})"


def _activity(mesh: Target, proc: Json, now: float, paused: Actors) -> Json:
    actors = [a for a in proc["actors"] if mesh.kind == "procs" or a["mesh"] == mesh.id]
    fields = {
        "state": "idle",
        "pid": proc["pid"],
        "queued": sum(actor["queued"] for actor in actors),
        "done": sum(actor["done"] for actor in actors),
    }
    if at_work := [actor for actor in actors if actor["endpoint"]]:
        actor = at_work[-1]
        fields["state"] = "waiting" if actor["awaited"] else "running"
        fields["endpoint"] = f"{actor['name']}.{actor['endpoint']}"
        fields["seconds"] = max(0, now - actor["since"])
        if actor["awaited"]:
            fields["detail"] = f"for a call to {actor['awaited']['endpoint']}"
    if any((actor["mesh"], actor["rank"]) in paused for actor in actors):
        fields["state"] = "paused"
    return fields


def _use(usage: Json, before: Json | None) -> Json:
    fields = {"memory": usage["memory"], "gpus": tuple(Gpu(**gpu) for gpu in usage["gpus"])}
    if before and before["pid"] == usage["pid"] and (span := usage["time"] - before["time"]) > 0:
        fields["cpu"] = 100 * (usage["cpu_seconds"] - before["cpu_seconds"]) / span
    if usage["stopped"]:
        fields["state"] = "stopped"
    return fields
