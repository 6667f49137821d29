"""Where the dashboard's data comes from: a running job, or a run in the history."""

import abc
import contextlib
import os
import re
import shlex
import sys
import time
from pathlib import Path

from viceroy._debugger.session import stopped
from viceroy._replay.record import saving
from viceroy._reports import logs
from viceroy._reports.meshes import cell_sources, from_controller
from viceroy._runtime.code import sources
from viceroy._runtime.core import connection, targets
from viceroy._runtime.core.targets import Target
from viceroy._secrets import Secrets
from viceroy.diagnosis import _examine
from viceroy.history import HistoryError, Run, history, load
from viceroy.stacks import stacks
from viceroy.ui import _snapshot, _sources
from viceroy.ui._sources import Json
from viceroy.vitals import vitals

MOST_LINES = 1000
_LINES_OF_A_RANK = 100
_BUSY = (
    "The controller does not answer, so output and pauses are not up to date. "
    "It may hold the GIL, or lack a CPU."
)
_NO_EVIDENCE: Json = {"procs": [], "frames": [], "focus": ""}


class Job(abc.ABC):
    def __init__(self) -> None:
        #: By their names in the latest snapshot.
        self.meshes: dict[str, Target] = {}
        self.traces: list[str] = []
        self.secrets = Secrets.of_this_process()

    @abc.abstractmethod
    def snapshot(self) -> Json: ...

    @abc.abstractmethod
    def rank(self, mesh: Target) -> Json:
        """What the snapshot lacks of the one rank that is selected in `mesh`."""

    def select(self, mesh: str, ranks: list[int]) -> Target:
        if mesh not in self.meshes:
            raise LookupError(f"there is no mesh named {mesh!r}")
        if not ranks or any(type(rank) is not int for rank in ranks):
            raise ValueError(f"ranks are a list of numbers, not {ranks!r}")
        return self.meshes[mesh].select(ranks)


def _lines(found: list[logs.Line], mesh: str) -> list[Json]:
    return [line | {"mesh": mesh} for line in logs.Logs(found).to_json()["lines"]]


class PastRun(Job):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run, self.traces = run, run.traces

    def snapshot(self) -> Json:
        run = self.run
        evidence, meshes = run._saved_evidence() or (_NO_EVIDENCE, [])
        with run._checked():
            evidence, self.meshes = _snapshot.name_meshes(evidence, meshes)
            found = _snapshot.of_evidence(evidence, self.meshes, run.vitals(), {}, run.started)
        return found | {
            "command": run.command,
            "live": False,
            "ending": " ".join(filter(None, [run.ending, run.detail])),
            "error": run.error,
            "time": run.updated,
            "notes": run.notes() + found["notes"],
            "logs": [
                line for name, mesh in self.meshes.items() for line in self._output(mesh, name)
            ],
            "traces": self.traces,
            "stops": [],
        }

    def _output(self, mesh: Target, name: str, most: int = MOST_LINES) -> list[Json]:
        ranks = ",".join(map(str, mesh.selection or ()))
        return _lines(self.run.logs(f"{mesh.name} {ranks}", None, most).lines, name)

    def rank(self, mesh: Target) -> Json:
        return {"frames": None, "logs": self._output(mesh, mesh.name, _LINES_OF_A_RANK)}


def _known_to_controller() -> Json:
    """In the controller, whose environment is the job's. A guest's may lack its secrets."""
    secrets = Secrets.of_this_process()
    secrets.learn_object(sys.orig_argv)
    for text in sources.known().values():
        secrets.learn_text(text)
    return {
        "secrets": secrets.found,
        "traces": saving.recent(),
        "stops": stopped.paused().to_json(),
    }


def _as_typed(command: str) -> str:
    if re.match(r"\S*/(viceroy/kernel/__main__|ipykernel_launcher)\.py", command):
        return "a notebook"
    return command


class LiveJob(Job):
    """The job of this process's controller, which may have none yet."""

    def __init__(self) -> None:
        super().__init__()
        self._pid, self._command = os.getpid(), shlex.join(sys.argv)
        self._started = time.time()
        self._output: list[Json] | None = None  # From when the controller last answered.

    def snapshot(self) -> Json:
        evidence, meshes, cells = _NO_EVIDENCE, [], {}
        known: Json | None = {"secrets": {}, "traces": [], "stops": []}
        if connection.active():
            self._find_controller()
            known = from_controller(_known_to_controller)
            evidence, meshes = _examine.gather([]).evidence, targets.meshes()
            cells = cell_sources()
        evidence, self.meshes = _snapshot.name_meshes(evidence, meshes)
        readings = [proc["now"].get("stacks", {}) for proc in evidence["procs"] if proc["now"]]
        self._started = min(filter(None, (r.get("started") for r in readings)), default=time.time())
        found = _snapshot.of_evidence(evidence, self.meshes, vitals(), cells, self._started)
        if known:
            self.secrets.add(known["secrets"].items())
            self.traces = list(dict.fromkeys(self.traces + known["traces"]))
            self._output = [
                line
                for name, mesh in self.meshes.items()
                for line in _lines(logs.of_mesh(mesh, MOST_LINES), name)
            ]
        return found | {
            "command": _as_typed(self._command),
            "controller": self._pid,
            "live": True,
            "ending": "",
            "error": "",
            "time": time.time(),
            "notes": found["notes"] + [_BUSY] * (known is None),
            "logs": self._output,
            "traces": self.traces,
            "stops": known["stops"] if known else [],
        }

    def _find_controller(self) -> None:
        folder = connection.current().directory
        for each in connection.controllers():
            if each.directory == folder:
                self._pid, self._command = each.pid, each.command
        with contextlib.suppress(OSError):  # This works while it holds the GIL, too.
            for pair in Path(f"/proc/{self._pid}/environ").read_bytes().split(b"\0"):
                name, _, value = os.fsdecode(pair).partition("=")
                self.secrets.learn_variable(name, value)

    def rank(self, mesh: Target) -> Json:
        (number,) = mesh.ranks
        groups = stacks(mesh, locals=True).to_json()["groups"]
        frames = [
            frame | {"locals": {k: v[str(number)] for k, v in frame.get("locals", {}).items()}}
            for group in groups[:1]
            for frame in group["frames"]
        ]
        answers = from_controller(os.getpid) is not None
        return {
            "frames": frames,
            "sources": self.excerpts(frames),
            "logs": _lines(logs.of_mesh(mesh, _LINES_OF_A_RANK), mesh.name) if answers else None,
        }

    def excerpts(self, frames: list[Json]) -> Json:
        return _sources.excerpts(frames, cell_sources(), self._started)

    def as_past_run(self) -> PastRun | None:
        """Once its controller has gone. None until the history says how it ended."""
        with contextlib.suppress(HistoryError):
            for run in history().runs:
                if run._pid == self._pid and run.ending != "running":
                    past = PastRun(run)
                    past.secrets = self.secrets
                    by_name = {os.path.basename(path): path for path in past.traces + self.traces}
                    past.traces = [by_name[name] for name in sorted(by_name)]
                    return past
        return None


def open_job(run: Run | str | os.PathLike[str] | None) -> Job:
    if run is None:
        return LiveJob()
    return PastRun(run if isinstance(run, Run) else load(run))
