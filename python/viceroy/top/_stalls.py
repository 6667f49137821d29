"""Tells a rank that hangs, or waits for one, from a rank that runs, and one that has failed
from one that is idle. That takes their ledgers."""

import dataclasses
import math
import time

from viceroy._runtime.core.targets import Target
from viceroy.diagnosis import _alerts, _examine, _readings, _states
from viceroy.diagnosis._readings import ProcId
from viceroy.top._report import RankStatus

_SECONDS_TO_WATCH = 0.5
_SECONDS_VALID = 10.0


class Stalls:
    """Diagnoses only a job that has stalled, and keeps the result for a while if it stays so."""

    def __init__(self) -> None:
        self._diagnosed: dict[ProcId, str] = {}
        self._read_at = -math.inf
        self._raised: dict[tuple[ProcId, int | None], bool] = {}  # By proc and messages handled.

    def applied(self, ranks: list[RankStatus], meshes: dict[str, Target]) -> list[RankStatus]:
        def proc_of(status: RankStatus) -> ProcId:
            return meshes[status.mesh].proc_mesh_id, meshes[status.mesh].proc_rank(status.rank)

        idle = {(proc_of(each), each.done) for each in ranks if each.state == "idle" and each.done}
        new = {proc for proc, _ in idle - self._raised.keys()}
        read = _readings.read(new, depth=1) if new else {}
        self._raised = {
            key: _states.has_raised(read[key[0]].proc)
            if key[0] in read
            else self._raised.get(key, False)
            for key in idle
        }
        ranks = [
            dataclasses.replace(each, state="failed")
            if each.state == "idle" and self._raised.get((proc_of(each), each.done))
            else each
            for each in ranks
        ]
        at_work = [status for status in ranks if status.state in ("running", "waiting")]
        if not _has_stalled({proc_of(status): status.seconds or 0 for status in at_work}):
            self._read_at = -math.inf
            return ranks
        if time.monotonic() - self._read_at > _SECONDS_VALID:
            self._diagnosed, self._read_at = _diagnose(), time.monotonic()
        return [
            dataclasses.replace(
                status, state=_states.refined(status.state, self._diagnosed.get(proc_of(status)))
            )
            for status in ranks
        ]


def _has_stalled(seconds_at_work: dict[ProcId, float]) -> bool:
    """Whether a rank waits long in a collective, or has finished none for as long as a stall is."""
    long = {proc: each for proc, each in seconds_at_work.items() if each > _examine.PATIENCE}
    return any(
        reading.longest_wait() > _examine.PATIENCE
        or min(long[proc], reading.seconds_since_collective()) > _alerts._stall_seconds()
        for proc, reading in (_readings.read(long, depth=16) if long else {}).items()
    )


def _diagnose() -> dict[ProcId, str]:
    evidence = _examine.gather([], watch=_SECONDS_TO_WATCH).evidence
    return _states.diagnosed(_examine.diagnosis_of(evidence, [], []).findings, evidence["procs"])
