"""Host meshes, the lives of procs, shells and forwarding, and the words that errors begin with."""

import logging.handlers
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path

import cloudpickle
import monarch.actor
import monarch.config
import monarch.job
import monarch.tools.config
from checks import check, raised, report
from monarch._rust_bindings.monarch_hyperactor.config import configure
from monarch._src.actor.endpoint import EndpointProperty
from monarch._src.actor.shape import MeshTrait, NDSlice, Shape
from monarch.actor import (
    Actor,
    Channel,
    as_endpoint,
    attach_to_workers,
    concurrent_endpoint,
    context,
    enable_transport,
    endpoint,
    send,
    shutdown_context,
    start_worker_loop_forever,
    this_host,
    this_proc,
)
from monarch.job import PortForwarder, ProcessJob, exec_command, shell
from monarch.tools.network import AddrType, get_ipaddr, get_sockaddr

PATIENCE = 60
TRUST = {"ca": "trust_all_connections"}


class Worker(Actor):
    @endpoint
    def run(self, function):
        return function()

    def helper(self):
        pass


class Mixed(Worker):
    @endpoint
    async def other(self):
        pass


class Untidy(Worker):
    async def __cleanup__(self, error):
        pass


class Clashing(Actor):
    @endpoint
    def stop(self):
        pass


class Diary:
    def __init__(self, path):
        self.file = open(path, "w")  # noqa: SIM115

    def __del__(self):
        self.file.write("farewell")


def on(procs, function):
    return list(procs.spawn("worker", Worker).run.call(function).get(PATIENCE).values())


def begins(words, function, base=None):
    error = raised(function)
    text = error.args[0] if isinstance(error, KeyError) else str(error)
    kind = base if base and isinstance(error, base) else type(error)
    report(words.replace("__main__.", ""), (kind.__name__, text.startswith(words) or text))


def logged(text):
    kept = logging.handlers.BufferingHandler(9)
    logging.getLogger("kept").addHandler(kept)
    logging.getLogger("kept").warning(text)
    return kept.buffer[0].getMessage()


def copy(value):
    return cloudpickle.loads(cloudpickle.dumps(value))


def procs_and_children(folder):
    procs = this_host().spawn_procs({"gpus": 2})
    check(lambda: on(procs, lambda: logged("")))
    check(lambda: [each.name for each in on(procs, lambda: context().actor_instance.creator)])
    check(lambda: [isinstance(each, EndpointProperty) for each in (Worker.run, Worker.helper)])
    check(lambda: monarch.config.ChannelTransport is monarch.actor.ChannelTransport)
    check(lambda: subprocess.run([sys.executable, "-c", "import monarch.actor"]).returncode)

    @check
    def a_spawned_child_imports_this_file():
        (child := multiprocessing.get_context("spawn").Process(target=int)).start()
        child.join()
        return child.exitcode

    @check
    def a_bootstrap_calls_an_actor():
        def prepare():
            os.environ["HELPED"] = on(this_proc(), lambda: "yes")[0]

        return on(this_host().spawn_procs(bootstrap=prepare), lambda: os.environ["HELPED"])

    @check
    def a_wrapper_sets_and_unsets_variables():
        os.environ["UNWANTED"] = "1"
        wrapper = folder / "python"
        wrapper.write_text(f'#!/bin/sh\nunset UNWANTED\nWANTED=1 exec {sys.executable} "$@"\n')
        wrapper.chmod(0o700)
        wrapped = this_host().with_python_executable(str(wrapper)).spawn_procs({"gpus": 2})
        return on(wrapped, lambda: ("WANTED" in os.environ, "UNWANTED" in os.environ))

    @check
    def a_stopped_proc_finalizes_its_globals():
        path, own = folder / "diary", this_host().spawn_procs()
        on(own, lambda: setattr(weakref, "diary", Diary(path)))
        own.stop().get()
        return path.read_text()

    @check
    def ranks_share_a_forwarded_address():
        service = socket.create_server(("127.0.0.1", 0))
        with socket.create_server(("127.0.0.1", 0)) as spare:
            front = spare.getsockname()
        forward = this_proc().spawn("forwarder", PortForwarder).forward
        forward.call_one(procs, service.getsockname()[1], procs, "{}:{}".format(*front)).get()
        with socket.create_connection(front) as client:
            client.sendall(b"hello")
            return service.accept()[0].recv(5)

    return procs


