"""What is particular to verbs, as the kernel's own accounts of a real device show it."""

import ctypes
import json
import mmap
import os
import re
import resource
import subprocess
from pathlib import Path

import pytest

import viceroy
from viceroy import rdma

MIB = 1 << 20
INTERFACE = os.environ.get("VICEROY_SOFT_ROCE")


@pytest.fixture(autouse=True)
def _only_verbs():
    if not rdma.is_ibverbs_available():
        pytest.skip("needs an RDMA device, which tests/cluster/soft_roce.py provides")
    with viceroy.configured(rdma_backend="verbs"):
        yield


@pytest.fixture
def tight(remote):
    capabilities = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())[1]
    if int(capabilities, 16) & 1 << 14:
        pytest.skip("CAP_IPC_LOCK lifts the limit on locked memory")
    return remote("tight")


def resources(kind):
    return json.loads(subprocess.check_output(["rdma", "-j", "resource", "show", kind]))


def registrations(size):
    """Of all processes. The kernel numbers them afresh, so one that was made again shows."""
    return {each["mrn"] for each in resources("mr") if each["mrlen"] == size}


def queue_pairs(pid):
    threads = os.listdir(f"/proc/{pid}/task")
    return {each["lqpn"] for each in resources("qp") if str(each.get("pid")) in threads}


def limit_locked_memory(worker, size):
    resource.setrlimit(
        resource.RLIMIT_MEMLOCK, (size, resource.getrlimit(resource.RLIMIT_MEMLOCK)[1])
    )


def test_the_device_its_port_and_its_routable_address_are_found():
    (verbs,) = (each for each in rdma.backends() if each.name == "verbs")
    card, port, gid = re.match(r"(\w+) port (\d+) \((?:.*GID (\d+))?", verbs.detail).groups()
    assert rdma.get_rdma_backend() == "ibverbs"
    folder = Path(f"/sys/class/infiniband/{card}/ports/{port}")
    assert "ACTIVE" in (folder / "state").read_text()
    if INTERFACE:
        assert (folder / "gids" / gid).read_text().strip().endswith(":ffff:c000:0201")
        assert (folder / "gid_attrs/types" / gid).read_text().strip() == "RoCE v2"
    with viceroy.configured(rdma_ibverbs_target="nic:absent0"):
        assert f"{card}: rdma_ibverbs_target asks for absent0" in rdma.backends()[2].detail


def test_queue_pairs_and_registrations_are_reused_and_end_with_the_memory(remote, host_memory):
    import numpy

    owner, size = remote("owner"), 70_001
    buffer, pid = owner(host_memory.lend, size), owner.pid
    assert not registrations(size)  # A buffer that no card touches pins nothing.
    target = numpy.zeros(size, numpy.uint8)
    buffer.read_into(target).get()
    pairs, both = queue_pairs(pid), registrations(size)
    assert (len(pairs), len(both)) == (1, 2)
    buffer.write_from(target[:]).get()
    buffer.read_into(memoryview(target)).get()
    assert (queue_pairs(pid), registrations(size)) == (pairs, both)

    del target
    owners = registrations(size)
    assert len(owners) == 1 and owners < both
    buffer.read_into(unwatched := bytearray(size)).get()  # Nothing would tell us of its end.
    assert registrations(size) == owners and unwatched == host_memory.noise(size)
    buffer.drop().get()
    assert not registrations(size)


def test_a_transfer_longer_than_the_send_queue_arrives_whole(remote, host_memory):
    size = 34 * MIB + 1
    target = bytearray(size)
    remote("owner")(host_memory.lend, size).read_into(target, timeout=240).get()
    assert target == host_memory.noise(size)


