"""One past run, and the reports that its files give."""

import contextlib
import functools
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from viceroy import _views
from viceroy._debugger import ranks as rank_syntax
from viceroy._runtime.core.targets import Target
from viceroy.diagnosis._evidence import findings_in
from viceroy.history import _evidence, _format
from viceroy.history._format import HistoryError, Json
from viceroy.history._publish import SECONDS_ALIVE
from viceroy.vitals import _report as vitals

if TYPE_CHECKING:
    from viceroy._reports.logs import Logs
    from viceroy.diagnosis import Diagnosis, Timeline
    from viceroy.stacks import Stacks
    from viceroy.vitals import Vitals

_NO_STACKS = (
    "No stacks could be read. Each rank is shown at the line where it was last seen, and one "
    "that is called blocked may have been computing there."
)


class _Summary(NamedTuple):
    evidence: Json
    meshes: list[Target]
    notes: list[str]  # When and why it was saved, and what it lacks.
    finding: str | None  # None if nobody has worked it out.


def date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(min(max(seconds, 0), 2e11)))


def _select(target: str | None, meshes: list[Target]) -> list[Target]:
    """As a live command does. Empty for no target."""
    name, ranks = rank_syntax.split_target(target or "")
    if not name:
        procs = [mesh for mesh in meshes if mesh.kind == "procs"]
        return rank_syntax.select_in_each(procs, ranks) if ranks else []
    if named := [mesh for mesh in meshes if mesh.name == name]:
        return [rank_syntax.select(named[-1], ranks)]
    known = ", ".join(dict.fromkeys(mesh.name for mesh in meshes))
    raise LookupError(f"the run has no mesh named {name!r}; its meshes are {known}")


