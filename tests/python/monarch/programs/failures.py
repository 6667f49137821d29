"""What callers and owners see when an actor raises, fails, dies or is stopped."""

import asyncio
import os
import queue
import signal
import tempfile
import threading
from pathlib import Path

import monarch.actor
from checks import check, outcome, raised
from monarch._rust_bindings.monarch_hyperactor.supervision import SupervisionError
from monarch.actor import (
    Actor,
    ActorError,
    Channel,
    MeshFailure,
    concurrent_endpoint,
    context,
    current_rank,
    endpoint,
    send,
    this_host,
)

faults = queue.Queue()
monarch.actor.unhandled_fault_hook = lambda failure: faults.put(failure)
folder = tempfile.TemporaryDirectory()
PATIENCE = 40


class Unpicklable(Exception):
    def __init__(self):
        super().__init__("holds a lock")
        self.lock = threading.Lock()


class Worker(Actor):
    def __init__(self, diary=None, error=None):
        self.diary = diary
        if error:
            raise error

    @endpoint
    def ping(self):
        return "pong"

    @endpoint
    def run(self, function):
        return function()

    @endpoint
    def fail(self, error):
        raise error

    @endpoint
    def fail_with_rank(self):
        raise ValueError(f"rank {current_rank().rank}")

    @endpoint(explicit_response_port=True)
    def fail_with_port(self, port):
        raise KeyError("with a port")

    @endpoint
    def write(self, text):
        write(self.diary, text)

    def __cleanup__(self, error):
        write(self.diary, f"worker cleaned up after {error and 'an error'}")


class Owner(Actor):
    def __init__(self, procs, verdict, diary=None):
        self.verdict, self.diary = verdict, diary
        self.workers = procs.spawn("owned", Worker, diary)

    @endpoint
    def get_workers(self, port=None):
        self.port = port
        self.workers.ping.call().get()
        return self.workers

    def __supervise__(self, failure):
        self.port.send((type(failure).__name__, "owned" in failure.mesh_name, not failure.mesh))
        return self.verdict

    def __cleanup__(self, error):
        write(self.diary, "owner cleaned up")


class AsyncOwner(Actor):
    def __init__(self, procs, diary=None):
        self.workers, self.diary = procs.spawn("owned", Worker), diary

    @endpoint
    async def get_workers(self, port=None):
        self.port = port
        return self.workers

    @concurrent_endpoint
    async def wait_for_ever(self, port):
        try:
            port.send("waiting")
            await asyncio.Event().wait()
        finally:
            write(self.diary, "cancelled")

    async def __supervise__(self, failure):
        await asyncio.sleep(0)
        self.port.send("boom" in failure.report())
        return True

    async def __cleanup__(self, error):
        write(self.diary, f"cleaned up after {error}")


def write(diary, text):
    if diary:
        with open(diary, "a") as file:
            print(text, file=file)


def read(diary):
    return diary.read_text().splitlines()


def fault(name):
    """Waits for the controller to hear that this mesh has failed."""
    while name not in (failure := faults.get(timeout=PATIENCE)).mesh_name:
        pass
    return failure


def pings(mesh):
    return [outcome(mesh.slice(gpus=rank).ping.call_one().get, PATIENCE) for rank in (0, 1)]


def fresh():
    """Monarch spawns nothing more on a proc where an actor has failed."""
    return this_host().spawn_procs()


def after(name, provoke):
    """What provoking a new actor returns, and what a call gives once its owner has been told."""
    worker = fresh().spawn(name, Worker)
    result = outcome(provoke, worker)
    fault(name)
    return result, outcome(worker.ping.call_one().get, PATIENCE)


def throw(error):
    raise error


def me():
    return context().actor_instance


procs = this_host().spawn_procs({"gpus": 2})
workers = procs.spawn("workers", Worker)
one = workers.slice(gpus=0)

error = raised(one.fail.call_one(KeyError("boom")).get)
check(lambda: (type(error).__name__, repr(error.exception), error.message))
check(lambda: [part in str(error) for part in ("KeyError: 'boom'", "Traceback", "in fail")])
check(lambda: str(error).splitlines()[0])
check(lambda: [issubclass(ActorError, base) for base in (Exception, RuntimeError)])
check(lambda: [issubclass(SupervisionError, base) for base in (RuntimeError, ActorError)])
check(lambda: issubclass(MeshFailure, BaseException))
check(lambda: str(ActorError(KeyError("made"))).splitlines()[0])
check(lambda: repr(raised(workers.fail_with_rank.call().get).exception))
check(lambda: [outcome(each.get) for each in workers.fail_with_rank.stream()])
nested = raised(one.run.call_one(lambda: workers.slice(gpus=1).fail_with_rank.call_one().get()).get)
check(lambda: (type(nested.exception).__name__, repr(nested.exception.exception)))
check(lambda: one.fail.call_one(StopIteration()).get())
check(lambda: one.fail.call_one(TimeoutError()).get())
check(lambda: pings(workers))

check(lambda: after("cast", lambda one: one.fail.broadcast(KeyError("boom"))))
check(lambda: after("sent", lambda one: send(one.fail, (KeyError("boom"),), {})))
check(lambda: after("port", lambda one: one.fail_with_port.call_one().get()))
check(lambda: after("base", lambda one: one.fail.call_one(BaseException("boom")).get()))
check(lambda: after("exit", lambda one: one.fail.call_one(SystemExit(3)).get()))
check(lambda: after("abort", lambda one: one.run.broadcast(lambda: me().abort("why"))))
check(lambda: after("kill", lambda one: one.run.broadcast(lambda: me().kill("why"))))

