"""In the controller: decides whose batch and trace of a spike are kept, and writes the batches.

Ranks ask on a lane, so one at a time."""

import contextlib
import os
import re
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from viceroy._runtime.core import connection, targets
from viceroy._runtime.machine import folders

LANE = "spikes"
_MOST_OF_A_STEP, _MOST_OF_A_MESH, _MOST_TRACES = 2, 16, 3
_MOST_FILES, _MOST_BYTES = 100, 1 << 30
_SECONDS_FOR_PEERS = 0.2
_SECONDS_BETWEEN_TRACES = 600
_NAMED_BY_US = re.compile(r".*-rank\d+-step\d+-[0-9a-f]{6}\.pt")


@dataclass
class _Kept:
    steps: list[int] = field(default_factory=list)  # One for each batch.
    traces: list[float] = field(default_factory=list)  # When each was saved.


_kept: dict[int, _Kept] = {}  # By proc mesh.


def own_proc() -> tuple[int, int]:
    mesh_id, _, rank = connection.current().address
    return mesh_id, rank


def _folder() -> Path:
    return folders.cache() / "batches"


def claim(mesh_id: int, proc_rank: int, spike: dict[str, Any]) -> tuple[str, bool]:
    """Where the rank's batch is to go, if anywhere, and whether its trace is wanted."""
    from viceroy.vitals import _readings
    from viceroy.vitals._findings import spikes

    kept, step = _kept.setdefault(mesh_id, _Kept()), spike["step"]
    if kept.steps.count(step) >= _MOST_OF_A_STEP or len(kept.steps) >= _MOST_OF_A_MESH:
        return "", False
    meshes = targets.meshes()
    procs = next((mesh for mesh in meshes if mesh.id == mesh_id), None)
    is_large = spike["value"] >= spikes.FACTOR_FOR_ALL * spike["usual"]
    time.sleep(0 if is_large or step in kept.steps else _SECONDS_FOR_PEERS)
    readings = _readings.read(procs, 0, 0) if procs else []
    if (own := next((each for each in readings if each.proc_rank == proc_rank), None)) is None:
        return "", False
    _readings.name([own], meshes)
    is_alone = any(
        all(other["step"] != step for other in peer.alerts.get("spikes", ()))
        for peer in spikes.peers_of(own, readings)
    )
    if not (is_large or is_alone):
        return "", False
    now = time.monotonic()
    is_recent = any(now < then + _SECONDS_BETWEEN_TRACES for then in kept.traces)
    wants_trace = not is_recent and len(kept.traces) < _MOST_TRACES
    kept.traces += [now] * wants_trace
    kept.steps.append(step)
    mesh = re.sub(r"\W", "_", own.mesh, flags=re.ASCII)[:60]
    name = f"{mesh}-rank{own.rank}-step{step}-{os.urandom(3).hex()}.pt"
    return str(_folder() / name), wants_trace


def save_batch(path: str, data: bytes) -> None:
    """Older ones go, but for those that the user has renamed."""
    _folder().mkdir(0o700, parents=True, exist_ok=True)
    Path(path).write_bytes(data)
    files = []
    for entry in os.scandir(_folder()):
        with contextlib.suppress(FileNotFoundError):  # Another controller prunes too.
            if _NAMED_BY_US.fullmatch(entry.name):
                files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    total = 0
    for count, (_, size, each) in enumerate(sorted(files, reverse=True), 1):
        total += size
        if (total > _MOST_BYTES or count > _MOST_FILES) and each != path:
            Path(each).unlink(missing_ok=True)