class Run(_views.Report):
    """A run in the history. A target is text, such as "trainers 0:4"."""

    folder: Path
    command: str
    host: str
    started: float
    ending: str
    """"running", "finished", "exited", "failed", "interrupted", "terminated" or "killed"."""
    detail: str
    """Follows `ending` in a sentence."""
    error: str
    """The whole text of the last failed call's error, if there was one."""
    traces: list[str]

    def __init__(self, folder: Path, only: str = "") -> None:
        """`only` names the summary to read, in place of the most telling one."""
        self.folder, self._only = folder, only
        self._left_out: dict[str, HistoryError] = {}  # Files without which the others still tell.
        record = _format.read(folder / _format.RUN)
        names = sorted(_format.from_disk(folder, os.listdir))
        self._has_vitals = _format.VITALS in names
        self._recovered_files = [name for name in names if name.startswith("recovered-")]
        paths = [str(folder / name) for name in names if name.endswith(".vtrace")]
        self.traces = _format.from_disk(folder, lambda _: list(filter(os.path.exists, paths)))
        with self._checked(_format.RUN):
            self.command, self.host = str(record["command"]), str(record["host"])
            self.started, self.updated = float(record["started"]), float(record["updated"])
            self.ending, self.detail = str(record["ending"]), str(record["detail"])
            self._summaries: dict[str, Json] = {
                name: {key: str(each[key]) for key in ("reason", "error", "finding")}
                | {"time": float(each["time"])}
                for name, each in record["summaries"].items()
                if name in (_format.LATEST, _format.FAILURE)
            }
            self.error = self._summaries.get(_format.FAILURE, {}).get("error", "")
            self._vitals_finding = str(record.get("vitals_finding", ""))
            self._ended_itself = bool(self.ending)
            self._pid = int(record["pid"])
            machine, start = _format.process_identity(self._pid)
            self.runs_here = not self.ending and [machine, start] == record["process"]
            is_here = machine == record["process"][0]
            if _format.ALIVE in names and not self.ending:
                self.updated = max(self.updated, _format.read(folder / _format.ALIVE)["time"])
        if not self.ending:
            is_recent = self.updated > time.time() - SECONDS_ALIVE
            self.runs_here &= _format.RECOVERED.format(0) not in names
            is_alive = self.runs_here if is_here else is_recent and not self._recovered_files
            self.ending = "running" if is_alive else "killed"
            with contextlib.suppress(HistoryError, LookupError):  # Its reports will say so.
                if any(host.get("ran_on") for host in self._recovered):
                    self.detail = "without its ranks, which ran on"

    @contextlib.contextmanager
    def _checked(self, what: str = "") -> Iterator[None]:
        try:
            yield
        except HistoryError:
            raise
        except FileNotFoundError as error:
            raise HistoryError(f"{error.filename} is missing") from None
        except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            cause = f"{type(error).__name__}: {error}"
            raise HistoryError(f"{self.folder / what} is damaged ({cause})") from None

    # Which summary

    def _saved_name(self) -> str:
        latest, failure = (self._summaries.get(n) for n in (_format.LATEST, _format.FAILURE))
        if self._only or not (latest and failure):
            return self._only or next(iter(self._summaries), "")
        is_moot = self.ending == "failed" and not latest["finding"]
        return _format.FAILURE if is_moot or failure["time"] > latest["time"] else _format.LATEST

    def _saved(self, name: str) -> _Summary:
        content, about = _format.read(self.folder / name), self._summaries[name]
        notes = [
            f"As of {date(about['time'])}" + f", when {about['reason']}" * bool(about["reason"])
        ]
        if name == _format.LATEST and (failure := self._summaries.get(_format.FAILURE)):
            notes.append(
                f"Earlier, {failure['reason']}. See --from {self.folder / _format.FAILURE}"
            )
        meshes = [Target.from_wire(text) for text in content["meshes"]]
        return _Summary(content["evidence"], meshes, notes, about["finding"])

    @functools.cached_property
    def _recovered(self) -> list[Json]:
        """What hosts have added since the controller's last word."""
        if self._only or self.ending == "running" or (self._ended_itself and self._summaries):
            return []
        hosts = []
        for name in self._recovered_files:
            try:
                hosts.append(_format.read(self.folder / name))
            except _format.DiskHangs:
                raise
            except HistoryError as error:
                self._left_out[name] = error
        if self._left_out and not (hosts or self._summaries):
            raise next(iter(self._left_out.values()))
        times = [each["time"] for each in self._summaries.values()]
        # A host that was lost long before the end says nothing of it.
        return [host for host in hosts if host["time"] > max(times, default=0) - SECONDS_ALIVE]

    def _joined(self) -> _Summary:
        hosts = self._recovered
        meshes = [Target.from_wire(text) for text in hosts[0]["meshes"]]
        procs = [proc for host in hosts for proc in host["evidence"]["procs"]]
        procs.sort(key=lambda proc: (proc["proc_mesh_id"], proc["proc_rank"]))
        frames = [frame for host in hosts for frame in host["evidence"]["frames"]]
        frames.sort(key=lambda frame: bool(frame[1]["source"]))  # The last one counts.
        names = {proc["mesh"] for proc in procs}
        evidence = {
            "procs": procs,
            "frames": frames,
            "focus": names.pop() if len(names) == 1 else "",
        }
        ended = date(max(host["time"] for host in hosts))
        notes = [f"As of {ended}, from the files that were left when it was killed", _NO_STACKS]
        if any(host.get("ran_on") for host in hosts):
            notes.append("Only its controller was killed. The ranks ran on, and were not watched")
        if lacking := sum(len(mesh.ranks) for mesh in meshes if mesh.kind == "procs") - len(procs):
            notes.append(
                f"The files of {_views.count(lacking, 'proc')} are on other hosts. To add them, "
                "run `viceroy history` there"
            )
        return _Summary(evidence, meshes, notes, None)

    @functools.cached_property
    def _summary(self) -> _Summary | None:
        with self._checked():
            name = self._saved_name()
            if not self._recovered:
                return self._saved(name) if name else None
            left = self._joined()
            if not name:
                return left
            try:
                saved = self._saved(name)
            except HistoryError as error:
                self._left_out[name] = error
                return left
            # It has whole stacks and every rank, so it is the better view of the same moment.
            theirs, ours = saved.evidence["procs"], left.evidence["procs"]
            is_sure = saved.finding and not (
                saved.finding.startswith("[straggler]") and _evidence.has_just_stalled(theirs)
            )
            if not _evidence.worked_since(_evidence.times_of(theirs), ours) and (
                is_sure or name == _format.FAILURE or not findings_in(left.evidence)
            ):
                return saved
            then = date(self._summaries[name]["time"])
            left.notes.append(
                f"For whole stacks from earlier, {then}, use --from {self.folder / name}"
            )
            return left

    def _needed_summary(self) -> _Summary:
        if self._summary is None:
            raise HistoryError(f"{self.folder} has no summary: no rank was running when it ended")
        return self._summary

    def _saved_evidence(self) -> tuple[Json, list[Target]] | None:
        """For the dashboard, with the meshes that it is about."""
        return (self._summary.evidence, self._summary.meshes) if self._summary else None

    # Reports

    @functools.cached_property
    def finding(self) -> str:
        """The first finding, or else the error that a call failed with. It may be empty."""
        name = self._saved_name()
        about = self._summaries.get(name, {})
        finding = about.get("finding", "")
        if self._recovered_files and self._summary and self._summary.finding is None:
            return "".join(f"[{each.kind}] {each.message}" for each in self.diagnose().findings[:1])
        reason = about["reason"] if name == _format.FAILURE else ""
        return str(finding or reason or self._vitals_finding)

    def notes(self) -> list[str]:
        """When and why its ranks were read, and what that lacks."""
        return [note.removesuffix(".") + "." * ("--from" not in note) for note in self._notes()]

    def _notes(self) -> list[str]:
        notes = self._summary.notes if self._summary else []
        return notes + [f"A file is left out: {error}" for error in self._left_out.values()]

    def diagnose(self, target: str | None = None) -> "Diagnosis":
        """What `viceroy.debug.diagnose` gave, or would have given, at that moment."""
        from viceroy.diagnosis import _examine

        summary = self._needed_summary()
        asked = _select(target, summary.meshes)
        with self._checked():
            report = _examine.diagnosis_of(summary.evidence, summary.meshes, asked)
            return report.with_vitals(vitals.saved_findings(self._vitals, asked))

    @functools.cached_property
    def _vitals(self) -> list[Json]:
        """What a killed job's hosts have left is later, if it is of all the ranks."""
        saved = [_format.read(self.folder / _format.VITALS)] if self._has_vitals else []
        left = [host["vitals"] for host in self._recovered if "vitals" in host]
        counts = [sum(len(part["procs"]) for part in parts) for parts in (left, saved)]
        return left if counts[0] >= counts[1] else saved

    def vitals(self, target: str | None = None, *, steps: int | None = None) -> "Vitals":
        """What `viceroy.debug.vitals` would have given when the ranks were last read."""
        vitals.check_steps(steps)
        asked = _select(target, self._needed_summary().meshes) if target else []
        with self._checked(_format.VITALS):
            return vitals.saved_vitals(self._vitals, asked, steps)

    def stacks(self, target: str | None = None) -> "Stacks":
        """What `viceroy.debug.stacks` would have given at that moment."""
        from viceroy.history import _stacks

        summary = self._needed_summary()
        asked = _select(target, summary.meshes)
        with self._checked():
            return _stacks.merge(summary.evidence, summary.meshes, asked)

    def _states(self, meshes: dict[str, Target]) -> dict[tuple[str, int], str]:
        """Of each rank of `meshes`, as the dashboard names them."""
        from viceroy.diagnosis import _states

        procs = self._needed_summary().evidence["procs"]
        diagnosed = _states.diagnosed(self.diagnose().findings, procs)
        with self._checked():
            read = {(p["proc_mesh_id"], p["proc_rank"]): _states.as_read(p)[0] for p in procs}
        return {
            (name, rank): _states.refined(read[proc], diagnosed.get(proc))
            for name, mesh in meshes.items()
            for rank in mesh.ranks
            if (proc := (mesh.proc_mesh_id, mesh.proc_rank(rank))) in read
        }

    def timeline(
        self, target: str | None = None, path: str | os.PathLike[str] | None = None
    ) -> "Timeline":
        """What `viceroy.debug.timeline` would have given. With `path`, it is also saved there."""
        from viceroy.history import _timeline

        summary = self._needed_summary()
        asked = _select(target, summary.meshes)
        with self._checked():
            result = _timeline.make(summary.evidence, summary.meshes, asked)
        if path is not None:
            result.save(path)
        return result

    def logs(self, target: str | None = None, grep: str | None = None, tail: int = 200) -> "Logs":
        """The ranks' last output, with equal lines folded."""
        from viceroy._native.history import fold_lines
        from viceroy._reports import logs

        wanted = logs.check_options(grep, tail)
        with self._checked():
            parts = [_format.read(self.folder / _format.OUTPUT)] if self._has_output() else []
            parts += self._recovered
            known = {
                mesh.id: mesh for part in parts for mesh in map(Target.from_wire, part["meshes"])
            }
            lines: _evidence.Output = {}
            for part in parts:
                for key, newer in part["lines"].items():
                    lines[key] = _evidence.continued(lines.get(key, []), newer)
        meshes = list(known.values())
        if rank_syntax.split_target(target or "")[0] and self._summary:
            meshes = self._summary.meshes + meshes  # Those have the actors' names.
        shown: list[logs.Line] = []
        for mesh in _select(target, meshes) or [each for each in meshes if each.kind == "procs"]:
            with self._checked():
                written = [
                    (rank, stream, text)
                    for rank in map(mesh.proc_rank, mesh.ranks)
                    for stream, text in lines.get(f"{mesh.proc_mesh_id}-{rank}", [])
                ]
                shown += logs.last_lines(mesh, fold_lines(written), wanted, tail)
        return logs.Logs(shown)

    def _has_output(self) -> bool:
        return self._ended_itself or bool(self._summaries)

    def __str__(self) -> str:
        ending = " ".join(filter(None, [self.ending, self.detail]))
        lines = [f"{date(self.started)} on {self.host}: {self.command}", f"  {ending}"]
        lines += [f"  {self.finding}"] * bool(self.finding)
        lines += [f"  --from {self.folder}"]
        return "\n".join(lines + [f"  trace {os.path.basename(each)}" for each in self.traces])

    def to_json(self) -> dict[str, Any]:
        names = ("command", "host", "started", "ending", "detail", "finding", "error", "traces")
        found = {name: getattr(self, name) for name in names}
        return {"folder": str(self.folder), "pid": self._pid, **found}
