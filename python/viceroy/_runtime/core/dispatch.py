"""Runs one actor: its constructor, its messages one by one, and its end."""

import asyncio
import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from types import CoroutineType
from typing import Any

from viceroy import config
from viceroy._native.node import Mailbox
from viceroy._runtime import pause_clock
from viceroy._runtime.core import hooks, instance, output, ownership, remote_cells, waiting
from viceroy._runtime.core.awaiting import until_ready
from viceroy._runtime.core.channel import Port
from viceroy._runtime.core.instance import Instance
from viceroy._runtime.core.targets import name_ranks
from viceroy._runtime.messages import endpoints, pickling, wire
from viceroy._runtime.messages.errors import RemoteFailure
from viceroy._runtime.messages.wire import Message

_PLAIN_METHOD = endpoints.Options()
_WITH_PORT = endpoints.Options(explicit_port=True)

_cleanups: set[threading.Event] = set()
"""One for each actor that is ending. It is set when `__cleanup__` has returned."""


class ActorFault(BaseException):
    """Fails an actor: it gave up, or did not handle the failure of a mesh that it owns."""


class Runner:
    """Make it, and call it, on the actor's thread. `request_stop`, `give_up_constructor`, `abort`
    and `supervise` are for any thread.

    `serve` runs a mailbox. Without one, hand each message to `deliver`, or await `deliver_async`
    in the instance's loop, until `ending` is set, and then call `finish`.
    """

    def __init__(self, actor: Instance, observers: list[hooks.ActorObserver] | None = None) -> None:
        self.instance = actor
        self.ending: tuple[int, wire.Payload, BaseException | None] | None = None
        """The outcome, what callers are told, and what `__cleanup__` is."""
        self.loop = actor.loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self.loop)
        actor.thread = threading.current_thread()
        actor.runner = self
        instance.running.set(actor)
        instance.live[actor.mesh.id] = actor
        if observers is None:
            observers = hooks.observers_of(actor)
        actor.link.observe(observers)
        self._started = hooks.overriding(observers, "message_started")
        self._finished = hooks.overriding(observers, "message_finished")
        self._failed = hooks.overriding(observers, "message_failed")
        self._ended = hooks.overriding(observers, "ended")
        self._cells = remote_cells.Namespace(actor)
        self._serial = 0
        self._constructed = False
        self._announced = threading.Lock()
        self._serving: asyncio.Task[None] | None = None
        self._concurrent: set[asyncio.Task[None]] = set()

    def serve(self, first: Message, mailbox: Mailbox) -> None:
        self.instance.link.mailbox = mailbox
        self.deliver(first)
        if self._needs_loop():
            self._serving = self.loop.create_task(self._serve_async(mailbox))
            while not self._serving.done():
                try:
                    self.loop.run_until_complete(self._serving)
                except asyncio.CancelledError:
                    self.fail(ActorFault("the task that served its mailbox was cancelled"))
                except (SystemExit, KeyboardInterrupt) as error:  # From a task of the user's.
                    self.fail(error)
        while self.ending is None:
            self.deliver(Message(*mailbox.get(True)))
        self.finish()

    def _needs_loop(self) -> bool:
        """An actor with sync endpoints runs its loop only if its constructor put that to use."""
        attributes = getattr(self.instance.actor, "__dict__", {}).values()
        return self.ending is None and (
            self.instance.description.is_async
            or bool(asyncio.all_tasks(self.loop))
            or any(value is self.loop for value in attributes)
        )

    async def _serve_async(self, mailbox: Mailbox) -> None:
        while self.ending is None:
            if (fields := mailbox.poll()) is None:
                await until_ready(mailbox)
            elif self.instance.description.is_async:
                await self.deliver_async(Message(*fields))
            else:
                with _running_loop(None):
                    self.deliver(Message(*fields))
                await asyncio.sleep(0)

    def deliver(self, message: Message) -> None:
        """Handles a message with no loop running."""
        if message.kind == wire.STOP:
            return self._stop(message)
        options = _PLAIN_METHOD
        self._begin(message)
        try:
            if message.kind == wire.SPAWN:
                self._construct(message)
                value = None
            else:
                method, options = self._look_up(message.method)
                value = self._call(method, options, message)
                if type(value) is CoroutineType:
                    value = self.loop.run_until_complete(value)
            self._succeed(message, options, value)
        except BaseException as error:
            self._report(message, options, error)

    async def deliver_async(self, message: Message) -> None:
        """Returns when the next message may begin."""
        if message.kind == wire.STOP:
            return self._stop(message)
        task = self.loop.create_task(self._handle_async(message))
        options = endpoints.options_of(getattr(self.instance.cls, message.method, None))
        if options is not None and options.concurrent:
            self._concurrent.add(task)
            task.add_done_callback(self._concurrent.discard)
            await asyncio.sleep(0)  # It starts before the next one does.
        else:
            await task

    async def _handle_async(self, message: Message) -> None:
        options = _PLAIN_METHOD
        self._begin(message)
        try:
            method, options = self._look_up(message.method)
            value = self._call(method, options, message)
            if inspect.iscoroutine(value):
                value = await value
            self._succeed(message, options, value)
        except BaseException as error:
            if self.ending is None or not isinstance(error, asyncio.CancelledError):
                self._report(message, options, error)

    def _begin(self, message: Message) -> None:
        message.serial = self._serial
        self._serial += 1
        self.instance.message = message
        link = self.instance.link
        link.context = message.context
        link.last_read = waiting.next_moment()
        instance.handling.set(message)
        if (pipes := output.pipes) is not None and pipes.context != message.context:
            pipes.enter(message.context)
        for tell in self._started:
            try:
                tell(message)
            except Exception:
                hooks.report_fault()

    def _construct(self, message: Message) -> None:
        # A sync actor's constructor may call `asyncio.run`, as its endpoints may.
        with _running_loop(self.loop if self.instance.description.is_async else None):
            cls, args, kwargs = pickling.loads(message.payload)
            actor = self.instance
            actor.cls = cls
            plain = cls.__new__ is object.__new__
            actor.actor = cls.__new__(cls) if plain else cls.__new__(cls, *args, **kwargs)
            actor.actor.__init__(*args, **kwargs)
        self._constructed = True

    def _look_up(self, name: str) -> tuple[Callable[..., Any], endpoints.Options]:
        # From the class, since an attribute of the actor may have taken the endpoint's name.
        cls = self.instance.cls
        options = endpoints.options_of(function := getattr(cls, name, None))
        if options is not None and name != "__supervise__":
            return function.__get__(self.instance.actor, cls), options  # type: ignore[union-attr]
        if name.endswith(endpoints.RREF):
            name = name.removesuffix(endpoints.RREF)
            return hooks.tensors().for_rref(lambda: self._look_up(name)[0]), _PLAIN_METHOD
        if name == "__supervise__":
            return getattr(self.instance.actor, name, lambda failure: False), _PLAIN_METHOD
        if name == remote_cells.METHOD:
            return self._cells.run, _PLAIN_METHOD
        if name.endswith(endpoints.EXPLICIT_PORT):
            name = name.removesuffix(endpoints.EXPLICIT_PORT)
            return getattr(self.instance.actor, name), _WITH_PORT
        return getattr(self.instance.actor, name), _PLAIN_METHOD

    def _call(
        self, method: Callable[..., Any], options: endpoints.Options, message: Message
    ) -> Any:
        args, kwargs = pickling.loads(message.payload)
        if options.explicit_port:
            return method(Port(message.port, message.index), *args, **kwargs)
        return method(*args, **kwargs)

    def _succeed(self, message: Message, options: endpoints.Options, value: Any) -> None:
        if message.method == "__supervise__" and not value:
            (failure,), _ = pickling.loads(message.payload)
            raise ActorFault(f"it did not handle a failure. {failure.report()}")
        reply = None
        if message.port is not None and not options.explicit_port:
            try:
                reply = pickling.dumps(value)
            except Exception as error:
                call = f"{self.instance.name}.{message.method}"
                raise pickling.cannot_send([("the result", value)], call, error) from None
        for tell in self._finished:
            try:
                tell(message, reply, value)
            except Exception:
                hooks.report_fault()
        if output.pipes is not None:
            output.pipes.flush()
        if reply is not None and self.ending is None:
            self.instance.link.reply(message, wire.VALUE, reply)
        self._leave()

    def _report(self, message: Message, options: endpoints.Options, error: BaseException) -> None:
        """An error goes to the caller. If there is none to take it, the actor fails."""
        failure = RemoteFailure.of(error)
        failure.notes["method"] = message.method
        for tell in self._failed:
            hooks.guarded(tell, message, error, failure.notes)
        if output.pipes is not None:
            output.pipes.flush()
        answerable = message.kind == wire.CALL and message.port and not options.explicit_port
        if answerable and isinstance(error, Exception):
            self.instance.link.reply(message, wire.ERROR, failure.to_payload())
        else:
            self._end(wire.FAILED, failure.to_payload(), error)
        self._leave()

    def _leave(self) -> None:
        self.instance.message = None
        instance.handling.set(None)

    def _stop(self, message: Message) -> None:
        self._end(wire.STOPPED, message.payload, None)

    def fail(self, error: BaseException) -> None:
        self._end(wire.FAILED, RemoteFailure.of(error).to_payload(), error)

    def _end(self, outcome: int, why: wire.Payload, error: BaseException | None) -> None:
        if self.ending is not None:
            return
        self.ending = (outcome, why, error)
        if (serving := self._serving) is not None and not self.loop.is_closed():
            self.loop.call_soon_threadsafe(serving.cancel)

    def request_stop(self, reason: str) -> None:
        self._post(wire.STOP, "", wire.from_text(reason))

    def give_up_constructor(self, reason: str) -> None:
        """Counts it as stopped if it is still being constructed, and no call waits for that."""
        actor, mailbox = self.instance, self.instance.link.mailbox
        if self._constructed or mailbox is None or mailbox.has_calls or pause_clock.active():
            return
        print(
            f"viceroy: {name_ranks(actor.name, [actor.rank.rank])} is still in its constructor "
            "after stop_timeout, and counts as stopped. Stop its proc to end the constructor.",
            file=sys.stderr,
            flush=True,
        )
        self._end(wire.STOPPED, why := wire.from_text(f"it was stopped: {reason}"), None)
        self._announce(wire.STOPPED, why)

    def _announce(self, outcome: int, why: wire.Payload) -> None:
        if self._announced.acquire(blocking=False):  # Or it would end a respawned actor.
            actor = self.instance
            actor.link.end(actor.mesh.id, actor.rank.rank, outcome, why)
            instance.forget(actor)

    def abort(self, reason: str) -> None:
        self.fail(ActorFault(reason))
        self.request_stop(reason)  # Wakes the actor, if this is another thread.

    def supervise(self, failure: Any) -> None:
        """An async actor hears of it at once, since an endpoint may be waiting for the repair."""
        payload = pickling.dumps(((failure,), {}))
        if not self.instance.description.is_async or self._serving is None:
            return self._post(wire.CALL, "__supervise__", payload)
        context = self.instance.link.context or 0
        heading = (wire.CALL, wire.VALUE, 0, wire.CONTROLLER, self.instance.mesh.id, None, context)
        message = Message(*heading, "__supervise__", "", payload)

        def start() -> None:
            task = self.loop.create_task(self._handle_async(message))
            self._concurrent.add(task)
            task.add_done_callback(self._concurrent.discard)

        with contextlib.suppress(RuntimeError):  # The loop has closed: the actor is ending.
            self.loop.call_soon_threadsafe(start, context=self._serving.get_context().copy())

    def _post(self, kind: int, name: str, payload: wire.Payload) -> None:
        mesh = self.instance.mesh
        (route,) = mesh.select([self.instance.rank.rank]).routes()
        self.instance.link.post((kind, route, mesh.id, name, ""), payload)

    def finish(self) -> None:
        """Cancels what still runs, stops the meshes that it owns, and runs `__cleanup__`."""
        actor = self.instance
        outcome, why, error = self.ending or (wire.STOPPED, wire.from_text("it ended"), None)
        ownership.stop_meshes_of(actor)
        cleaned = threading.Event()
        _cleanups.add(cleaned)

        def give_up() -> None:
            print(
                f"viceroy: {name_ranks(actor.name, [actor.rank.rank])} is still cleaning up after "
                "cleanup_timeout, and counts as stopped. If its proc is stopped too, it has until "
                "stop_timeout. Raise both for a __cleanup__ that takes long.",
                file=sys.stderr,
                flush=True,
            )
            self._announce(outcome, why)

        threading.Thread(
            target=_unless_in_time, args=(cleaned, give_up), name="viceroy-cleanup", daemon=True
        ).start()
        try:
            self._cancel(self._concurrent)
            self._clean_up(error)
            self._cancel(asyncio.all_tasks(self.loop))
        except BaseException as fault:
            if outcome == wire.STOPPED:
                outcome, why = wire.FAILED, RemoteFailure.of(fault).to_payload()
        for tell in self._ended:
            hooks.guarded(tell)
        if output.pipes is not None:
            output.pipes.flush()
        self.loop.close()
        self._cells.names.clear()
        actor.actor = actor.runner = None  # Frees its memory, a GPU's too.
        self.ending = (outcome, why, None)
        cleaned.set()
        _cleanups.discard(cleaned)
        self._announce(outcome, why)

    def _cancel(self, tasks: set[asyncio.Task[Any]]) -> None:
        for task in tasks:
            task.cancel()
        if tasks:
            self.loop.run_until_complete(asyncio.wait(set(tasks)))

    def _clean_up(self, error: BaseException | None) -> None:
        cleanup = getattr(self.instance.actor, "__cleanup__", None) if self._constructed else None
        if cleanup is not None and inspect.iscoroutine(result := cleanup(error)):
            self.loop.run_until_complete(result)


def wait_for_cleanups() -> None:
    """Also for those that were given up on, which may be saving something."""
    for cleaned in list(_cleanups):
        cleaned.wait()


@contextlib.contextmanager
def _running_loop(loop: asyncio.AbstractEventLoop | None) -> Iterator[None]:
    before = asyncio._get_running_loop()
    asyncio._set_running_loop(loop)
    try:
        yield
    finally:
        asyncio._set_running_loop(before)


def _unless_in_time(done: threading.Event, give_up: Callable[[], None]) -> None:
    while not done.wait(config.seconds("cleanup_timeout")):
        if not pause_clock.active():
            return give_up()