spoilt = this_host().spawn_procs({"gpus": 2})
failed = spoilt.spawn("failed", Worker)
failed.slice(gpus=1).fail.broadcast(KeyError("boom"))
failure = fault("failed")
check(lambda: (isinstance(failure, MeshFailure), not failure.mesh, pings(failed)))
check(lambda: failure.mesh_name == "failed")
check(lambda: ("boom" in failure.report(), "boom" in str(failure)))
error = raised(failed.ping.call().get)
check(lambda: (type(error).__name__, "boom" in str(error)))
check(lambda: error.endpoint)
check(lambda: str(error).startswith("Endpoint call failed.ping() failed, "))
check(lambda: failed.ping.broadcast())
check(lambda: spoilt.spawn("next", Worker).initialized.get(PATIENCE))
check(lambda: not failed.stop().get(PATIENCE))


@check
def a_constructor_raises():
    broken = fresh().spawn("broken", Worker, error=KeyError("in init"))
    report = fault("broken").report()
    return "in init" in report, outcome(broken.ping.call_one().get)


check(lambda: fresh().spawn("unborn", Worker, error=KeyError("in init")).initialized.get())


@check
def a_failed_actor_cleans_up():
    diary = Path(folder.name, "failure")
    fresh().spawn("untidy", Worker, diary).fail.broadcast(KeyError("boom"))
    fault("untidy")
    return read(diary)


@check
def a_stopped_actor_cleans_up():
    diary = Path(folder.name, "stop")
    worker = fresh().spawn("stopped", Worker, diary)
    worker.write.call_one("written").get()
    worker.stop("enough").get()
    return read(diary), outcome(worker.ping.call_one().get, PATIENCE)


@check
def actors_stop_at_once_and_procs_when_waited_for():
    own = fresh()
    worker, other = own.spawn("worker", Worker), own.spawn("other", Worker)
    other.ping.call_one().get()
    worker.stop()
    while (late := outcome(worker.ping.call_one().get, PATIENCE)) == "pong":
        pass
    stopping = own.stop()
    early = other.ping.call_one().get()
    return late, early, stopping.get(), own.stop().get(), outcome(own.spawn, "late", Worker)


@check
def stopping_twice():
    worker = fresh().spawn("twice", Worker)
    return not worker.stop().get(), not worker.stop().get(PATIENCE)


@check
def an_actor_stops_itself():
    worker = fresh().spawn("itself", Worker)
    result = worker.run.call_one(lambda: me().stop("done")).get()
    while (late := outcome(worker.ping.call_one().get, PATIENCE)) == "pong":
        pass
    return result, late


@check
def an_owner_handles_a_failure():
    port, heard = Channel.open()
    owner = fresh().spawn("handler", Owner, fresh(), True)
    owner.get_workers.call_one(port).get().fail.broadcast(KeyError("boom"))
    return heard.recv().get(PATIENCE), outcome(owner.get_workers.call_one(port).get, PATIENCE)


@check
def an_async_owner_handles_a_failure():
    port, heard = Channel.open()
    owner = fresh().spawn("async_handler", AsyncOwner, fresh())
    owner.get_workers.call_one(port).get().fail.broadcast(KeyError("boom"))
    return heard.recv().get(PATIENCE)


@check
def an_owner_fails_in_turn():
    port, heard = Channel.open()
    owner = fresh().spawn("shirker", Owner, fresh(), None)
    owner.get_workers.call_one(port).get().fail.broadcast(KeyError("boom"))
    report = fault("shirker").report()
    return heard.recv().get(), "boom" in report, outcome(owner.get_workers.call_one().get)


@check
def owned_meshes_stop_before_their_owner_cleans_up():
    diary = Path(folder.name, "owner")
    owner = fresh().spawn("tidy", Owner, fresh(), True, diary)
    owner.get_workers.call_one().get()
    owner.stop().get()
    return read(diary)


@check
def concurrent_calls_are_cancelled_before_cleanup():
    diary = Path(folder.name, "concurrent")
    port, heard = Channel.open()
    owner = fresh().spawn("cancelled", AsyncOwner, fresh(), diary)
    owner.wait_for_ever.broadcast(port)
    heard.recv().get(PATIENCE)
    owner.stop().get()
    return read(diary)


@check
def an_exception_that_does_not_pickle():
    error = raised(one.run.call_one(lambda: throw(Unpicklable())).get)
    return type(error).__name__, "holds a lock" in str(error)


@check
def a_proc_mesh_is_a_context_manager():
    diary = Path(folder.name, "procs")

    async def main():
        async with this_host().spawn_procs() as own:
            worker = own.spawn("scoped", Worker, diary)
            await worker.ping.call_one()
        return worker

    worker = asyncio.run(main())
    return read(diary), outcome(lambda: worker.ping.call_one().get(PATIENCE))


@check
def a_process_dies():
    doomed = this_host().spawn_procs({"gpus": 2}).spawn("doomed", Worker)
    pings(doomed)
    call = doomed.slice(gpus=1).run.call_one(lambda: os.kill(os.getpid(), signal.SIGKILL))
    return outcome(call.get, 3 * PATIENCE), not fault("doomed").mesh, pings(doomed)


@check
def a_bootstrap_raises():
    broken = this_host().spawn_procs(bootstrap=lambda: throw(KeyError("in bootstrap")))
    return outcome(broken.initialized.get, PATIENCE)
