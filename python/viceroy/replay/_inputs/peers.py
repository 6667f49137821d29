"""An actor's link to other actors, as a source of inputs: live, and with nobody there."""

import pickle
from collections.abc import Callable
from typing import Any

from viceroy._runtime import future, hooks
from viceroy._runtime.channel import PortReceiver
from viceroy._runtime.errors import ActorError, SupervisionError
from viceroy._runtime.link import Describe, Heading, Link
from viceroy._runtime.targets import Target
from viceroy._runtime.waiting import Source
from viceroy._runtime.wire import Message, Payload, PortAddress, Reply
from viceroy.replay._inputs.journal import current

_ON_A_PORT = "reply on a port"


def _name(source: Source) -> str:
    return str(vars(source).get("input_name", _ON_A_PORT))


def _picklable(replies: list[Reply] | None) -> Any:
    return replies and [
        (index, outcome, (data, [pickle.PickleBuffer(each) for each in buffers]))
        for index, outcome, (data, buffers) in replies
    ]


class TappedLink(Link):
    def request(
        self,
        heading: Heading,
        payload: Payload,
        kind: type[Source],
        describe: Describe | None = None,
    ) -> Source:
        source = self._request(heading, payload, kind, describe)
        vars(source)["input_name"] = f"reply to {heading[3] or 'a request'}"
        return source

    def _request(self, *args: Any) -> Source:
        return super().request(*args)

    def open_channel(self) -> tuple[PortAddress, Source]:
        opened = [unconnected_source(_ON_A_PORT)]

        def fetch() -> PortAddress:
            address, opened[0] = super(TappedLink, self).open_channel()
            return address

        return current.journal.input("port", fetch) if current.journal else fetch(), opened[0]

    def wait(self, source: Source, timeout: float | None) -> list[Reply] | None:
        wait = super().wait
        if current.journal is None:
            return wait(source, timeout)
        return current.journal.input(_name(source), lambda: _picklable(wait(source, timeout)))  # type: ignore[no-any-return]

    async def wait_async(self, source: Source) -> list[Reply]:
        wait = super().wait_async
        if current.journal is None:
            return await wait(source)

        async def fetch() -> Any:
            return _picklable(await wait(source))

        return await current.journal.awaited_input(_name(source), fetch)

    def explain(self, error: ActorError | SupervisionError, call: hooks.CallInfo) -> None:
        explain = super().explain
        if current.journal is None:
            return explain(error, call)

        def fetch() -> dict[str, Any]:
            explain(error, call)
            added = ("ranks", "trace", "__notes__")
            return {name: value for name, value in vars(error).items() if name in added}

        vars(error).update(current.journal.input("an error's explanation", fetch))

    def outside[T](self, name: str, fetch: Callable[[], T]) -> T:
        return current.journal.input(name, fetch) if current.journal else fetch()

    def new_id(self) -> int:
        fetch = super().new_id
        return current.journal.input("mesh id", fetch) if current.journal else fetch()


class DeadEnd(TappedLink):
    """Nothing that a replayed actor sends goes anywhere."""

    def _request(self, *args: Any) -> Source:
        return unconnected_source("")

    # An RDMA transfer starts when it is waited for, so it is put aside like any other source.

    def wait(self, source: Source, timeout: float | None) -> list[Reply] | None:
        return super().wait(unconnected_source(_name(source)), timeout)

    async def wait_async(self, source: Source) -> list[Reply]:
        return await super().wait_async(unconnected_source(_name(source)))

    def post(self, heading: Heading, payload: Payload, port: PortAddress | None = None) -> None: ...

    def send(self, port: PortAddress, outcome: int, index: int, payload: Payload) -> None: ...

    def reply(self, message: Message, outcome: int, payload: Payload) -> None: ...

    def introduce(self, procs: Target) -> None: ...

    def end(self, actor: int, rank: int, outcome: int, why: Payload) -> None: ...


class _Unconnected(Source):
    def wait(self, *args: Any) -> Any:
        raise RuntimeError("replies that came to another thread than the actor's are not recorded")

    wait_async: Any = wait


def unconnected_source(name: str) -> Source:
    source = _Unconnected(None, None)  # type: ignore[arg-type]
    vars(source)["input_name"] = name
    return source


def reduce_handle(value: Any) -> Any:
    """How a checkpoint holds what cannot be sent: a call in progress, or a channel's receiver."""
    if isinstance(value, Source):
        return unconnected_source, (_name(value),)
    if isinstance(value, PortReceiver):
        return PortReceiver, (value._source, value._ranked)
    if isinstance(value, future.Future) and value._steps is None and value._error is None:
        if value._value is future._PENDING:
            return future.Future, (value._source, value._finish)
        return future.ready, (value._value,)
    return None
