"""Endpoints and their adverbs, futures, ports, and how an actor takes its messages."""

import abc
import asyncio
import copy
import dataclasses
import functools
import gc
import logging
import os
import pickle
import threading
import warnings

import monarch.actor
from checks import check, outcome, outcome_of, raised
from monarch._src.actor.mock import patch_actor
from monarch._src.actor.telemetry import TracingForwarder
from monarch.actor import (
    Accumulator,
    Actor,
    Channel,
    Endpoint,
    Future,
    Port,
    PortReceiver,
    as_endpoint,
    concurrent_endpoint,
    current_rank,
    debug_controller,
    endpoint,
    get_meter,
    get_or_spawn_controller,
    returns_future,
    send,
    span,
    this_host,
    this_proc,
    traced,
)


def in_loop():
    return outcome(asyncio.get_running_loop) != "raises RuntimeError"


class Sync(Actor):
    def __init__(self, start=0):
        self.seen = [start]
        self.loop_in_init = in_loop()

    @endpoint
    def add(self, a, b=1, *, c=0):
        return a + b + c + current_rank().rank

    @endpoint
    def note(self, value):
        self.seen.append(value)

    @endpoint
    def take(self):
        seen, self.seen = self.seen, []
        return seen

    @endpoint
    def loops(self):
        return self.loop_in_init, in_loop()

    @endpoint
    def run(self, function, *args):
        return function(self, *args)

    @endpoint(explicit_response_port=True)
    def hold(self, port, value):
        self.held = threading.Thread(target=port.send, args=(value,))

    @endpoint
    def release(self):
        self.held.start()

    @endpoint(explicit_response_port=True, instrument=False)
    def refuse(self, port):
        port.exception(KeyError("refused"))

    @endpoint
    @traced(name="inner")
    def spanned(self):
        with span("outer"):
            return "done"

    def plain(self, value):
        return value * 2

    def plain_with_port(self, port, value):
        port.send(value * 3)


class Child(Sync):
    @endpoint
    def add(self, a):
        return "overridden"

    def take(self):
        return "no longer an endpoint"


class Async(Actor):
    def __init__(self):
        self.events = []
        self.gate = asyncio.Event()
        self.loop_in_init = in_loop()

    @endpoint
    async def loops(self):
        return self.loop_in_init, in_loop()

    @endpoint
    async def slow(self, name):
        self.events.append(f"{name} began")
        await asyncio.sleep(0.05)
        self.events.append(f"{name} ended")

    @concurrent_endpoint
    async def wait(self):
        self.events.append("waiting")
        await self.gate.wait()
        return dict(current_rank())

    @concurrent_endpoint
    async def open(self):
        self.events.append("opening")
        self.gate.set()

    @concurrent_endpoint(explicit_response_port=True)
    async def answer(self, port):
        port.send("answered")

    @concurrent_endpoint
    async def fail(self):
        raise KeyError("concurrent")

    @endpoint
    async def take(self):
        events, self.events = self.events, []
        return events

    @endpoint
    async def relay(self, other):
        return await other.add.call_one(10)

    @endpoint
    async def block(self, other):
        with warnings.catch_warnings(record=True, action="always") as caught:
            return other.add.call_one(1).get(), [each.category.__name__ for each in caught]

    async def plain(self):
        return "plain"


procs = this_host().spawn_procs({"gpus": 2})
actors = procs.spawn("sync", Sync, start=5)
one, other = actors.slice(gpus=0), actors.slice(gpus=1)
waiters = procs.spawn("async", Async)
waiter = waiters.slice(gpus=1)


def on(actor, function, *args):
    return actor.run.call_one(function, *args).get()


def spawn_class(**members):
    return procs.spawn("made", type("Made", (Actor,), members)).initialized.get()


def function(self, *args):
    pass


async def coroutine(self, *args):
    pass


def sync_endpoint():
    return endpoint(lambda self: None)


def async_endpoint():
    async def method(self):
        pass

    return endpoint(method)


