"""Ports: addresses that values can be sent to from anywhere."""

import weakref
from typing import Any, Self

from viceroy._runtime.core import instance
from viceroy._runtime.core.future import Future
from viceroy._runtime.core.waiting import Source
from viceroy._runtime.messages import pickling, wire
from viceroy._runtime.messages.errors import ActorError, RemoteFailure, SupervisionError

_holders: "weakref.WeakKeyDictionary[Port[Any], int]" = weakref.WeakKeyDictionary()
"""The ports in this process, each with the mesh of the actor that made or received it."""


def has_port(who: instance.Instance, address: wire.PortAddress) -> bool:
    """A thread that is no actor's may be working for any."""
    ports = filter(None, (reference() for reference in _holders.keyrefs()))
    return any(
        vars(port).get("_address") == address
        and (who is instance.root or _holders[port] == who.mesh.id)
        for port in ports
    )


class Port[R]:
    """The sending end of a channel, or of a call's reply. It can travel in messages."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        port = super().__new__(cls)  # Unpickling comes this way too.
        _holders[port] = instance.here().mesh.id
        return port

    def __init__(
        self, address: wire.PortAddress | None, index: int | None = None, once: bool = False
    ) -> None:
        self._address = address
        self._index = index
        self._once = once
        self._used = False
        self.return_undeliverable = True

    def send(self, obj: R) -> None:
        try:
            payload = pickling.dumps(obj)
        except Exception as error:
            raise pickling.cannot_send([("the value", obj)], "Port.send", error) from None
        self._send(wire.VALUE, payload, obj)

    def exception(self, obj: Exception) -> None:
        """Makes the receiver raise `obj`."""
        if self._address is None:  # Nobody listens, so it is the sender's to deal with.
            raise obj
        failure = RemoteFailure.of(obj)
        failure.notes["raise_as_is"] = True
        self._send(wire.ERROR, failure.to_payload(), failure.summary)

    def _send(self, outcome: int, payload: wire.Payload, value: Any) -> None:
        if self._once and self._used:
            raise RuntimeError("OncePortRef already used: this port was opened with once=True")
        self._used = True
        if self._address is not None:
            sender = instance.here()
            index = sender.rank.rank if self._index is None else self._index
            sender.link.sending("port", payload, value)
            sender.link.send(self._address, outcome, index, payload)

    def __repr__(self) -> str:
        return f"Port({self._address})"


def raised_as_is(failure: RemoteFailure) -> BaseException | None:
    return failure.exception if failure.notes.get("raise_as_is") else None


class PortReceiver[R]:
    """The receiving end of a channel. It stays in the process that opened it."""

    def __init__(self, source: Source, ranked: bool = False, once: bool = False) -> None:
        self._source = source
        self._ranked = ranked
        self._once = once
        self._used = False

    def recv(self) -> Future[R]:
        """The next value. It is taken only when the future is waited for."""
        if self._once and self._used:
            raise ValueError("OncePort is already used: this channel was opened with once=True")
        return Future(self._source, self._unpack)

    def ranked(self) -> "PortReceiver[tuple[int, R]]":
        """A receiver of the same channel that gives each value with its sender's rank."""
        return PortReceiver(self._source, ranked=True, once=self._once)

    def _unpack(self, replies: list[wire.Reply]) -> Any:
        ((index, outcome, payload),) = replies
        self._used = True
        if outcome == wire.VALUE:
            value = pickling.loads(payload)
            return (index, value) if self._ranked else value
        failure = RemoteFailure.from_reply(outcome, payload)
        error = ActorError(None) if outcome == wire.ERROR else SupervisionError("A call failed ")
        error.failures, error.ranks = {index: failure}, [index]
        raise raised_as_is(failure) or error

    def __reduce__(self) -> Any:
        raise TypeError("a PortReceiver cannot be sent; send its Port")


class Channel[R]:
    """Makes a port and its receiver."""

    @staticmethod
    def open(once: bool = False) -> tuple[Port[R], PortReceiver[R]]:
        address, source = instance.here().link.open_channel()
        return Port(address, once=once), PortReceiver(source, once=once)

    @staticmethod
    def open_ranked(once: bool = False) -> tuple[Port[R], PortReceiver[tuple[int, R]]]:
        port, receiver = Channel[R].open(once)
        return port, receiver.ranked()
