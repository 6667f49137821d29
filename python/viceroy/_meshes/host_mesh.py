"""A mesh of hosts."""

import dataclasses
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from viceroy._meshes import replaced
from viceroy._meshes.mesh import Mesh, checked_sizes
from viceroy._meshes.proc_mesh import ProcMesh, owner_id, restart_procs, this_proc
from viceroy._native.node import Route
from viceroy._native.shape import Slice
from viceroy._runtime.core import connection, hosts, instance, ownership
from viceroy._runtime.core.future import Future, Steps
from viceroy._runtime.core.targets import Target
from viceroy._runtime.messages.coordinates import Extent, Point
from viceroy._runtime.procs import launch
from viceroy._runtime.procs.launch import BootstrapCommand

MOST_PROCS_PER_HOST = 4096


class HostMesh(Mesh):
    """A mesh of hosts, on which procs are spawned."""

    _view: object = None
    """Shared with its slices, and marks the procs that they spawn. With none, `stop` takes all."""
    _is_copy = False

    def __init__(self, labels: tuple[str, ...], hosts: Slice) -> None:
        self._labels = labels
        self._ranks = hosts
        self._python: str | None = None

    def _new_view(self) -> Self:
        other = self._reshaped(self._labels, self._ranks)
        other._view = object()
        return other

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("_labels", "_ranks", "_python")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _is_copy=True)

    def spawn_procs(
        self,
        per_host: Mapping[str, int] | None = None,
        bootstrap: Callable[[], Any] | None = None,
        name: str | None = None,
        proc_bind: Sequence[Mapping[str, str]] | None = None,
        bootstrap_command: BootstrapCommand | Callable[[Point], BootstrapCommand] | None = None,
    ) -> ProcMesh:
        """Starts procs on each host, and returns their mesh at once.

        `bootstrap` runs in each before any actor. `proc_bind` has the CPUs of each of a host's.
        `bootstrap_command` starts the interpreters, or is a function from a point to its command.
        """
        local = checked_sizes({} if per_host is None else per_host)
        if both := [label for label in local if label in self._labels]:
            raise ValueError(f"per_host labels {both} overlap with host labels {self._labels}")
        extent = Extent([*self._labels, *local], [*self._ranks.sizes, *local.values()])
        count = math.prod(local.values())
        if count > MOST_PROCS_PER_HOST:
            raise ValueError(f"{count} procs per host is over the limit of {MOST_PROCS_PER_HOST}")
        if name is not None and not isinstance(name, str):
            raise TypeError(f"the name of a proc mesh is a string, not {name!r}")
        if proc_bind is not None and len(proc_bind) != count:
            raise ValueError(
                f"proc_bind length ({len(proc_bind)}) must equal procs_per_host ({count})"
            )
        if bootstrap is not None and not callable(bootstrap):
            raise TypeError(f"bootstrap must be a function, not {bootstrap!r}")
        if (own := connection.active()) and own.dismissed_hosts & {*self._ranks.ranks()}:
            raise RuntimeError("HostMesh has already been shut down: attach its hosts again")
        if callable(bootstrap_command):
            commands = [bootstrap_command(Point(rank, extent)) for rank in range(extent.nelements)]
        else:
            commands = [bootstrap_command or launch.default_bootstrap_cmd()]
        if self._python is not None:
            commands = [dataclasses.replace(each, program=self._python) for each in commands]

        owner = instance.here()
        mesh = owner.link.new_id()
        ranks = Slice.new_row_major(extent.sizes)
        route = Route(mesh, self._ranks, count, ranks)
        target = Target("procs", mesh, name or "procs", (*extent,), route, owner_id(owner))
        start = [launch.describe(target, each, bootstrap, proc_bind or []) for each in commands]
        owner.link.introduce(target)
        ownership.adopt(target, start)
        ownership.owned[mesh].view = self._view
        restart_procs(ownership.owned[mesh], ranks)
        procs = ProcMesh(target, target.labels, ranks)
        procs._lease = replaced.lease(target)
        return procs

    def with_python_executable(self, python_executable: str) -> Self:
        """These hosts, with procs that run that interpreter. Viceroy must be installed for it."""
        other = self._reshaped(self._labels, self._ranks)
        other._python = os.fspath(python_executable)
        return other

    @property
    def initialized(self) -> Future[bool]:
        """Raises `SupervisionError`, with the cause, if a host could not be attached or is lost."""
        return Future._of(self._joined())

    def _joined(self) -> Steps[bool]:
        if remote := [host for host in self._ranks.ranks() if host != 0]:
            hosts.check((yield from hosts.lost_reasons(remote)._as_steps()))
        return True

    def stop(self) -> Future[None]:
        """Once waited for, stops the procs that the caller spawned on these hosts. For the mesh
        of a `job.state()`, those are just the ones spawned through it or its slices."""
        return Future._of(self._stop(self._view))

    def _stop(self, view: object) -> Steps[None]:
        mine = set(self._ranks.ranks())
        for entry in ownership.everything():
            is_mine = entry.owner is instance.here() and view in (None, entry.view)
            if entry.target.kind == "procs" and is_mine:
                spans = entry.target.route.spans()
                part = entry.target.select(
                    rank for host, *span in spans if host in mine for rank in range(*span)
                )
                for source in ownership.begin_stop(part, "its hosts were stopped"):  # noqa: UP028
                    yield source  # It is sent the replies, which a list's iterator cannot take.
                ownership.end_stop(part)

    def shutdown(self) -> Future[None]:
        """Stops the caller's procs there, and then the agents, but not the controller's own."""
        return Future._of(self._shutdown())

    def _shutdown(self) -> Steps[None]:
        if self._is_copy:
            raise RuntimeError(
                "cannot shut down `HostMesh` that is a reference instead of owned: it has been "
                "pickled. Call shutdown on the mesh that the controller attached"
            )
        if connection.current().role != "controller":
            raise ValueError("only the controller can shut hosts down")
        yield from self._stop(None)
        connection.current().dismissed_hosts |= {*self._ranks.ranks()} - {0}
        yield from hosts.lost_reasons(self._ranks.ranks())._as_steps()
        yield from hosts.dismiss(self._ranks.ranks())._as_steps()

    def sync_workspace(
        self, workspace: Any = None, conda: bool = False, auto_reload: bool = False
    ) -> Future[None]:
        """Once waited for, copies the changed files of a `Workspace`, a folder, or else the working
        directory, to the hosts that do not see it. Procs then run in it and import from it.

        `auto_reload` also runs changed modules again in the procs that have imported them."""
        from viceroy import _workspace

        return _workspace.sync(self, workspace, conda, auto_reload)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.shutdown()

    def __repr__(self) -> str:
        return f"HostMesh({self.extent})"


def this_host() -> HostMesh:
    """The host that this code runs on. It has no dimensions."""
    return this_proc().host_mesh


def hosts_from_config(name: str) -> HostMesh:
    """Two hosts that are really this machine, each with an agent of its own."""
    return HostMesh(("hosts",), hosts.start_local(2))