check(lambda: list(actors.add.call(1, b=2, c=3).get().values()))
check(lambda: (other.add.call_one(1).get(), actors.slice(gpus=slice(1, 2)).add.call_one(1).get()))
check(lambda: actors.add.call_one(1))
check(lambda: {actors.add.choose(1).get() for _ in range(60)})
check(lambda: actors.run.choose(lambda self: current_rank().extent.sizes).get())
check(lambda: sorted(future.get() for future in actors.add.stream(1)))
check(lambda: actors.note.broadcast("cast"))
check(lambda: one.take.call_one().get())
check(lambda: Accumulator(actors.add, 100, lambda total, each: total + each).accumulate(1).get())
check(lambda: actors.add.call())
check(lambda: actors.add.call(1, 2, 3))
check(lambda: actors.add.broadcast(1, nope=2))
check(lambda: actors.add.stream())
check(lambda: actors.add.call(threading.Lock()))
check(lambda: actors.add(1))
check(lambda: actors.nope)
check(lambda: actors.plain(1))
check(lambda: actors.plain.call(1))
check(lambda: as_endpoint(one.plain).call_one(4).get())
check(lambda: as_endpoint(one.plain_with_port, explicit_response_port=True).call_one(4).get())
check(lambda: as_endpoint(waiter.plain).call_one().get())
check(lambda: as_endpoint(one.add))
check(lambda: one.loops.call_one().get())
check(lambda: waiter.loops.call_one().get())
check(lambda: on(one, lambda self: asyncio.run(asyncio.sleep(0, "ran"))))
check(lambda: one.spanned.call_one().get())
check(lambda: on(one, lambda self: self.add(1)))
check(lambda: on(one, lambda self, mesh: mesh.add.call_one(1).get(), other))
check(lambda: on(one, lambda self, add: add.call_one(1).get(), other.add))
check(lambda: on(one, lambda self: (type(self.logger).__name__, self.logger.name)))
check(lambda: on(one, lambda self: threading.current_thread() is threading.main_thread()))
check(lambda: on(one, lambda self: threading.Lock()))
check(lambda: Sync().add(1))
check(lambda: [str(generic[int]) != "" for generic in (Future, Port, PortReceiver, Channel)])
check(lambda: (Endpoint[[int], int] is None, Accumulator[[int], int, int] is None))

children = procs.spawn("sync", Child)
check(lambda: children.slice(gpus=0).add.call_one(1).get())
check(lambda: children.slice(gpus=0).spanned.call_one().get())
check(lambda: children.take.call())
check(lambda: procs.spawn("object", object))
check(lambda: procs.spawn("instance", Sync()))
check(lambda: procs.spawn("signature", Sync, 1, 2))
check(lambda: procs.spawn("name with spaces, [and] more!", Sync).initialized.get())
check(lambda: spawn_class())
check(lambda: spawn_class(a=sync_endpoint(), b=async_endpoint()))
check(lambda: spawn_class(a=sync_endpoint(), __cleanup__=coroutine))
check(lambda: spawn_class(a=async_endpoint(), __cleanup__=function))
check(lambda: [outcome(lambda n=n: spawn_class(**{n: sync_endpoint()})) for n in ("stop", "size")])
check(lambda: spawn_class(slice=sync_endpoint()))
check(lambda: spawn_class(get=sync_endpoint(), name=sync_endpoint(), _hidden=sync_endpoint()))
check(lambda: spawn_class(respawn=sync_endpoint()))
check(lambda: concurrent_endpoint(function))
check(lambda: concurrent_endpoint(async_endpoint()))


