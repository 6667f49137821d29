"""Actors that exist once, by name, in the controller's process."""

from dataclasses import dataclass
from typing import Any

from viceroy._runtime import ownership, services, targets
from viceroy._runtime.endpoints import endpoint
from viceroy._runtime.future import Future
from viceroy.actor._interface import Actor
from viceroy.actor._proc_mesh import this_proc

_by_name: dict[str, Any] = {}


def get_or_spawn_controller(name: str, Class: type, *args: Any, **kwargs: Any) -> Future[Any]:
    """The actor of this name, which is spawned if there is none yet. It works from any actor."""
    return services.ask_controller_as_actor(_get_or_spawn, name, Class, args, kwargs, lane="named")


def _get_or_spawn(name: str, cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    known = _by_name.get(name)
    if known is None or known._target.id not in ownership.owned:
        known = _by_name[name] = this_proc().spawn(name, cls, *args, **kwargs)
    return known


@dataclass(frozen=True)
class DebugSessionInfo:
    """An actor that is paused."""

    actor_name: str
    rank: int
    coords: dict[str, int]
    function: str
    lineno: int


class DebugController(Actor):
    """Monarch's view of the debugger. `viceroy.debug` has the rest."""

    @endpoint
    def wait_pending_session(self) -> None:
        """Returns once an actor is paused."""
        from viceroy import debug

        debug.wait()

    @endpoint
    def list(self, print_output: bool = True) -> list[DebugSessionInfo]:
        from viceroy import debug

        paused = debug.paused()
        if print_output:
            print(paused)
        meshes = {mesh.id: mesh for mesh in targets.actor_meshes()}
        return [
            DebugSessionInfo(
                mesh.name, stop.rank, mesh.coordinates(stop.rank), stop.function, stop.line
            )
            for stop in paused.stops
            if (mesh := meshes.get(stop.mesh))
        ]


def debug_controller() -> Any:
    """The one `DebugController`."""
    return get_or_spawn_controller("debug_controller", DebugController).get()
