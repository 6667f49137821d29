"""Where running controllers keep their sockets and files."""

import contextlib
import os
import re
import shlex
import shutil
import stat
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from viceroy._monarch import aliases
from viceroy._native import node
from viceroy._native.history import KEEP_MARK
from viceroy._provenance import PACKAGE


class NoController(LookupError):
    """There is not exactly one running controller to act on."""


@dataclass(frozen=True)
class ControllerInfo:
    pid: int
    command: str
    directory: Path


def base() -> Path:
    """Not under TMPDIR, which a scheduler sets for a job but not for its user's terminal."""
    path = Path(os.environ.get("VICEROY_RUNTIME_DIR") or f"/tmp/viceroy-{os.getuid()}").absolute()
    with contextlib.suppress(FileExistsError):  # What is there is judged below.
        path.mkdir(0o700, parents=True)
    status = path.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(
            f"{path} must be a folder that only you can write to; remove it, or set "
            "VICEROY_RUNTIME_DIR to another"
        )
    return path


def cache() -> Path:
    """Viceroy's folder in the user's cache. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "viceroy")


def make_directory() -> Path:
    """A 0700 folder for this controller. Its agent removes it."""
    remove_abandoned_watch_folders(base())
    directory = Path(tempfile.mkdtemp(prefix=f"{os.getpid()}-", dir=base()))
    words = [re.sub(r".*/viceroy(/__main__\.py)?$", "viceroy", word) for word in sys.argv[:1]]
    (directory / "command").write_bytes(os.fsencode(shlex.join(words + sys.argv[1:])))
    return directory


def remove_abandoned_watch_folders(parent: Path) -> None:
    """Those of watchers that were killed. What their ranks left is in the agents' folders."""
    for folder in parent.glob("watch-*-*"):
        if not Path("/proc", folder.name.split("-")[1]).exists():
            shutil.rmtree(folder, ignore_errors=True)


def remove_unless_kept(directory: Path) -> None:
    """For the folder of an agent that was killed. The history removes one with evidence in it."""
    if not any(KEEP_MARK in files for _, _, files in os.walk(directory)):
        shutil.rmtree(directory, ignore_errors=True)


def with_package_path(environment: Mapping[str, str]) -> dict[str, str]:
    """For an interpreter that must find this Viceroy, and have `import monarch` give it."""
    package = Path(PACKAGE)
    path = [str(package / "_monarch" / "site"), *environment.get("PYTHONPATH", "").split(":")]
    if package.parent.name != "site-packages":
        path.append(str(package.parent))
    entries = dict.fromkeys(map(os.path.abspath, filter(None, path)))
    return {**environment, "PYTHONPATH": ":".join(entries)}


def alias_monarch() -> None:
    """From now on `import monarch` gives Viceroy, here and in the interpreters that this starts."""
    aliases.install()
    os.environ.update(with_package_path(os.environ))


def initial_environment() -> dict[str, str]:
    """This process's, as it was started."""
    entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    return {name: value for name, _, value in (each.partition("=") for each in entries) if name}


def connect(directory: Path, host: int = 0) -> int:
    return node.connect_to(os.fsencode(directory / f"host-{host}" / "socket"))


def controllers() -> list[ControllerInfo]:
    """This user's running controllers."""
    found = []
    for directory in base().glob("[0-9]*-*"):
        if not (number := directory.name.partition("-")[0]).isdecimal():
            continue
        pid = int(number)
        try:
            os.close(connect(directory))
            command = os.fsdecode((directory / "command").read_bytes())
            found.append(ControllerInfo(pid, command, directory))
        except (ConnectionRefusedError, FileNotFoundError, NotADirectoryError):
            continue  # It was killed, is starting or ending, or is not Viceroy's.
    return sorted(found, key=lambda controller: controller.pid)


def choose(pid: int | None) -> ControllerInfo:
    running = controllers()
    matching = [each for each in running if pid in (None, each.pid)]
    if len(matching) == 1:
        return matching[0]
    if not running:
        named = "" if pid is None else f", and {pid} is none"
        raise NoController(
            f"no controller is running{named}: start a program with `viceroy run`, or spawn a mesh "
            "in a notebook. `viceroy history` lists the runs that have ended"
        )
    problem = "several controllers are running" if pid is None else f"{pid} is no controller"
    listing = "".join(f"\n  {each.pid}  {each.command}" for each in running)
    raise NoController(f"{problem}; pick one with --controller PID:{listing}")
