"""All that an actor, or the controller, asks of the world outside it."""

from collections.abc import Callable, Sequence
from typing import Any

from viceroy import config
from viceroy._native.node import Mailbox, Route
from viceroy._runtime.core import connection, hooks, output
from viceroy._runtime.core.targets import Target
from viceroy._runtime.core.waiting import ChannelSource, Source
from viceroy._runtime.messages.errors import ActorError, SupervisionError
from viceroy._runtime.messages.wire import Message, Payload, PortAddress, Reply

type Describe = Callable[[], hooks.CallInfo]
type Heading = tuple[int, Route | None, int, str, str]
"""A message's kind, route, target, name and extent."""


class Link:
    """Each instance has one, and everything that it sends or takes passes through it. Replay puts
    a subclass in its place."""

    def __init__(self) -> None:
        self.mailbox: Mailbox | None = None
        self.last_read = 0
        """The `waiting.next_moment` at which the actor began its latest message."""
        self.context: int | None = None
        """The cell that the actor's present message is for. None in the controller."""
        self._on_sent: list[Callable[..., None]] = []

    def observe(self, observers: Sequence[hooks.ActorObserver]) -> None:
        self._on_sent = hooks.overriding(observers, "sent")

    def sending(self, to: str, payload: Payload, value: Any) -> None:
        for tell in self._on_sent:
            hooks.guarded(tell, to, payload, value)

    def post(self, heading: Heading, payload: Payload, port: PortAddress | None = None) -> None:
        context = output.context if self.context is None else self.context
        connection.current().node.post(*heading, payload, context, port)

    def request(
        self,
        heading: Heading,
        payload: Payload,
        kind: type[Source],
        describe: Describe | None = None,
    ) -> Source:
        """Posts a message, and returns a source of this `kind` for its replies."""
        context = output.context if self.context is None else self.context
        node = connection.current().node
        what, route, target, name, extent = heading
        assert route is not None
        inbox = node.request(what, route, target, name, extent, payload, context, kind is Source)
        return kind(inbox, describe)

    def open_channel(self) -> tuple[PortAddress, Source]:
        source = ChannelSource(connection.current().node.open_channel(), self.mailbox)
        return source.inbox.port, source

    def send(self, port: PortAddress, outcome: int, index: int, payload: Payload) -> None:
        """To a port. Waits while its receiver is too far behind."""
        connection.current().node.reply(port, outcome, index, payload, True)

    def reply(self, message: Message, outcome: int, payload: Payload) -> None:
        if message.port is not None:
            connection.current().node.reply(message.port, outcome, message.index, payload, False)

    def end(self, actor: int, rank: int, outcome: int, why: Payload) -> None:
        connection.current().node.end_actor(actor, rank, outcome, why)

    def wait(self, source: Source, timeout: float | None) -> list[Reply] | None:
        """What `source` gives, or None at the timeout."""
        replies = source.wait(timeout, self.mailbox)
        output.flush_news()
        return replies

    async def wait_async(self, source: Source) -> list[Reply]:
        replies = await source.wait_async(self.mailbox)
        output.flush_news()
        return replies

    def explain(self, error: ActorError | SupervisionError, call: hooks.CallInfo) -> None:
        from viceroy._runtime.core import supervision

        with supervision.explaining(call):
            hooks.run("explain", error, call)

    def outside[T](self, name: str, fetch: Callable[[], T]) -> T:
        """What `fetch` gives, for dealings that are no messages, such as lending memory."""
        return fetch()

    def new_id(self) -> int:
        return connection.new_id()

    def introduce(self, procs: Target) -> None:
        """Tells the controller whose output it is about to get."""
        from viceroy._runtime.core import services

        details = (procs, config.get("enable_log_forwarding"))
        if connection.current().role == "controller":
            output.introduce(*details)
        else:
            services.tell_controller(output.introduce, *details, lane="procs")
