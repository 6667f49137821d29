"""Has an agent turn a rank's log into a trace, and brings that to the controller's machine."""

import contextlib
import errno
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from viceroy._runtime import connection, services, targets
from viceroy._runtime.targets import Target
from viceroy.replay import settings

_SECONDS_TO_SAVE = 300
_SECONDS_FOR_PEERS = 2
_MOST_TRACES = 200
_NAMED_BY_US = re.compile(r".*-rank\d+-\d{8}-\d{6}-[0-9a-f]{6}\.vtrace")

#: Every call to a dead actor fails, and one trace serves them all.
_saved: dict[tuple[int, int, str], str] = {}


def save_trace(target: Any, path: str | os.PathLike[str] | None = None) -> str:
    """Saves what one actor has recorded, whether it is idle, busy, hung or dead. Returns the path.

    The agent reads the log from outside, so the actor is not disturbed. Without `path`, the trace
    goes where those of failures do.
    """
    found = targets.resolve(target)
    if len(found) != 1 or found[0].kind != "actors" or len(found[0].ranks) != 1:
        given = ", ".join(f"{each} ({len(each.ranks)} {each.kind})" for each in found)
        raise ValueError(
            f"a trace is of one actor, such as mesh.slice(gpus=3), and this is {given or 'none'}"
        )
    mesh = found[0]
    saved = _save(mesh, mesh.ranks[0], {"patch": {}}, Path(path).absolute() if path else None)
    if saved is None:
        raise RuntimeError(f"{mesh} has no recording: it has been stopped, or recording is off")
    return saved


def save_failure(mesh: Target, rank: int, moment: dict[str, Any] | None) -> str | None:
    """`moment` is what the recorder noted as the rank raised; None if it is dead or hung."""
    if connection.current().role == "proc":
        asked = services.ask_controller(save_failure, mesh, rank, moment, lane="replay")
        return asked.get(_SECONDS_TO_SAVE)  # type: ignore[no-any-return]
    (host,) = services.ask_agents(mesh.select([rank]), "procs", {})
    if host.error is not None:
        raise RuntimeError(f"{host.host} cannot be asked: {host.error}")
    if not host.value:  # The proc has been stopped since.
        return None
    (proc,) = host.value
    if moment is None and proc["exit"] is None:
        return _save(mesh, rank, {"patch": {}}, None)
    key, moment = (mesh.id, proc["pid"], str(moment)), moment or {"patch": {}}
    if not os.path.exists(_saved.get(key, "")) and (saved := _save(mesh, rank, moment, None)):
        _saved[key] = saved
    return _saved.get(key)


def _ask(mesh: Target, rank: int, **request: Any) -> Any:
    request["mesh"] = mesh.id
    (answer,) = services.ask_agents(mesh.select([rank]), "trace", request, _SECONDS_TO_SAVE)
    if answer.error is not None:
        raise RuntimeError(f"the agent on {answer.host} answered: {answer.error}")
    return answer.value


def _save(mesh: Target, rank: int, moment: dict[str, Any], path: Path | None) -> str | None:
    everyone = mesh.select(range(len(mesh.route.ranks)))
    request = {"action": "non_finite", "mesh": mesh.id}
    answers = services.ask_agents(everyone, "trace", request, _SECONDS_FOR_PEERS)
    peers = {peer: first for answer in answers for peer, first in (answer.value or {}).items()}
    patch = moment["patch"] | {"peers_non_finite": peers}
    saved = _ask(mesh, rank, action="save", **moment | {"patch": patch})
    if saved is None:
        return None
    destination = path or _new_path(mesh, rank)
    if os.path.exists(saved["path"]):
        _move(saved["path"], destination)
    else:
        fetch(mesh, rank, saved["ticket"], destination)
    if path is None:
        _prune(destination)
    return str(destination)


@contextlib.contextmanager
def _replacing(destination: Path) -> Iterator[IO[bytes]]:
    """A 0600 file that takes its name only when it is whole."""
    with tempfile.NamedTemporaryFile(dir=destination.parent, delete_on_close=False) as file:
        yield file
        file.close()
        os.replace(file.name, destination)


def _move(source: str, destination: Path) -> None:
    try:
        os.replace(source, destination)
    except OSError as error:
        with open(source, "rb") as old:
            os.unlink(source)
            if error.errno != errno.EXDEV:
                raise OSError(error.errno, error.strerror, str(destination)) from None
            with _replacing(destination) as new:
                shutil.copyfileobj(old, new)


def fetch(mesh: Target, rank: int, ticket: int, destination: Path) -> None:
    """From an agent whose disk this machine does not see."""
    with _replacing(destination) as file:
        while piece := _ask(mesh, rank, action="fetch", ticket=ticket, offset=file.tell()):
            file.write(bytes.fromhex(piece))


def directory() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(settings.current().directory or Path(cache, "viceroy", "traces"))


def _new_path(mesh: Target, rank: int) -> Path:
    directory().mkdir(0o700, parents=True, exist_ok=True)
    name = re.sub(r"\W", "_", mesh.name, flags=re.ASCII)[:60]
    when = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
    return directory() / f"{name}-rank{rank}-{when}.vtrace"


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
    for key in list(_saved)[:-_MOST_TRACES]:
        _saved.pop(key, None)


def latest() -> str | None:
    """The trace of the most recent failure."""
    found = _oldest_last(directory()) if directory().is_dir() else []
    return found[0][2] if found else None
