"""What a diagnosis adds to the states of ranks (`viceroy._views.states`)."""

import signal

from viceroy._native.ledger import FAILED
from viceroy.diagnosis._readings import Entry, Json, ProcId
from viceroy.diagnosis._report import Finding

_HANGS = ("missing_from_collective", "collective_mismatch", "call_cycle", "stuck")
_HALTS = ("dead", "frozen", "unreachable", "paused")


def diagnosed(findings: list[Finding], procs: list[Json]) -> dict[ProcId, str]:
    """For the evidence's `procs` that have such a state. Give it to `refined`."""
    named: dict[tuple[str, int], str] = {}
    for found in findings:  # The first that names a rank counts.
        for state, ranks in zip(_states_in(found), (found.ranks, found.victims), strict=True):
            for rank in ranks if state else ():
                named.setdefault((found.mesh, rank), state)
    return {
        (proc["proc_mesh_id"], proc["proc_rank"]): state
        for proc in procs
        if (state := _failed(proc) or named.get((proc["mesh"], proc["rank"]), ""))
    }


def _states_in(found: Finding) -> tuple[str, str]:
    """Of its culprits and of its victims."""
    if found.kind == "collective_mismatch" and not found.victims:
        return "", ""  # It lies in the past.
    if found.kind in _HANGS:
        return "hung", "waiting" if found.ranks else "hung"
    if found.kind == "straggler":
        return "slow", "waiting"
    return "", "waiting" if found.kind in _HALTS else ""


def _failed(proc: Json) -> str:
    return "failed" if has_raised(proc["now"]) else ""


def has_raised(reading: Json | None) -> bool:
    """Whether the latest call of the proc with that reading has failed."""
    calls = reading["ledger"]["calls"] if reading else []
    return any(Entry(*fields).state == FAILED for fields in calls[-1:])


def refined(state: str, by_diagnosis: str | None) -> str:
    """`state` is what the rank's agent says."""
    applies = state == "idle" if by_diagnosis == "failed" else state in ("running", "waiting")
    return by_diagnosis if by_diagnosis and applies else state


def as_read(proc: Json) -> tuple[str, str]:
    """The state of a proc of the evidence as its agent knows it, and a few words on that."""
    if not (now := proc["now"]):
        return "no answer", proc["unreachable"]
    if death := now["death"]:
        if number := death["signal"]:
            return "dead", f"signal {number} ({signal.strsignal(number)})"
        return "dead", f"exit code {death['code']}"
    if proc.get("pause"):
        return "paused", f"at {proc['pause']['place']}"
    readings = (now, proc.get("before") or now)  # Another reader stops a proc for a moment.
    if all(each.get("stacks", {}).get("state") == "stopped" for each in readings):
        return "stopped", ""
    if not (at_work := [actor for actor in now["actors"] if actor["endpoint"]]):
        return "idle", ""
    return "waiting" if at_work[-1]["awaited_endpoint"] else "running", ""
