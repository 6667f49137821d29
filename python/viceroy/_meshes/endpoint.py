"""The ways to call a method of a slice of actors."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from types import GenericAlias
from typing import TYPE_CHECKING, Any, Literal

from viceroy._meshes.interface import Method
from viceroy._meshes.value_mesh import ValueMesh
from viceroy._native.shape import Slice
from viceroy._runtime.core import hooks, instance
from viceroy._runtime.core.channel import Port, raised_as_is
from viceroy._runtime.core.future import Future, Steps
from viceroy._runtime.core.link import Heading, Link
from viceroy._runtime.core.waiting import Gathered, Source
from viceroy._runtime.messages import endpoints, errors, pickling, wire
from viceroy._runtime.messages.coordinates import Point
from viceroy._runtime.messages.errors import RemoteFailure
from viceroy._runtime.messages.wire import Payload, Reply

if TYPE_CHECKING:
    from viceroy._meshes.actor_mesh import ActorMesh


class Callee:
    """A method of a slice, as its replies are read."""

    def __init__(self, mesh: "ActorMesh[Any]", name: str) -> None:
        self.target = mesh._target
        self.labels = mesh._labels
        self.procs = mesh._ranks
        self.name = name

    def describe(self) -> hooks.CallInfo:
        return hooks.CallInfo(self.target.narrowed(self.procs), self.name)

    def check(self, replies: list[Reply]) -> None:
        """Raises if any reply is not a value."""
        failures = {
            self.target.rank_of(self.procs[index]) or 0: RemoteFailure.from_reply(outcome, payload)
            for index, outcome, payload in replies
            if outcome != wire.VALUE
        }
        if not failures:
            return
        if as_is := raised_as_is(failures[min(failures)]):
            raise as_is
        error = errors.error_for(f"{self.target.name}.{self.name}", failures)
        call = self.describe()
        call.failures, call.expected, call.answered = failures, len(self.procs), len(replies)
        if any(failure.outcome != wire.STOPPED for failure in failures.values()):
            instance.here().link.explain(error, call)
        raise error

    def value(self, replies: list[Reply]) -> Any:
        if replies[0][1] != wire.VALUE:
            self.check(replies)
        return pickling.loads(replies[0][2])

    def values(self, replies: list[Reply]) -> ValueMesh[Any]:
        self.check(replies)
        payloads = {index: payload for index, _, payload in replies}
        return ValueMesh._of(self.labels, Slice.new_row_major(self.procs.sizes), payloads)


class Endpoint[R]:
    """A method of a mesh of actors. Call it with `call`, `call_one`, `choose`, `stream` or
    `broadcast`. Each checks the arguments, pickles them and sends them at once."""

    def __init__(self, mesh: "ActorMesh[Any]", name: str, method: Method, with_port: bool) -> None:
        self._mesh = mesh._uncached()
        self._method = method
        self._callee = Callee(mesh, name)
        self._title = f"{mesh._target.name}.{name}"
        self._ports = int(with_port)
        self._size = len(mesh)
        if with_port and not (method.options and method.options.explicit_port):
            name += endpoints.EXPLICIT_PORT
        route = mesh._target.route.select(mesh._ranks)
        self._heading: Heading = (wire.CALL, route, mesh._target.id, name, mesh.extent.to_wire())

    # Monarch's has the endpoint's parameters as a further type argument.
    __class_getitem__: Any = classmethod(GenericAlias)

    def _pack(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Link, Payload]:
        count = len(args) + self._ports
        if ((count, *kwargs) if kwargs else (count,)) not in self._method.accepted:
            self._method.check(self._title, count, tuple(kwargs))
        if hooks.tensor_class:  # The arguments may hold distributed tensors.
            dump = functools.partial(pickling.dumps_arguments, args, kwargs, self._title)
            payload, _ = hooks.tensors().lend(self._mesh, self._title, dump)
        else:
            payload = pickling.dumps_arguments(args, kwargs, self._title)
        link = instance.here().link
        link.sending(self._title, payload, (args, kwargs))
        return link, payload

    def _request(self, args: tuple[Any, ...], kwargs: dict[str, Any], kind: type[Source]) -> Source:
        link, payload = self._pack(args, kwargs)
        return link.request(self._heading, payload, kind, self._callee.describe)

    def _chosen(self) -> "Endpoint[R]":
        """A random rank. The user's random numbers are left alone."""
        point = Point(int.from_bytes(os.urandom(8)) % self._size, self._mesh.extent)
        mesh = self._mesh._reshaped((), Slice(self._mesh._ranks[point.rank], [], []))
        chosen: Endpoint[R] = Endpoint(mesh, self._callee.name, self._method, bool(self._ports))
        chosen._heading = (*chosen._heading[:4], point.to_wire())
        return chosen

    def call(self, /, *args: Any, **kwargs: Any) -> Future[ValueMesh[R]]:
        """Calls every actor, for all their results."""
        return Future(self._request(args, kwargs, Gathered), self._callee.values)

    def call_one(self, /, *args: Any, **kwargs: Any) -> Future[R]:
        """Calls a slice of one actor, for its result."""
        if self._size != 1:
            raise ValueError(
                f"call_one requires exactly 1 actor, but mesh has {self._size}: {self._title} has "
                f"{self._mesh.extent}. Slice the mesh, or use call"
            )
        return Future(self._request(args, kwargs, Gathered), self._callee.value)

    def choose(self, /, *args: Any, **kwargs: Any) -> Future[R]:
        """Calls one actor, picked at random."""
        return self._chosen().call_one(*args, **kwargs)

    def stream(self, /, *args: Any, **kwargs: Any) -> Iterator[Future[R]]:
        """Calls every actor. The futures give the results in the order that they arrive."""
        source = self._request(args, kwargs, Source)
        return (Future(source, self._callee.value) for _ in range(self._size))

    def broadcast(self, /, *args: Any, **kwargs: Any) -> None:
        """Calls every actor, for no result. An error fails the actor."""
        link, payload = self._pack(args, kwargs)
        link.post(self._heading, payload)

    def _send(self, args: Any, kwargs: Any, port: Port[Any] | None, to_all: bool) -> None:
        chosen = self if to_all else self._chosen()
        link, payload = chosen._pack(args, kwargs)
        link.post(chosen._heading, payload, None if port is None else port._address)

    def rref(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls every actor, and leaves the results on their procs as distributed tensors."""
        return hooks.tensors().rref(self, args, kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(
            f"{self._title} is an endpoint: call it through one of its methods, as in "
            f"{self._title}.call(...).get(), or call_one, choose, stream or broadcast"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Endpoint, (self._mesh, self._callee.name, self._method, bool(self._ports))

    def __repr__(self) -> str:
        return f"Endpoint({self._title}, {self._mesh.extent})"


class NotAnEndpoint:
    """A plain method of a mesh's class."""

    def __init__(self, mesh: "ActorMesh[Any]", name: str, method: Method) -> None:
        self._parts = (mesh, name, method)

    def _advice(self) -> str:
        mesh, name, _ = self._parts
        return (
            f"Actor {mesh._target.class_name}.{name} is not annotated as an endpoint. Mark it with "
            "@endpoint, or call it through as_endpoint(...)"
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(self._advice())

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name if name.startswith("_") else self._advice())


def as_endpoint(
    not_an_endpoint: Any, *, propagate: Any = None, explicit_response_port: bool = False
) -> Endpoint[Any]:
    """Makes a plain method of a mesh, such as `mesh.helper`, callable."""
    if not isinstance(not_an_endpoint, NotAnEndpoint):
        raise ValueError(
            f"expected an method of a spawned actor: as_endpoint takes a plain method of a mesh, "
            f"not {not_an_endpoint!r}"
        )
    mesh, name, method = not_an_endpoint._parts
    method = dataclasses.replace(method, options=endpoints.Options(propagate=propagate))
    return Endpoint(mesh, name, method, explicit_response_port)


def send(
    endpoint: Endpoint[Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    port: Port[Any] | None = None,
    selection: Literal["all", "choose"] = "all",
) -> None:
    """Calls the actors, and has each result sent to `port`. With no port it is a broadcast."""
    if selection not in ("all", "choose"):
        raise ValueError(f"Invalid selection: {selection}. It is 'all' or 'choose'")
    if not hasattr(type(endpoint), "_send"):
        raise TypeError(
            f"send takes an endpoint, such as mesh.step, or a remote function, not {endpoint!r}"
        )
    endpoint._send(tuple(args), kwargs, port, selection == "all")


class Accumulator[A, R]:
    """Folds the results of a call as they arrive."""

    __class_getitem__: Any = classmethod(GenericAlias)

    def __init__(self, endpoint: Endpoint[R], identity: A, combine: Callable[[A, R], A]) -> None:
        self._endpoint = endpoint
        self._identity = identity
        self._combine = combine

    def accumulate(self, /, *args: Any, **kwargs: Any) -> Future[A]:
        return Future._of(self._fold(self._endpoint.stream(*args, **kwargs)))

    def _fold(self, results: Iterator[Future[R]]) -> Steps[A]:
        total = self._identity
        for result in results:
            total = self._combine(total, (yield from result._as_steps()))
        return total
