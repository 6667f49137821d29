"""A host's side of a sync, in a proc of its own: `choose`, `compare`, `write`, `finish`.

`choose` changes nothing, since hosts that share a filesystem must all choose alike."""

import atexit
import contextlib
import hashlib
import importlib.util
import json
import os
import stat
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from viceroy._runtime.code import mirrors
from viceroy._runtime.machine import folders
from viceroy._workspace import files

_RECORD = f"{files.OWN_PREFIX}record"
"""Marks a folder as a copy, and lists the files that a sync put there."""


@dataclass(frozen=True)
class Wanted:
    source: str
    """The folder's path on the controller."""
    name: str
    place: str | None = None
    """Where it must go, if the host is not to choose."""


@dataclass
class _Sync:
    wanted: Wanted
    root: Path
    is_copy: bool
    placed: files.Known = field(default_factory=dict)


_sync: _Sync
_part: Path | None = None
"""A file being written. It takes its name only when whole."""


def start() -> None:
    atexit.register(lambda: _part.unlink(missing_ok=True) if _part else None)


def choose(wanted: Wanted, probe: str | None, controller: str) -> bool:
    """Returns whether this host needs a copy."""
    global _sync

    def is_original(folder: Path) -> bool:
        return probe is not None and os.path.exists(folder / probe)

    root = Path(wanted.source)
    if wanted.place is not None:
        root = Path(wanted.place).absolute()
    elif parent := os.environ.get("WORKSPACE_DIR"):
        root = Path(parent, wanted.name).absolute()
    elif not is_original(root) and not _is_ours_to_fill(root):
        origin = hashlib.sha256(os.fsencode(f"{controller}:{root}")).hexdigest()[:12]
        root = folders.cache() / "workspaces" / origin / root.name
    _sync = _Sync(wanted, root, not is_original(root))
    return _sync.is_copy


def _is_ours_to_fill(folder: Path) -> bool:
    """Under its own path, a file is the same file to tracebacks, breakpoints and the program."""
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    if not (os.path.isdir(nearest) and os.access(nearest, os.R_OK | os.W_OK | os.X_OK)):
        return False
    return nearest != folder or (folder / _RECORD).exists() or not os.listdir(folder)


def compare(listing: dict[str, str]) -> list[str]:
    """Removes what the controller no longer has, and returns the names that this host needs."""
    root, placed = _sync.root, _sync.placed
    root.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileNotFoundError):
        placed.update(json.loads((root / _RECORD).read_text()))
    for name in placed.keys() - listing.keys():
        # One that has been changed here is no longer just a copy.
        if files.digest(root, name, placed)[0] == placed.pop(name)[0]:
            _remove(root, name)
    needed = []
    for name, content in listing.items():
        found = files.digest(root, name, placed)
        if found[0] != content:
            needed.append(name)
            placed[name] = content, None
        elif name in placed:
            placed[name] = found
    _add(root / _RECORD, files.Piece(_RECORD, 0o644, json.dumps(placed).encode(), True))
    return needed


def _drop_bytecode(path: Path) -> None:
    """Python would trust it if the source changed within the same second, at the same size."""
    if path.suffix == ".py":
        cached = Path(importlib.util.cache_from_source(str(path)))
        with contextlib.suppress(OSError):
            cached.unlink()
            cached.parent.rmdir()


def _remove(root: Path, name: str) -> None:
    (root / name).unlink(missing_ok=True)
    _drop_bytecode(root / name)
    with contextlib.suppress(OSError):
        for folder in Path(name).parents[:-1]:
            (root / folder).rmdir()


def write(batch: list[files.Piece]) -> None:
    for piece in batch:
        _add(_sync.root / piece.name, piece)


def _add(path: Path, piece: files.Piece) -> None:
    global _part
    if _part is None:
        path.parent.mkdir(parents=True, exist_ok=True)
        _part = path.with_name(f"{files.OWN_PREFIX}{uuid.uuid4().hex}")
    if stat.S_ISLNK(piece.mode):
        _part.symlink_to(os.fsdecode(piece.data))
    else:
        with open(_part, "ab") as file:
            os.fchmod(file.fileno(), stat.S_IMODE(piece.mode) | stat.S_IWUSR)
            file.write(piece.data)
    if piece.is_last:
        if path.is_dir() and not path.is_symlink():
            raise IsADirectoryError(f"the host has a folder of its own at {path}; move it away")
        _part.replace(path)
        _part = None
        _drop_bytecode(path)


def finish() -> None:
    mirrors.add(_sync.wanted.source, str(_sync.root))
