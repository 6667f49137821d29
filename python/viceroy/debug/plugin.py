"""Joins the debugger to the runtime."""

import atexit
import json
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from viceroy._runtime import connection, hooks, services
from viceroy._runtime.instance import Instance
from viceroy._runtime.targets import Target, name_ranks
from viceroy.debug import compiled, engine, entry_points, workers
from viceroy.debug.residents import Resident

#: Run after the runtime has stopped its meshes, which the session may have to let go of. It
#: registers that after it has imported its plugins, and the last to register is the first to run.
at_exit: list[Callable[[], None]] = []
atexit.register(lambda: [close() for close in at_exit])

_announced = 0


def start_controller() -> None:
    from viceroy.debug import host

    host.get()


def start_proc() -> None:
    own = engine.Engine(_emit)
    entry_points.install()
    workers.install(str(connection.current().proc_directory))
    compiled.install(own)


def _emit(mesh: int, event: engine.Json) -> None:
    """It goes by the proc's rank, which is known even before the actor has started."""
    services.tell_controller(_receive, mesh, connection.current().address[2], json.dumps(event))


def _receive(mesh: int, proc_rank: int, event: str) -> None:
    from viceroy.debug import host

    host.get().receive(mesh, proc_rank, event)


def obey(mesh: int, text: str) -> None:
    """Carries out a command of the session in this process."""
    command = json.loads(text)
    if not workers.forward(mesh, command):
        for event in engine.current().handle(mesh, command):
            _emit(mesh, event)


def settings(mesh: Target) -> str:
    from viceroy.debug import client

    commands: str = client.call("add_mesh", mesh)
    return commands


def observe(instance: Instance, settings: str | None) -> hooks.ActorObserver:
    rank = instance.rank.rank
    commands = [
        each["command"]
        for each in json.loads(settings or "[]")
        if any(begin <= rank < end for begin, end in each["ranks"])
    ]
    resident = Resident(instance.mesh.id, threading.get_ident(), instance)
    engine.current().adopt(resident, commands)
    return _Observer(resident)


class _Observer(hooks.ActorObserver):
    """Overrides nothing that a successful call passes through."""

    def __init__(self, resident: Resident) -> None:
        self._resident = resident

    def message_failed(self, message: Any, error: BaseException, notes: dict[str, Any]) -> None:
        engine.current().failed(self._resident, error)

    def ended(self) -> None:
        resident = self._resident
        runner = resident.instance and resident.instance.runner
        if resident.failure and not (runner and runner.ending and runner.ending[2]):
            resident.failure = None  # It was stopped, and its frames would keep its memory.
        engine.current().retire(resident)


def actor_down(mesh_id: int, rank: int, reason: str) -> None:
    from viceroy.debug import host

    host.session().end_rank(mesh_id, rank, reason)


def forget_mesh(mesh_id: int) -> None:
    from viceroy.debug import host

    host.get().forget_mesh(mesh_id)


def failed_actor_stopped(mesh_id: int) -> None:
    if connection.current().role != "guest":
        engine.current().forget_failure(mesh_id)


def folder_restored() -> None:
    workers.listen_again(str(connection.current().proc_directory))


def stopping(target: Target | None) -> None:
    from viceroy.debug import host

    link = connection.active()
    if link and link.role == "controller":
        host.get().let_go(target)
    elif link and target is not None:
        services.tell_controller(host.call, "let_go", target)


def proc_down(mesh_id: int, rank: int, reason: str) -> None:
    from viceroy.debug import host

    host.get().end_proc(mesh_id, rank, reason)


def explain(error: BaseException, call: hooks.CallInfo) -> None:
    """Notes where to find the frames, for `post_mortem`."""
    ranks = [rank for rank in getattr(error, "ranks", None) or () if rank in call.failures]
    vars(error)["_frames_at"] = call.target.id, ranks or sorted(call.failures)


def waiting(call: hooks.CallInfo, seconds: float) -> None:
    """A call that waits for a stopped rank would otherwise look like a hang."""
    global _announced
    if connection.current().role != "controller":
        return
    from viceroy.debug import host

    own = host.get()
    if own.session.has_editor():
        return
    fresh: dict[tuple[str, str], list[int]] = {}
    stops = own.stops()
    for stop in stops:
        if stop["serial"] > _announced and stop["reason"].startswith(("breakpoint", "exception")):
            place = f"{stop['label']}:{stop['line']}"
            fresh.setdefault((stop["mesh_name"], place), []).append(stop["rank"])
    _announced = max((stop["serial"] for stop in stops), default=_announced)
    for (mesh, place), ranks in fresh.items():
        command = f"attach {mesh} {ranks[0]}"
        advice = f"`viceroy {command} --controller {os.getpid()}` in a terminal"
        if "IPython" in sys.modules and sys.modules["IPython"].get_ipython():
            advice = f"`%{command}` after interrupting this cell (the call goes on), or {advice}"
        print(
            f"viceroy: {name_ranks(mesh, ranks)} stopped at {place}. Run {advice}.",
            file=sys.stderr,
            flush=True,
        )
