"""Which back end is chosen, what is said of it, and what listens."""

import ctypes
import os
import pickle
import socket
import warnings
from types import SimpleNamespace

import psutil
import pytest

import viceroy
from viceroy import rdma
from viceroy.rdma import _machine


def listening(worker):
    sockets = psutil.Process().net_connections("tcp")
    return [each.laddr for each in sockets if each.status == psutil.CONN_LISTEN]


def forbid_copies_between_processes(worker):
    """As a container's seccomp profile does, for threads that start from now on."""
    number = {"x86_64": 310, "aarch64": 270}[os.uname().machine]  # process_vm_readv

    def instruction(code, skip_unless, value):
        return code | skip_unless << 24 | value << 32

    program = (ctypes.c_uint64 * 4)(
        instruction(0x20, 0, 0),  # Load the call's number.
        instruction(0x15, 1, number),
        instruction(0x06, 0, 0x50000 | 1),  # Fail with EPERM.
        instruction(0x06, 0, 0x7FFF0000),  # Allow.
    )
    prctl, zero = ctypes.CDLL(None).prctl, ctypes.c_ulong(0)
    assert prctl(38, ctypes.c_ulong(1), zero, zero, zero) == 0  # PR_SET_NO_NEW_PRIVS
    assert prctl(22, ctypes.c_ulong(2), (ctypes.c_uint64 * 2)(4, ctypes.addressof(program))) == 0


def test_one_host_copies_directly_and_opens_no_port(remote, host_memory):
    owner = remote("owner")
    buffer = owner(host_memory.lend, 10)
    with warnings.catch_warnings(action="error"):
        buffer.read_into(bytearray(10)).get()
    assert buffer.route().get() == rdma.Route("same_host", {})
    assert owner(listening) == []


def test_a_refused_copy_falls_back_with_one_warning_that_says_why(remote, host_memory):
    def read_twice(worker, buffer):
        target = bytearray(10)
        with warnings.catch_warnings(record=True, action="always") as caught:
            buffer.read_into(target).get()
            buffer.read_into(target).get()
        return target, [each.message for each in caught], buffer.route().get(), rdma.backends()[0]

    buffer = remote("owner")(host_memory.lend, 10)
    with viceroy.configured(rdma_disable_ibverbs=True):
        reader = remote("reader")
    reader(forbid_copies_between_processes)
    target, (warning,), route, same_host = reader(read_twice, buffer)
    assert target == host_memory.noise(10)
    assert isinstance(warning, rdma.RDMATcpFallbackWarning) and str(route) in str(warning)
    assert (route.backend, route.passed_over["verbs"]) == ("tcp", "the settings switch it off")
    assert "process_vm_readv is refused (Operation not permitted)" in route.passed_over["same_host"]
    assert (same_host.available, same_host.detail) == (False, route.passed_over["same_host"])

    reader(lambda worker: viceroy.configure(rdma_allow_tcp_fallback=False))
    error = reader(lambda worker: buffer.read_into(bytearray(10)).exception())
    assert "no back end can serve" in str(error) and "tcp: the settings switch" in str(error)
    assert reader(lambda worker: rdma.get_rdma_backend()) == "none"


def test_tcp_stays_on_loopback_and_admits_only_holders_of_the_secret(remote, host_memory):
    with viceroy.configured(rdma_backend="tcp"):
        owner, target = remote("owner"), bytearray(10)
        buffer = owner(host_memory.lend, 10)
        (address,) = owner(listening)
        assert address.ip == "127.0.0.1"

        forged = pickle.loads(pickle.dumps(buffer).replace(buffer._handle.endpoint[0], bytes(32)))
        with pytest.raises(rdma.RDMAError, match="another process answers at its address"):
            forged.read_into(target).get()
        assert target == bytes(10)
        with socket.create_connection(address), socket.create_connection(address) as noisy:
            noisy.sendall(host_memory.noise(1000))
            buffer.read_into(
                target
            ).get()  # Neither a silent stranger nor a noisy one is in the way.
        assert target == host_memory.noise(10)


def test_a_forked_child_reads_and_lends_on_its_own(remote, host_memory):
    def in_a_child(worker, buffer):
        inherited = rdma.RDMABuffer(bytearray(b"parent"))
        buffer.read_into(bytearray(6)).get()
        if (child := os.fork()) == 0:
            try:
                inherited.read_into(seen := bytearray(6)).get()
                rdma.RDMABuffer(seen).read_into(again := bytearray(6)).get()
                buffer.write_from(again).get()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        buffer.read_into(result := bytearray(6)).get()
        return result

    assert remote("parent")(in_a_child, remote("owner")(host_memory.lend, 6)) == b"parent"


def test_an_unknown_back_end_is_refused():
    with viceroy.configured(rdma_backend="ucx"), pytest.raises(ValueError, match="choose auto, "):
        rdma.RDMABuffer(bytearray(1))


def test_monarch_programs_run_and_exit_with_buffers_undropped(run_script):
    done = run_script("""
    import warnings
    from monarch.actor import Actor, endpoint, this_host
    from monarch.rdma import RDMABuffer, get_rdma_backend, is_ibverbs_available, is_rdma_available

    class Reader(Actor):
        @endpoint
        async def read(self, buffer):
            await buffer.read_into(target := memoryview(bytearray(buffer.size())))
            return bytes(target)

    buffer = RDMABuffer(memoryview(b"hello"))
    print(this_host().spawn_procs().spawn("reader", Reader).read.call_one(buffer).get())
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert is_rdma_available() == is_ibverbs_available() == (get_rdma_backend() == "ibverbs")
    print(caught[0].category.__name__, buffer.backend == get_rdma_backend(), buffer)
    """)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == [
        "b'hello'",
        "DeprecationWarning True <RDMABuffer of 5 bytes, owned by the controller>",
    ]


@pytest.mark.parametrize(
    ("shape", "count", "devices"),
    [
        ({"hosts": 2, "gpus": 2}, 8, "cuda:0 cuda:1 cuda:0 cuda:1"),
        ({"workers": 3}, 2, "cuda:0 cuda:1 cuda:0"),
        ({"gpus": 2}, 0, "cpu cpu"),
    ],
)
def test_each_proc_finds_its_own_device(spawn_procs, shape, count, devices):
    class Finder(viceroy.actor.Actor):
        @viceroy.actor.endpoint
        def find(self):
            _machine.native = SimpleNamespace(gpu_count=lambda: count)
            return rdma.local_device()

    assert (
        " ".join(spawn_procs(shape).spawn("finder", Finder).find.call().get().values()) == devices
    )