def test_a_low_limit_on_locked_memory_is_named_and_idle_registrations_give_way(tight, host_memory):
    advice = r"limit of 1024 KiB is too low; raise it with `ulimit -l"
    tight(limit_locked_memory, MIB)
    with pytest.raises(rdma.RDMAError, match=f"at the owner, cannot register 2097152 .*{advice}"):
        tight(host_memory.lend, 2 * MIB).read_into(bytearray(2 * MIB)).get()
    large = rdma.RDMABuffer(bytearray(2 * MIB))
    error = tight(lambda worker: large.read_into(bytearray(2 * MIB)).exception())
    assert re.search(f"failed: cannot register 2097152 .*{advice}", str(error))

    target = bytearray(600_000)
    for seed in range(3):  # No two of them fit.
        tight(host_memory.lend, len(target), seed).read_into(target).get()
        assert target == host_memory.noise(len(target), seed)


def test_a_card_that_fails_its_probe_is_passed_over_with_the_reason(tight, host_memory):
    tight(limit_locked_memory, 0)
    with pytest.raises(rdma.RDMAError, match="verbs: at the owner, .* limit of 0 KiB is too low"):
        tight(host_memory.lend, 10).route().get()


def test_memory_that_the_kernel_will_not_pin_is_passed_over_at_either_end():
    # Every kernel refuses this as newer ones refuse a writable mapping of a file.
    pages = (ctypes.c_char * mmap.PAGESIZE).from_buffer(mmap.mmap(-1, mmap.PAGESIZE))
    assert ctypes.CDLL(None).mprotect(pages, mmap.PAGESIZE, mmap.PROT_READ) == 0
    ordinary = bytearray(mmap.PAGESIZE)
    with pytest.raises(rdma.RDMAError, match=r"verbs: at the owner, \w+ cannot pin the memory"):
        rdma.RDMABuffer(pages).read_into(ordinary).get()
    with pytest.raises(rdma.RDMAError, match=r"verbs: \w+ cannot pin the memory"):
        rdma.RDMABuffer(ordinary).write_from(pages).get()


@pytest.mark.skipif(not INTERFACE, reason="breaks the network, so runs only in soft_roce.py")
def test_a_failed_completion_is_named_and_the_next_transfer_reconnects(remote, host_memory):
    owner, target = remote("owner"), bytearray(100)
    buffer, there = owner(host_memory.lend, 100), owner.pid
    buffer.read_into(bytearray(100)).get()
    before = queue_pairs(there)
    subprocess.run(["ip", "address", "delete", "192.0.2.1/24", "dev", INTERFACE], check=True)
    try:
        with pytest.raises(rdma.RDMAError, match=r'rxe0 port 1 \(RoCE v2, GID \d\) reported ".+"'):
            buffer.read_into(target).get()
    finally:
        subprocess.run(["ip", "address", "add", "192.0.2.1/24", "dev", INTERFACE], check=True)
    buffer.read_into(target).get()
    assert target == host_memory.noise(100)
    after = queue_pairs(there)
    assert len(after) == 1 and after != before


@pytest.mark.skipif(not INTERFACE, reason="changes the kernel, so runs only in soft_roce.py")
def test_yama_lets_procs_of_one_host_copy_and_else_the_card_serves(remote, host_memory):
    def route_to(worker, buffer):
        header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        ctypes.CDLL(None).capget(header, sets)
        sets[0] &= ~(1 << 19)  # Root's CAP_SYS_PTRACE would overrule Yama.
        assert ctypes.CDLL(None).capset(header, sets) == 0
        return buffer.route().get()

    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    with viceroy.configured(rdma_backend="auto"):
        reader, owner, other = remote("reader"), remote("owner"), remote("other")
        try:
            scope.write_text("1")
            for buffer in (owner(host_memory.lend, 10), rdma.RDMABuffer(b"the controller's")):
                assert reader(route_to, buffer).backend == "same_host"
            scope.write_text("2")
            route = reader(route_to, other(host_memory.lend, 10))
        finally:
            scope.write_text("0")
    assert route.backend == "verbs"
    assert "set kernel.yama.ptrace_scope to 1" in route.passed_over["same_host"]
