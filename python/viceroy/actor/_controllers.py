"""Actors that exist once, by name, in the controller's process."""

from typing import Any

from viceroy._runtime import ownership, services
from viceroy._runtime.endpoints import endpoint
from viceroy._runtime.future import Future
from viceroy.actor._interface import Actor
from viceroy.actor._proc_mesh import this_proc

_by_name: dict[str, Any] = {}


def get_or_spawn_controller(name: str, Class: type, /, *args: Any, **kwargs: Any) -> Future[Any]:
    """The actor of this name, which is spawned if there is none yet. It works from any actor."""
    return services.ask_controller_as_actor(_get_or_spawn, name, Class, args, kwargs, lane="named")


def _get_or_spawn(name: str, cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    known = _by_name.get(name)
    if known is None or known._target.id not in ownership.owned:
        known = _by_name[name] = this_proc().spawn(name, cls, *args, **kwargs)
    return known


class DebugController(Actor):
    """What `viceroy debug` talks to, for programs that ask themselves."""

    @endpoint
    def list(self, print_output: bool = True) -> Any:
        """The actors that are paused."""
        from viceroy import debug

        paused = debug.wait(count=0, timeout=0)
        if print_output:
            print(paused)
        return paused.to_json()


def debug_controller() -> Any:
    return get_or_spawn_controller("debug_controller", DebugController).get()
