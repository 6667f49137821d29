"""Which job a command or a magic is about: Viceroy's running one, a past run, or one that was
started without Viceroy."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from viceroy._runtime.core.targets import Target
    from viceroy.history import Run

PID_HELP = "A job started without Viceroy: its launcher, or a rank."
SLURM_JOB_HELP = "A Slurm job started without Viceroy."
HOSTS_HELP = "Find a job's ranks there, by ssh. Such as: a,b or node[1-4]"


@dataclass(frozen=True)
class Job:
    """The arguments that choose it, as they were typed."""

    words: list[str] | None = None
    source: str | None = None
    controller: int | None = None
    pid: int | None = None
    slurm_job: str | None = None
    hosts: str | None = None
    namespace: Mapping[str, Any] | None = None
    """A notebook's variables. A terminal has none, and must join the controller."""

    @property
    def text(self) -> str:
        return " ".join(self.words or ())

    def target(self) -> "list[Target] | None":
        from viceroy._reports.meshes import typed_target

        return typed_target(self.words or [], self.namespace or {})

    def outside(self, options: Mapping[str, object]) -> dict[str, Any]:
        """The arguments of `stacks` or `diagnose` for a job started without Viceroy, or else none.
        `options` are those that need a job of Viceroy's, by flag."""
        given = {"pid": self.pid, "slurm_job": self.slurm_job, "hosts": self.hosts}
        given = {name: value for name, value in given.items() if value is not None}
        own = {"a mesh": self.words, "--from": self.source, "--controller": self.controller}
        clashes = [flag for flag, value in {**own, **options}.items() if value not in (None, [])]
        if given and clashes:
            flag = "--" + next(iter(given)).replace("_", "-")
            raise ValueError(f"{clashes[0]} cannot be combined with {flag}")
        return given

    def open(self, options: Mapping[str, object] = {}, with_notes: bool = False) -> "Run | None":
        """The run that `--from` names, after saying on stderr which it is. Or else None, with the
        running job in reach. `options` are those that need a running job, by flag."""
        if self.source is None:
            from viceroy._runtime.core import connection

            if self.namespace is None:
                connection.join(self.controller)
            return None
        from viceroy._views import alerts
        from viceroy.history import load

        live = {**options, "--controller": self.controller}
        if given := [flag for flag, value in live.items() if value not in (None, False)]:
            raise ValueError(f"{given[0]} needs a running job, and cannot be combined with --from")
        run = load(self.source)
        ending = " ".join(filter(None, [run.ending, run.detail]))
        lines = [f"From {run.folder}", f"{run.command}: {ending}"]
        if with_notes:
            lines += run.notes()
            lines += [f"Trace: {alerts.replay_command()} {trace}" for trace in run.traces]
        print(*lines, sep="\n", end="\n\n", file=sys.stderr, flush=True)
        return run
