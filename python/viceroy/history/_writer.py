"""Reads a running job, and writes its folder in the history. It runs on the history's thread.

Diagnosis and replay are imported when they are needed: most short runs never need them.
"""

import contextlib
import functools
import json
import os
import re
import shlex
import shutil
import sys
import time
from typing import TYPE_CHECKING, NamedTuple

import viceroy
from viceroy._native.history import KEEP_MARK
from viceroy._runtime.code import sources
from viceroy._runtime.core import output, services, targets
from viceroy._runtime.core.connection import Connection
from viceroy._runtime.core.targets import Target
from viceroy._secrets import Secrets
from viceroy._views import alerts
from viceroy.history import _format
from viceroy.history._format import Json
from viceroy.history._outbox import CannotSave, Outbox

if TYPE_CHECKING:
    from viceroy.diagnosis._examine import Examined

_DEFAULT_QUOTA = 8 << 30
_OUTPUT_IN_ALL, _OUTPUT_OF_A_PROC, _LEAST_OUTPUT = 8 << 20, 64 << 10, 2 << 10  # Bytes.
_LONGEST_LINE, _LONGEST_ERROR = 500, 16 << 10
_SHARE_FOR_TRACES = 0.05  # Of the run's time. A healthy job may stall at each checkpoint.
_SECONDS_TO_MARK = 1.0
_SECONDS_TO_DIE = 60.0  # After SIGTERM.


class Failure(NamedTuple):
    reason: str
    error: str
    traces: list[str]


def _quota() -> int:
    if not (text := os.environ.get("VICEROY_HISTORY_QUOTA")):
        return _DEFAULT_QUOTA
    from viceroy._replay.settings import parse_size

    try:
        return parse_size("VICEROY_HISTORY_QUOTA", text)
    except ValueError as error:
        print(f"viceroy: {error}. The default is used.", file=sys.stderr)
        return _DEFAULT_QUOTA


def _command() -> list[str]:
    words = [os.path.basename(sys.orig_argv[0]), *sys.orig_argv[1:]] if sys.orig_argv else sys.argv
    for index, word in enumerate(words[:4]):
        if os.path.basename(word) == "viceroy":
            return ["viceroy", *words[index + 1 :]]
    return words


def _meshes() -> list[Target]:
    """None for a replay, which is no run of its own."""
    meshes = targets.meshes()
    classes = {mesh.class_name for mesh in meshes if mesh.kind == "actors"}
    return [] if classes == {"ReplayedRank"} else meshes


