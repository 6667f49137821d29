"""Has an agent turn a rank's log into a trace, and completes that on the caller's machine."""

import collections
import contextlib
import json
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from viceroy._debugger.ranks import parse_target
from viceroy._native import history as native
from viceroy._replay import settings
from viceroy._replay.format import manifest
from viceroy._replay.format.tape import Source, Tape
from viceroy._replay.format.writer import replacing
from viceroy._replay.record import keeper
from viceroy._replay.record.assembly import LANE, Assembly
from viceroy._replay.state import cells
from viceroy._runtime.core import connection, services, targets
from viceroy._runtime.core.targets import Target
from viceroy._runtime.machine import folders
from viceroy._secrets import Secrets
from viceroy._views import alerts

_SECONDS_TO_SAVE = 300
_SECONDS_FOR_PEERS = 2
_SECONDS_TO_WATCH = 4
_SECONDS_TO_HOLD = 12
_MOST_TRACES = 200
_NAMED_BY_US = re.compile(r".*-rank\d+-\d{8}-\d{6}-[0-9a-f]{6}\.vtrace")


class Saved(NamedTuple):
    path: str
    remarks: list[str]


#: Every call to a dead actor fails, and one trace serves them all.
_saved: dict[tuple[int, int, str], Saved] = {}
#: What to say of the trace of each mesh's first step with gradients that were not finite.
non_finite_traces: dict[int, str] = {}
_latest: str | None = None
_in_cache: collections.deque[str] = collections.deque(maxlen=32)


def save_trace(target: Any, path: str | os.PathLike[str] | None = None) -> str:
    """Saves what one actor has recorded, whether it is idle, busy, hung or dead. Returns the path.

    `target` is a slice, or text such as "trainers 3". The agent reads the log from outside. Only a
    large model's rank notices: its optimizer waits until the weights have been read. Without
    `path`, the trace goes where those of failures do.
    """
    found = parse_target(target) if isinstance(target, str) else targets.resolve(target)
    if len(found) != 1 or found[0].kind != "actors" or len(found[0].ranks) != 1:
        given = ", ".join(f"{each} ({len(each.ranks)} {each.kind})" for each in found)
        raise ValueError(
            f"a trace is of one actor, such as mesh.slice(gpus=3), and this is {given or 'none'}"
        )
    return save_one(found[0], Path(path).absolute() if path else None)


def save_one(mesh: Target, path: Path | None, most_bytes: int | None = None) -> str:
    """`most_bytes` lowers the trace's quota."""
    seen = services.gather_on(
        mesh, keeper.is_stalled, mesh.id, timeout=_SECONDS_TO_WATCH, lane=LANE
    )
    patch = {"stalled": stalled} if isinstance(stalled := seen.get(mesh.ranks[0]), bool) else {}
    saved = _save(mesh, mesh.ranks[0], {"patch": patch}, path, most_bytes)
    if saved is None:
        raise RuntimeError(f"{mesh} has no recording: it has been stopped, or recording is off")
    return saved.path


def recent() -> list[str]:
    """The latest traces that this process has saved in the cache, oldest first."""
    return list(filter(os.path.exists, list(_in_cache)))


def save_failure(mesh: Target, rank: int, moment: dict[str, Any] | None) -> Saved | None:
    """`moment` is what the recorder noted as the rank raised; None if it is dead or hung."""
    global _latest
    if connection.current().role == "proc":
        asked = services.ask_controller(save_failure, mesh, rank, moment, lane="replay")
        return asked.get(_SECONDS_TO_SAVE)  # type: ignore[no-any-return]
    if saved := _save_once(mesh, rank, moment):
        _latest = saved.path
    return saved


def _save_once(mesh: Target, rank: int, moment: dict[str, Any] | None) -> Saved | None:
    (host,) = services.ask_agents(mesh.select([rank]), "procs", {})
    if host.error is not None:
        raise RuntimeError(f"{host.host} cannot be asked: {host.error}")
    if not host.value:  # The proc has been stopped since.
        return None
    (proc,) = host.value
    if moment is None and proc["exit"] is None:
        return _save(mesh, rank, {"patch": {}}, None)
    key, moment = (mesh.id, proc["pid"], str(moment)), moment or {"patch": {}}
    known = _saved.get(key)
    if not (known and os.path.exists(known.path)) and (saved := _save(mesh, rank, moment, None)):
        _saved[key] = saved
    return _saved.get(key)


def save_non_finite(mesh: Target, rank: int, step: int) -> None:
    """In the controller, for a rank that waits with such gradients. Once for each mesh."""
    if mesh.id in non_finite_traces:
        return
    saved = _save(mesh, rank, {"patch": {"non_finite_step": step}}, None)
    if saved is not None:
        non_finite_traces[mesh.id] = (
            f"The gradients of {targets.name_ranks(mesh.name, [rank])} were first not finite in "
            f"step {step}. To see why: {alerts.replay_command()} {saved.path} --nan"
        )
        print("viceroy:", non_finite_traces[mesh.id], *saved.remarks, file=sys.stderr, flush=True)


def save_spike(mesh: Target, rank: int, spike: dict[str, Any]) -> str | None:
    """In the controller, for a rank that waits at the backward pass that had it."""
    saved = _save(mesh, rank, {"patch": {"spike": spike}}, None)
    return saved and saved.path


