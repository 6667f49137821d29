"""A mesh of actors: spawning, stopping, and finding its endpoints."""

import contextlib
import dataclasses
import difflib
import functools
import time
from typing import Any

from viceroy import config
from viceroy._meshes import replaced
from viceroy._meshes.endpoint import Callee, Endpoint, NotAnEndpoint
from viceroy._meshes.interface import Interface, Method
from viceroy._meshes.mesh import Mesh
from viceroy._runtime.code import modules
from viceroy._runtime.core import hooks, instance, ownership, services
from viceroy._runtime.core.future import Future, Steps, ready
from viceroy._runtime.core.instance import Description
from viceroy._runtime.core.targets import Target
from viceroy._runtime.core.waiting import Complete, Gathered, Source
from viceroy._runtime.messages import pickling, wire


class ActorMesh[T](Mesh):
    """Has an `Endpoint` for each endpoint of its class. It can travel in messages."""

    _STATE = ("_target", "_interface", "_lease", "_constructed", "_labels", "_ranks")

    def __init__(self, target: Target, interface: Interface) -> None:
        self._target = target
        self._interface = interface
        self._labels = target.labels
        self._ranks = target.route.ranks
        self._lease: replaced.Lease | None = None
        self._constructed: Future[None] | None = None

    def _shared_state(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in self._STATE}

    def _uncached(self) -> "ActorMesh[T]":
        """For an endpoint to hold, with no cycle to keep the mesh from being freed."""
        return self._reshaped(self._labels, self._ranks)

    def __getstate__(self) -> dict[str, Any]:
        return self._shared_state() | {"_constructed": None}

    def _as_target(self) -> Target:
        return self._target.narrowed(self._ranks)

    def __getattr__(self, name: str) -> Any:
        if name in self._STATE or (name.startswith("__") and name.endswith("__")):
            raise AttributeError(name)
        method = self._interface.methods.get(name)
        if method is None:
            names = self._endpoint_names()
            guess = "".join(
                f" Did you mean {n!r}?" for n in difflib.get_close_matches(name, names, 1)
            )
            raise AttributeError(
                f"{self._target.class_name} has no endpoint {name!r}; it has "
                f"{', '.join(names) or 'none'}.{guess}"
            )
        if method.options is None:
            return NotAnEndpoint(self, name, method)
        vars(self)[name] = Endpoint(self, name, method, method.options.explicit_port)
        return vars(self)[name]

    def _endpoint_names(self) -> list[str]:
        return [name for name, method in self._interface.methods.items() if method.options]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._endpoint_names()]

    @property
    def initialized(self) -> Future[None]:
        """Done when the constructors have returned."""
        return self._constructed or ready(None)

    def stop(self, reason: str = "stopped by client") -> Future[None]:
        """Has each actor finish its messages and run `__cleanup__`, waited for or not.

        A constructor that no call waits for gets `stop_timeout`, and is then left behind."""
        target = self._as_target()
        return Future._of(self._stopped(target, ownership.begin_stop(target, reason), reason))

    def _stopped(self, target: Target, sources: list[Source], reason: str) -> Steps[None]:
        deadline = time.monotonic() + config.seconds("stop_timeout")
        for source in sources:
            source.describe = Callee(self, "stop").describe
            if isinstance(source, Complete):
                source.reminder = deadline, functools.partial(_tell_to_give_up, target, reason)
            yield source
        ownership.end_stop(target)

    @property
    def respawn(self) -> Any:
        """`respawn() -> Future[None]` constructs anew, in place, the actors of this slice that have
        failed or stopped. Dead procs that the caller owns are restarted first. Other ranks are left
        as they are. An endpoint of this name hides it, since Monarch allows one."""
        return self.__getattr__("respawn") if "respawn" in self._endpoint_names() else self._respawn

    def _respawn(self) -> Future[None]:
        from viceroy._meshes.proc_mesh import restart_procs

        entry = ownership.entry_of(self._target, "respawn")
        if procs := ownership.owned.get(self._target.proc_mesh_id):
            restart_procs(procs, self._ranks)
        entry.down -= set(self._as_target().ranks)
        return self._construct(*entry.start)

    def _construct(self, description: Description, payload: wire.Payload | None) -> Future[None]:
        target = self._target
        if payload is None:
            raise ValueError(
                f"cannot respawn {target.name}: its constructor took distributed tensors, which "
                "are not kept. Spawn it anew"
            )
        description = dataclasses.replace(
            description,
            settings=hooks.run("settings", self._as_target()),
            import_path=modules.import_path(),
        )
        payload = payload[0], [*payload[1], pickling.dumps_whole(description)]
        place = "main thread" if description.on_main_thread else ""
        heading = (wire.SPAWN, target.route.select(self._ranks), target.id, "__init__", place)
        callee = Callee(self, "__init__")
        source = instance.here().link.request(heading, payload, Gathered, callee.describe)
        return Future(source, callee.check)

    def __repr__(self) -> str:
        return f"ActorMesh({self._target.name}: {self._target.class_name}, {self.extent})"


_RESERVED = {name for name in dir(ActorMesh) if not name.startswith("_")} - {"respawn"}


def _tell_to_give_up(target: Target, reason: str) -> None:
    with contextlib.suppress(ConnectionError):
        services.tell(target, _give_up_constructor, target.id, reason, lane="stops")


def _give_up_constructor(mesh: int, reason: str) -> None:
    if (actor := instance.live.get(mesh)) and (runner := actor.runner):
        runner.give_up_constructor(reason)


def revive(entry: ownership.Owned, proc_ranks: list[int]) -> list[Future[None]]:
    """Constructs anew the actors of a mesh that were on these procs."""
    target = entry.target
    ranks = [rank for proc in proc_ranks if (rank := target.rank_of(proc)) is not None]
    entry.down -= set(ranks)
    mesh: ActorMesh[Any] = ActorMesh(target, Interface({}, False))
    routes = target.select(ranks).routes()
    return [
        mesh._reshaped(target.labels[: route.ranks.ndim], route.ranks)._construct(*entry.start)
        for route in routes
    ]


def spawn(
    target: Target, procs: Target, cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> ActorMesh[Any]:
    interface = Interface.of(cls, _RESERVED)
    call = f"{cls.__name__}.__init__"
    Method.of(cls, "__init__").check(call, len(args), tuple(kwargs))
    mesh: ActorMesh[Any] = ActorMesh(target, interface)

    def dump() -> wire.Payload:
        try:
            return pickling.frozen(pickling.dumps((cls, args, kwargs)))
        except Exception as error:
            pickling.dumps_arguments(args, kwargs, call)
            raise pickling.cannot_send([("the class", cls)], call, error) from None

    payload, has_tensors = (
        hooks.tensors().lend(mesh, call, dump) if hooks.tensor_class else (dump(), False)
    )
    owner = instance.here()
    owner.link.sending(f"{target.name}.__init__", payload, (args, kwargs))
    description = Description(
        target,
        procs,
        is_async=interface.is_async,
        on_main_thread=getattr(cls, "_viceroy_main_thread", False),
        creator=dataclasses.replace(owner.description, settings={}, import_path=[]),
    )
    modules.drop_stale_bytecode()
    ownership.adopt(target, (description, None if has_tensors else payload))
    mesh._lease = replaced.lease(target)
    mesh._constructed = mesh._construct(description, payload)
    return mesh