def decorated(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return ["decorated", function(*args, **kwargs)]

    return wrapper


class Named(abc.ABC):
    @abc.abstractmethod
    def name(self): ...


@dataclasses.dataclass
class Fancy[T](Actor, Named):
    value: int = 1

    def name(self):
        return "fancy"

    @property
    def broken(self):
        raise KeyError("only an instance may read this")

    @endpoint
    @decorated
    def inner(self, name, *rest, self_too=None, **options):
        return self.value, name, rest, options

    @endpoint
    def generate(self):
        return iter([1, 2])


fancy = procs.slice(gpus=0).spawn("fancy", Fancy, value=3)
check(lambda: fancy.inner.call_one("a", 1, endpoint=2, port=3).get())
check(lambda: fancy.inner.call_one())
check(lambda: list(fancy.generate.call_one().get()))
check(lambda: procs.slice(gpus=0).spawn("alias", Fancy[str], 4).inner.call_one("b").get())
check(lambda: procs.slice(gpus=0).spawn(name="keywords", Class=Fancy).inner.call_one("c").get())
check(lambda: fancy.get(fancy.inner.call_one("d")))
check(lambda: pickle.loads(pickle.dumps(other)).add.call_one(1).get())
check(lambda: copy.copy(other).add.call_one(1).get())
check(
    lambda: on(one, lambda self, procs: procs.spawn("far", Sync).add.call(1).get().values(), procs)
)
check(lambda: on(one, lambda self, host: host.sizes, this_host()))
check(lambda: on(one, lambda self, procs: procs.sizes, this_proc()))
check(lambda: (bool(one), len(one), one.size(), str(one.extent), len({one, other})))


@check
def a_mesh_lives_on_unreferenced():
    port, receiver = Channel.open()

    def serve(self):
        inner, requests = Channel.open()
        port.send(inner)
        port.send(requests.recv().get())

    this_host().spawn_procs().spawn("server", Sync).run.broadcast(serve)
    server = receiver.recv().get()
    gc.collect()
    server.send("alive")
    return receiver.recv().get(60)


@check
def order_holds_across_casts_and_calls():
    other.take.call_one().get()
    for number in range(0, 12, 3):
        actors.note.broadcast(number)
        other.note.call_one(number + 1)
        actors.note.call(number + 2)
    return other.take.call_one().get()


@check
def arguments_are_pickled_at_the_call():
    value = [1]
    other.note.call_one(value)
    value.append(2)
    return other.take.call_one().get()


@check
def a_timeout_leaves_the_future_usable():
    future = one.hold.call_one("late")
    early = outcome(future.get, 0.05), outcome(future.result, 0.01), type(future.exception(0.01))
    one.release.call_one().get()
    return early, future.get(), future.get(0), future.result(), future.exception()


check(lambda: [hasattr(one.add.call_one(1), name) for name in ("done", "cancel")])
check(lambda: one.add.call_one(1).as_asyncio())
check(lambda: one.add.call_one(1).get(-1))
check(lambda: type(one.add.call_one("text").exception()).__name__)
check(lambda: one.refuse.call_one().get())
check(lambda: actors.refuse.call().get())


@check
def futures_can_be_awaited():
    async def main():
        future = other.add.call_one(1)
        return (
            await future,
            await future,
            await asyncio.gather(one.add.call_one(1), other.add.call_one(1)),
            await asyncio.wait_for(one.add.call_one(1), 60),
            isinstance(one.add.call_one(1).as_asyncio(), asyncio.Future),
            sorted([await each for each in actors.add.stream(1)]),
            await Accumulator(actors.add, 0, max).accumulate(1),
            await outcome_of(one.add.call_one("text")),
            await procs.initialized,
            await procs.logging_option(level=logging.WARNING),
        )

    return asyncio.run(main())


check(lambda: asyncio.run(procs.logging_option(level=logging.WARNING)))
check(lambda: asyncio.run(procs.logging_option(aggregate_window_sec=1)))
check(lambda: asyncio.run(procs.logging_option(level=300)))


@check
def a_cancelled_await_leaves_the_future_usable():
    async def main():
        future = one.hold.call_one("late")
        early = await outcome_of(asyncio.wait_for(future, 0.05))
        await one.release.call_one()
        return early, await future

    return asyncio.run(main())


@check
def async_endpoints_take_turns():
    for future in [waiter.slow.call_one("a"), waiter.slow.call_one("b")]:
        future.get()
    return waiter.take.call_one().get()


@check
def concurrent_endpoints_interleave():
    waiting = waiters.wait.call()
    waiters.open.call().get()
    return list(waiting.get().values()), waiter.take.call_one().get()


check(lambda: waiter.answer.call_one().get())
check(lambda: repr(raised(waiter.fail.call_one().get).exception))
check(lambda: waiter.relay.call_one(other).get())
check(lambda: waiter.block.call_one(other).get())

port, receiver = Channel[int].open()
check(lambda: (isinstance(port, Port), isinstance(receiver, PortReceiver)))
check(lambda: (port.send(1), receiver.recv().get(), port.return_undeliverable))
check(lambda: (on(other, lambda self, port: port.send(2), port), receiver.recv().get()))
check(lambda: (receiver.recv() is None, port.send(3), receiver.recv().get(60)))
check(lambda: (port.exception(KeyError("sent")), outcome(receiver.recv().get)))
check(lambda: (send(actors.add, (1,), {}, port), sorted(receiver.recv().get() for _ in "ab")))
check(lambda: (send(actors.add, (1,), {}, port, "choose"), receiver.recv().get() in (2, 3)))
check(lambda: (send(one.add, ("text",), {}, port), outcome(receiver.recv().get)))
check(lambda: (send(other.note, ("sent",), {}), other.take.call_one().get()))
check(lambda: send(one.add, (1,), {}, port, "some"))
check(lambda: port.send(threading.Lock()))
check(lambda: receiver.recv().get(0.05))
port, receiver = Channel.open_ranked()
check(lambda: (send(actors.add, (5,), {}, port), sorted(receiver.recv().get() for _ in "ab")))
check(lambda: (send(other.add, (5,), {}, port), receiver.recv().get()))
check(lambda: (on(other, lambda self, port: port.send("x"), port), outcome(receiver.recv().get)))
port, receiver = Channel.open(once=True)
check(lambda: (send(other.add, (6,), {}, port), receiver.recv().get()))

local = this_proc().spawn("local", Sync)
check(lambda: on(local, lambda self: os.getpid()) == os.getpid())
named = get_or_spawn_controller("named", Sync, start="first").get()
check(lambda: on(named, lambda self: os.getpid()) == os.getpid())


@check
def a_controller_is_spawned_once():
    def note(self):
        get_or_spawn_controller("named", Sync, start="second").get().note.call_one("far").get()

    on(other, note)
    return named.sizes, named.take.call_one().get()


check(lambda: debug_controller().list.call_one(print_output=False).get())


@check
def a_class_can_be_patched():
    with patch_actor(Sync, Child):
        patched = procs.spawn("patched", Sync)
    return list(patched.add.call(1).get().values())


def logged(self, prefixed):
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger().addHandler(handler)
    logging.getLogger().addHandler(TracingForwarder())
    monarch.actor.config.prefix_python_logs_with_actor = prefixed
    logging.getLogger("mine").warning("%d%%", 5)
    return [(line.startswith("[actor="), line.rpartition("] ")[2]) for line in lines]


check(lambda: monarch.actor.config.prefix_python_logs_with_actor)
check(lambda: (on(one, logged, True), on(other, logged, False)))
check(lambda: get_meter().create_counter("steps").add(1))
check(lambda: (traced(function).__name__, asyncio.run(traced(coroutine)(None))))


@returns_future
async def doubled(log):
    log.append("ran")
    return 2 * await other.add.call_one(1)


@check
def returns_future_runs_its_body_once_and_when_asked():
    log = []
    future = doubled(log)
    return isinstance(future, Future), list(log), future.get(), future.get(), log


@check
def returns_future_in_a_loop():
    async def main():
        future = doubled([])
        with warnings.catch_warnings(action="ignore"):
            return await future, await future, doubled([]).get()

    return asyncio.run(main())


@check
def returns_future_is_cancelled_by_a_timeout():
    future = returns_future(asyncio.sleep)(60)
    return outcome(future.get, 0.05), outcome(future.get)


check(lambda: (monarch.actor.shutdown_context().get(), monarch.actor.shutdown_context().get()))