def save_log(log: Path, path: Path, patch: dict[str, Any], secrets: Secrets) -> list[Source]:
    """Saves the recording of a rank whose whole job is dead, with `patch` in its manifest. Returns
    the rank's source, and adds its secrets to `secrets`."""
    base = log.with_suffix(".vtrace")
    try:
        native.save_log(log, base, json.dumps(patch))
        Assembly(None, 0, base, settings.current().trace_quota, None, secrets).write(path)
        return Tape(base).sources
    finally:
        base.unlink(missing_ok=True)


def _ask(mesh: Target, rank: int, **request: Any) -> Any:
    request["mesh"] = mesh.id
    (answer,) = services.ask_agents(mesh.select([rank]), "trace", request, _SECONDS_TO_SAVE)
    if answer.error is not None:
        raise RuntimeError(f"the agent on {answer.host} answered: {answer.error}")
    return answer.value


def _save(
    mesh: Target,
    rank: int,
    moment: dict[str, Any],
    path: Path | None,
    most_bytes: int | None = None,
) -> Saved | None:
    everyone = mesh.select(range(len(mesh.route.ranks)))
    request = {"action": "non_finite", "mesh": mesh.id}
    answers = services.ask_agents(everyone, "trace", request, _SECONDS_FOR_PEERS)
    peers = {peer: first for answer in answers for peer, first in (answer.value or {}).items()}
    patch = moment["patch"] | {"peers_non_finite": peers, "cell_settings": cells.settings()}
    request = {"patch": patch} | ({"until": moment["until"]} if "until" in moment else {})
    destination = path or _new_path(mesh, rank)
    if not destination.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {destination.parent}")
    with contextlib.ExitStack() as stack:
        if "kept" in moment:
            stack.enter_context(_held(everyone, rank, wait=False))
        if (base := _base(mesh, rank, request, destination, stack)) is None:
            return None
        if "until" not in moment and Tape(base).manifest.get("kind") == "step":  # It may run on.
            stack.enter_context(_held(everyone, rank, wait=True))
            base = _base(mesh, rank, request, destination, stack) or base
        quota = min(settings.current().trace_quota, most_bytes or sys.maxsize)
        described = Assembly(mesh, rank, base, quota, moment.get("kept")).write(destination)
    if path is None:
        _prune(destination)
        _in_cache.append(str(destination))
    return Saved(str(destination), manifest.remarks(described))


def _base(
    mesh: Target, rank: int, request: Any, near: Path, stack: contextlib.ExitStack
) -> Path | None:
    """The agent's trace of the log, on this machine, until `stack` closes."""
    if (saved := _ask(mesh, rank, action="save", **request)) is None:
        return None
    base = Path(saved["path"])
    if not base.exists():
        base = near.with_name(f".{near.name}.{saved['ticket']}")
        fetch(mesh, rank, saved["ticket"], base)
    stack.callback(base.unlink, missing_ok=True)
    return base


@contextlib.contextmanager
def _held(everyone: Target, rank: int, wait: bool) -> Iterator[None]:
    """Keeps the optimizers of a mesh from stepping. The rank comes last: if a peer is a step ahead,
    the rank must be let to catch up."""
    try:
        for ranks in ([each for each in everyone.ranks if each != rank], [rank]):
            if ranks and wait:
                services.gather_on(
                    everyone.select(ranks),
                    keeper.hold,
                    everyone.id,
                    timeout=_SECONDS_TO_HOLD,
                    lane=LANE,
                )
            elif ranks:
                services.tell(everyone.select(ranks), keeper.hold, everyone.id, lane=LANE)
        yield
    finally:
        services.tell(everyone, keeper.release, everyone.id, lane=LANE)


def fetch(mesh: Target, rank: int, ticket: int, destination: Path) -> None:
    """From an agent whose disk this machine does not see."""
    with replacing(destination) as file:
        while piece := _ask(mesh, rank, action="fetch", ticket=ticket, offset=file.tell()):
            file.write(bytes.fromhex(piece))


def directory() -> Path:
    return Path(settings.current().directory or folders.cache() / "traces")


def new_name(mesh: str, rank: int) -> str:
    name = re.sub(r"\W", "_", mesh, flags=re.ASCII)[:60]
    return f"{name}-rank{rank}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}.vtrace"


def _new_path(mesh: Target, rank: int) -> Path:
    directory().mkdir(0o700, parents=True, exist_ok=True)
    return directory() / new_name(mesh.name, rank)


def _oldest_last(folder: Path) -> list[tuple[int, int, str]]:
    found = []
    for entry in os.scandir(folder):
        with contextlib.suppress(FileNotFoundError):  # Another controller prunes too.
            if _NAMED_BY_US.fullmatch(entry.name):
                found.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    return sorted(found, reverse=True)


def _prune(newest: Path) -> None:
    """A trace that the user has renamed is theirs, and stays."""
    total = 0
    for count, (_, size, path) in enumerate(_oldest_last(newest.parent), 1):
        total += size
        if (total > settings.current().trace_quota or count > _MOST_TRACES) and path != str(newest):
            Path(path).unlink(missing_ok=True)
    for table in (_saved, non_finite_traces):
        for key in list(table)[:-_MOST_TRACES]:
            table.pop(key, None)  # type: ignore[call-overload]


def latest() -> str | None:
    """The trace of this controller's most recent failure."""
    return _latest