def words(procs):
    workers = procs.spawn("words", Worker)
    values = workers.run.call(int).get()
    port, receiver = Channel.open(once=True)
    port.send(1)
    receiver.recv().get()
    begins("OncePort is already used", lambda: receiver.recv().get(1))
    begins("proc_bind length (0) must equal", lambda: this_host().spawn_procs(proc_bind=[]))
    begins(
        'invalid worker address "a://b"',
        lambda: attach_to_workers(**TRUST, workers=["a://b"]).initialized.get(),
        RuntimeError,
    )
    begins("host_timeout must be finite", lambda: shutdown_context(-1))
    begins("<class 'int'> must subclass", lambda: procs.spawn("a", int))
    begins(f"{Mixed} mixes both async and sync endpoints.", lambda: procs.spawn("a", Mixed))
    begins(f"{Untidy} has sync endpoints, but an async", lambda: procs.spawn("a", Untidy))
    begins("ActorMesh has an attribute that collides", lambda: procs.spawn("a", Clashing))
    begins("call_one requires exactly 1 actor, but mesh has 2", lambda: workers.run.call_one(1))
    begins("missing a required argument: 'function'", workers.run.call)
    begins("too many positional arguments", lambda: workers.run.call(1, 2))
    check(lambda: "helper is not annotated as an endpoint" in str(raised(workers.helper)))
    begins("expected an method of a spawned actor", lambda: as_endpoint(workers.run))
    begins("concurrent_endpoint can only wrap async", lambda: concurrent_endpoint(logged))
    begins("Shape does not have dimension labeled 'a'", lambda: workers.slice(a=0))
    begins("index out of range", lambda: workers.slice(gpus=5))
    check(lambda: "does not have dimension 'a'" in str(raised(lambda: workers.size("a"))))
    begins("Dimension 'gpus' of size 2 is not evenly", lambda: workers.split(gpus=("a", "b"), a=3))
    begins("Cannot infer size of ('a', 'b')", lambda: workers.split(gpus=("a", "b")))
    begins("'a' is not an existing dim.", lambda: workers.rename(a="b"))
    check(lambda: raised(values.item).args)
    begins("item has extra dimensions: ['a']", lambda: values.item(gpus=0, a=1))
    begins("index 7 out of range (len=2)", lambda: values.get(7))
    begins("`ProcMesh.host_mesh` is not yet supported", lambda: procs.host_mesh)
    begins("OncePortRef already used", lambda: port.send(2))
    begins("TLS security plumbing", lambda: attach_to_workers(ca="a", workers=["ipc://a"]))
    begins("invalid str for BindSpec 'a'", lambda: enable_transport("a"))
    begins("`enable_transport()` must be called before", lambda: enable_transport("tcp"))
    begins("invalid configuration key: `a`", lambda: monarch.config.configure(a=1))
    begins("Invalid selection: a", lambda: send(workers.run, (int,), {}, selection="a"))
    procs.stop().get()
    begins("`ProcMesh` has already been stopped", lambda: procs.spawn("a", Worker))


def names_for_launchers(procs):
    check(lambda: isinstance(procs, MeshTrait) and {procs: 1}[procs])
    check(lambda: len(Shape(["a"], NDSlice.new_row_major([3]))))
    check(lambda: configure(tail_log_lines=0))
    check(lambda: monarch.tools.config.workspace.Workspace is monarch.tools.config.Workspace)
    check(lambda: (get_sockaddr("::1", 5), get_ipaddr("127.0.0.1", 5, AddrType.IPv4)))
    check(lambda: monarch.job.ranked_service_proc_id_from_env())
    begins("got 1 worker addresses and 0", lambda: monarch.job.service_proc_addrs(["a"], []))


def worker_in_the_background(folder):
    ids = monarch.job.serialize_service_proc_ids([monarch.job.new_service_proc_id()])
    os.environ[monarch.job.SERVICE_PROC_IDS_ENV] = ids
    os.environ[monarch.job.SERVICE_PROC_RANK_ENV] = "0"
    own = monarch.job.ranked_service_proc_id_from_env()
    address = monarch.job.service_proc_addr(f"ipc://{folder}/worker", own)
    loop = start_worker_loop_forever(**TRUST, address=address)
    served = attach_to_workers(**TRUST, workers=[address])
    check(lambda: on(served.spawn_procs(), lambda: "served"))
    check(lambda: loop.get(0.01))
    served.stop().get()


def hosts():
    job = ProcessJob({"hosts": 2})
    state = job.state(cached_path=None)
    first, second = state.hosts, job.state(cached_path=None).hosts
    check(lambda: (first.sizes, first.slice(hosts=1).sizes, first.initialized.get()))
    check(lambda: exec_command(first, ["sh", "-c", "exit 4"]).get())
    check(lambda: exec_command(first, ["no-such-program"], rank=0).get())
    begins("'a' is not a valid host mesh name. Available names: hosts", lambda: state.a)
    begins("per_host labels ['hosts'] overlap", lambda: first.spawn_procs({"hosts": 1}))
    begins("shell requires a singleton HostMesh", lambda: shell(first))
    begins("cannot shut down `HostMesh` that is a reference", lambda: copy(first).shutdown().get())

    @check
    def a_shell_reads_a_pipe():
        reading, writing = os.pipe()
        os.write(writing, b"exit $((1 + 2))\n")
        os.dup2(reading, 0)
        return shell(first.slice(hosts=1))

    @check
    def stopping_one_view_leaves_the_procs_of_another():
        kept = second.spawn_procs()
        on(kept, int), on(first.spawn_procs(), int)
        first.stop().get()
        return on(kept, int)

    second.shutdown().get()
    begins("HostMesh has already been shut down", second.spawn_procs)
    job.kill()


if __name__ == "__main__":
    monarch.actor.unhandled_fault_hook = lambda failure: None
    with tempfile.TemporaryDirectory() as name:
        names_for_launchers(procs := procs_and_children(Path(name)))
        words(procs)
        worker_in_the_background(name)
    hosts()