class Writer:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._started = time.time()
        self._folder = _format.root() / "-".join(
            [time.strftime("%Y%m%d-%H%M%S"), re.sub(r"[^\w.]", "_", os.uname().nodename) or "_"]
            + [str(os.getpid()), os.urandom(2).hex()]
        )
        self._secrets = Secrets()
        self._marked: list[Target] = []
        self.has_folder = False
        self._signalled_at: float | None = None  # What dies from then on is no news.
        self._summaries: dict[str, Json] = {}  # What run.json says of each.
        self._read_at: dict[str, float] = {}  # The times of the last summary's procs.
        self._failed_at: dict[str, float] | None = None  # The failure's, until the job works again.
        self._traced_at: dict[str, float] = {}
        # Kept only if the signal was not for the whole job, which saves the culprit's trace itself.
        self._sigterm_traces: list[str] = []
        self._seconds_tracing = 0.0
        self._advice = ""  # About the latest trace, until it is printed.
        self._ending = ("", "")
        self._vitals_finding = ""
        self._complaints: set[str] = set()

    @functools.cached_property
    def _outbox(self) -> Outbox:
        return Outbox(self._connection.directory / "outbox", self._folder, self._quota)

    @functools.cached_property
    def _quota(self) -> int:
        return _quota()

    @functools.cached_property
    def _description(self) -> Json:
        self._learn_secrets()
        directory = ""
        with contextlib.suppress(FileNotFoundError):
            directory = os.getcwd()
        return {
            "viceroy": viceroy.__version__,
            "command": shlex.join(self._hide(word) for word in _command())[: 4 * _LONGEST_LINE],
            "directory": directory,
            "host": os.uname().nodename,
            "pid": os.getpid(),
            "process": _format.process_identity(os.getpid()),
            "started": self._started,
            "updated": self._started,
            "ending": "",
            "detail": "",
            "summaries": {},
        }

    def _learn_secrets(self) -> None:
        self._secrets.learn_environment()
        self._secrets.learn_object([sys.orig_argv, sys.argv])
        for text in sources.known().values():
            self._secrets.learn_text(text)

    def _hide(self, text: str, longest: int = _LONGEST_LINE) -> str:
        self._secrets.learn_text(text, is_code=False)
        return self._secrets.scrub_text(text)[:longest]

    def complain(self, cause: str) -> None:
        if cause not in self._complaints:
            self._complaints.add(cause)
            with contextlib.suppress(OSError, ValueError):
                print(
                    f"viceroy: cannot save this run in {self._folder.parent}: {cause}. The job is "
                    "not affected. VICEROY_HISTORY_DIR chooses another folder.",
                    file=sys.stderr,
                    flush=True,
                )

    # For the case that the job is killed

    def mark(self, only_if_changed: bool) -> None:
        """Has the agents keep each proc's folder, with what is needed to make sense of it."""
        meshes = _meshes()
        if self._ending[0] or (only_if_changed and meshes == self._marked):
            return
        if not meshes:
            return self._unmark()
        mark = {
            "format": _format.VERSION,
            "run": self._description,
            "folder": str(self._folder),
            "quota": self._quota,
            "meshes": [mesh.to_wire() for mesh in meshes],
        }
        self._marked = meshes
        self._send_marks(json.dumps(mark))

    def _send_marks(self, text: str) -> None:
        for mesh in self._marked:
            if mesh.kind == "procs":
                services.ask_agents(mesh, "keep", {"text": text}, _SECONDS_TO_MARK)

    def _unmark(self) -> None:
        self._send_marks("")
        self._marked = []
        # Those of hosts that this machine stood in for, and whose agents were killed.
        for folder in ("agent-*/session", "left-*"):
            for path in self._connection.directory.glob(f"host-0/{folder}/*/*/{KEEP_MARK}"):
                path.unlink(missing_ok=True)

    # Summaries

    def needs_summary(self) -> bool:
        """Call it each minute. A run that needs none only shows that it is alive."""
        if self._signalled_at is not None:
            if time.monotonic() < self._signalled_at + _SECONDS_TO_DIE:
                return False
            self._signalled_at, self._ending = None, ("", "")  # The job has outlived SIGTERM.
        if self._has_changed():
            return True
        if self.has_folder:
            self._outbox.put(_format.ALIVE, {"time": time.time()})
            self._deliver()
        return False

    def _has_changed(self) -> bool:
        """Cheaply, since most notebooks are idle most of the time."""
        if not any(mesh.kind == "actors" for mesh in _meshes()):
            return False
        from viceroy.diagnosis import _readings
        from viceroy.history import _evidence

        procs = [
            {"proc_mesh_id": mesh, "proc_rank": rank, "now": reading.proc}
            for (mesh, rank), reading in _readings.read(depth=1).items()
        ]
        return any(map(_evidence.is_busy, procs)) or _evidence.worked_since(self._read_at, procs)

    def _examine_at_once(self) -> "Examined":
        from viceroy.diagnosis import _examine

        return _examine.gather([], watch=0.05, patience=0.2)

    def save(self, event: str, reason: str, examined: "Examined") -> None:
        """`event` is "routine", or that of the hook `diagnosed`."""
        from viceroy.history import _evidence

        if self._ending[0] or self._signalled_at is not None:
            return
        suspects = _evidence.suspects(examined.evidence, examined.found)[:1]
        # A hang that no call waits for shows as two summaries with no work between them.
        is_stall = event == "stall" or (
            event == "routine" and not _evidence.worked_since(self._read_at, suspects)
        )
        self._signalled_at = time.monotonic() if event == "signal" else None
        failure = self._summaries[_format.FAILURE] if self._failed_at is not None else {}
        if event == "signal" and "died of SIGTERM" in failure.get("finding", ""):
            self._failed_at = None  # The same signal reached the ranks a moment sooner.
            del self._summaries[_format.FAILURE]
        if not self._put(_format.LATEST, reason, examined):
            return
        self.send()
        affordable = self._seconds_tracing <= _SHARE_FOR_TRACES * (time.time() - self._started)
        is_new = _evidence.worked_since(self._traced_at, suspects)
        is_due = event == "signal" or (is_stall and affordable)
        if suspects and is_new and is_due and not _evidence.has_failed(suspects[0]):
            self._save_trace(suspects[0])
        if event != "routine" and self._advice:  # It follows a finding, and would puzzle alone.
            print(f"viceroy: {self._advice}", file=sys.stderr, flush=True)
            self._advice = ""

    def read_failure(self, failure: Failure) -> None:
        """`send` comes afterwards, so that whoever waits to stop the ranks waits for no disk."""
        if not self._ending[0] and self._signalled_at is None and _meshes():
            self._put(_format.FAILURE, failure.reason, self._examine_at_once(), failure.error)
        if "SIGTERM" in failure.reason + failure.error:
            self._sigterm_traces += failure.traces
            return
        for trace in failure.traces if self.has_folder else []:
            self._outbox.link(trace)

    def _put(self, name: str, reason: str, examined: "Examined", error: str = "") -> bool:
        """What follows a failure does not take its place, until the job has worked again."""
        from viceroy.history import _evidence

        evidence, found = examined.evidence, examined.found
        procs, meshes = evidence["procs"], _meshes()
        if not (procs and meshes):
            return False
        if self._failed_at is not None and not _evidence.worked_since(self._failed_at, procs):
            known = self._summaries[_format.FAILURE]
            if error and not known["error"]:
                known |= {"reason": self._hide(reason), "error": self._hide(error, _LONGEST_ERROR)}
            return True
        self._learn_secrets()
        self._put_output()  # First, since it may show what is a secret.
        self._put_vitals()
        _evidence.hide_secrets(evidence, self._secrets)
        self._outbox.put(
            name, {"meshes": [each.to_wire() for each in meshes], "evidence": evidence}
        )
        self._summaries[name] = {
            "time": time.time(),
            "reason": self._hide(reason),
            "error": self._hide(error, _LONGEST_ERROR),
            "finding": self._hide(f"[{found[0]['kind']}] {found[0]['message']}") if found else "",
        }
        self.has_folder, self._read_at = True, _evidence.times_of(procs)
        self._failed_at = self._read_at if name == _format.FAILURE else None
        return True

    def save_vitals(self, has_findings: bool) -> None:
        """A run with a finding is worth its folder, however short it is."""
        if self._ending[0]:
            return
        if has_findings and not self.has_folder:
            self._put(_format.LATEST, "its vitals showed a fault", self._examine_at_once())
        elif self.has_folder:
            self._put_vitals()
        self.send()

    def _put_vitals(self) -> None:
        """Those of meshes that have been stopped stay, until another has some."""
        from viceroy.vitals._live import saved_form

        if (content := saved_form()) is None:
            return
        for finding in content["findings"]:
            finding["message"] = self._hide(finding["message"], _LONGEST_ERROR)
        first = [f"[{each['kind']}] {each['message']}" for each in content["findings"][:1]]
        self._vitals_finding = "".join(first)[:_LONGEST_LINE]
        self._outbox.put(_format.VITALS, content)

    def _put_output(self) -> None:
        """Also of the meshes that were stopped last."""
        from viceroy.history import _evidence

        output.flush()
        meshes = list(output.logged_meshes.values())
        share = _OUTPUT_IN_ALL // max(sum(len(mesh.ranks) for mesh in meshes), 1)
        size = max(min(share, _OUTPUT_OF_A_PROC), _LEAST_OUTPUT)
        lines: _evidence.Output = {}
        for mesh in meshes:
            for rank in mesh.ranks:
                if last := self._connection.node.last_output(mesh.id, rank, size):
                    texts = [(fd, text[-size:].decode(errors="replace")) for fd, text in last]
                    lines[f"{mesh.id}-{rank}"] = texts
        content = {"meshes": [mesh.to_wire() for mesh in meshes]}
        self._outbox.put(
            _format.OUTPUT, content | {"lines": _evidence.hide_in_output(lines, self._secrets)}
        )

    def _save_trace(self, proc: Json) -> None:
        from viceroy._replay.record import saving
        from viceroy.history import _evidence

        self._traced_at = _evidence.times_of([proc])
        if not (actor := _evidence.main_actor(proc)):
            return
        mesh = next((each for each in targets.actor_meshes() if each.id == actor["mesh_id"]), None)
        if mesh is None:
            return
        began, name = time.monotonic(), saving.new_name(mesh.name, actor["rank"])
        who = targets.name_ranks(mesh.name, [actor["rank"]])
        path = self._outbox.path_for(name)
        room = min(
            shutil.disk_usage(path.parent).free // 2, self._quota // 2
        )  # The job needs some.
        try:
            saving.save_one(mesh.select([actor["rank"]]), path, room)
        except (RuntimeError, ValueError) as error:
            if "recording is off" not in str(error):
                self.complain(f"no trace of {who} could be made: {error}")
            return
        finally:
            self._seconds_tracing += time.monotonic() - began
        if self._deliver():
            command = f"{alerts.replay_command()} {self._folder / name}"
            self._advice = f"To run {who} again by itself: {command}"
        path.unlink(missing_ok=True)  # It is too large to wait for the next time.

    def end(self, ending: str, detail: str) -> None:
        """A run that has no folder yet gets one only if it has failed."""
        try:
            if ending == "terminated":
                self._signalled_at = time.monotonic()
            if not self._ending[0]:
                self.has_folder |= ending == "failed" and bool(output.logged_meshes)
                is_current = ending == "terminated" or (ending == "failed" and self._failed_at)
                if self.has_folder and not is_current and self._has_changed():
                    self._put(_format.LATEST, "the program ended", self._examine_at_once())
                if detail:
                    self._learn_secrets()
                self._ending = ending, self._hide(detail).partition("\n")[0]
        finally:
            self._unmark()
        if self.has_folder:
            while self._sigterm_traces and self._ending[0] != "terminated":
                self._outbox.link(self._sigterm_traces.pop())
            self._put_output()
            self.send()

    def send(self) -> None:
        if self.has_folder:
            run = {"updated": time.time(), "summaries": self._summaries}
            run |= {"ending": self._ending[0], "detail": self._ending[1]}
            run["vitals_finding"] = self._vitals_finding
            self._outbox.put(_format.RUN, self._description | run)
            self._deliver()

    def _deliver(self) -> bool:
        try:
            self._outbox.send()
        except CannotSave as cause:
            self.complain(str(cause))
            return False
        return True
