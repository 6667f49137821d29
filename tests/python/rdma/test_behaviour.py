"""What every back end must do."""

import asyncio
import ctypes
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from viceroy.actor import current_actor_name
from viceroy.rdma import RDMAAction, RDMABuffer, RDMAError

MIB = 1 << 20


def test_the_chosen_back_end_is_reported(plane, owner):
    buffer = owner(plane.lend, 64)
    assert buffer.route(plane.hold(1)).get().backend == plane.backend
    assert (buffer.size(), buffer.owner) == (64, owner(lambda worker: current_actor_name()))
    assert repr(buffer).endswith("owned by owner rank 0>")


@pytest.mark.parametrize("size", [1, 4097, 256 * 1024, 4 * MIB + 3])
def test_reads_and_writes_move_every_byte(plane, owner, size):
    buffer, target = owner(plane.lend, size), plane.hold(size)
    assert buffer.read_into(target).get() is None
    assert plane.content(target) == plane.noise(size)
    buffer.write_from(plane.hold(plane.noise(size, 1))).get()
    assert owner(lambda worker: plane.lent(worker) == plane.noise(size, 1))
    buffer.drop().get()


def test_bytes_beside_a_transfer_are_left_alone(plane, owner):
    def lend_the_middle(worker):
        worker.memory = plane.hold(b"0123456789")
        return RDMABuffer(plane.part(worker.memory, 3, 8))

    buffer, target = owner(lend_the_middle), plane.hold(b"." * 10)
    buffer.read_into(plane.part(target, 1, 9)).get()
    buffer.write_from(plane.hold(b"ab")).get()
    buffer.write_from(plane.part(target, 0, 0)).get()
    assert (plane.content(target), owner(plane.lent)) == (b".34567....", b"012ab56789")


def test_host_memory_serves_beside_any_buffer(plane, owner):
    if plane.backend == "cuda_ipc":
        pytest.skip("CUDA IPC is for GPU memory at both ends")
    buffer, target = owner(plane.lend, 100), bytearray(100)
    buffer.write_from(b"read-only bytes").get()
    buffer.read_into(target).get()
    assert target == b"read-only bytes" + plane.noise(100)[15:]


def test_a_process_reaches_its_own_buffer(plane):
    memory, target = plane.hold(b"mine"), plane.hold(4)
    buffer = RDMABuffer(memory)
    buffer.read_into(target).get()
    buffer.write_from(plane.hold(b"ours")).get()
    assert (plane.content(target), plane.content(memory)) == (b"mine", b"ours")
    buffer.drop().get()


def test_a_transfer_starts_only_when_waited_for(plane, owner):
    buffer, target = owner(plane.lend, 4), plane.hold(4)
    unstarted, dropping = buffer.write_from(plane.hold(b"late")), buffer.drop()
    buffer.read_into(target).get()
    assert plane.content(target) == plane.noise(4)
    unstarted.get()
    assert owner(plane.lent) == b"late"
    dropping.get()


def test_an_action_spans_owners_and_can_be_repeated(plane, owner):
    count = 1100  # More than one batch.

    def lend_pieces(worker):
        worker.memory = plane.hold(plane.noise(count * 3))
        return [RDMABuffer(plane.part(worker.memory, 3 * n, 3 * n + 3)) for n in range(11)]

    pieces, own = owner(lend_pieces), plane.hold(3)
    target, source, action = plane.hold(count * 3), plane.hold(b"one"), RDMAAction()
    for n in range(count):
        action.read_remote(plane.part(target, 3 * n, 3 * n + 3), pieces[n % 11])
    action.write_remote(RDMABuffer(own), source).submit().get()
    assert (plane.content(target), plane.content(own)) == (plane.noise(33) * 100, b"one")

    pieces[0].write_from(plane.hold(b"two")).get()
    action.submit().get()
    assert plane.content(target) == (b"two" + plane.noise(33)[3:]) * 100


def test_threads_and_tasks_transfer_at_once(plane, owner):
    buffers = [owner(plane.lend, 50_000, seed) for seed in range(4)]
    targets = [plane.hold(50_000) for _ in range(8)]

    async def gather():
        await asyncio.gather(*map(RDMABuffer.read_into, buffers, targets[4:]))

    with ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda buffer, to: buffer.read_into(to).get(), buffers, targets)
        asyncio.run(gather())
        list(results)
    assert [*map(plane.content, targets)] == [plane.noise(50_000, n % 4) for n in range(8)]


def test_the_owner_may_hold_its_gil_with_a_full_mailbox(plane, remote, tmp_path):
    def hold_the_gil(worker):
        libc = ctypes.PyDLL(None)  # Its calls keep the GIL.
        fifo = libc.open(os.fsencode(tmp_path / "fifo"), os.O_RDONLY)
        return libc.read(fifo, ctypes.create_string_buffer(1), 1)

    busy, target = remote("busy"), plane.hold(1000)
    buffer = busy(plane.lend, 1000)
    os.mkfifo(tmp_path / "fifo")
    holding, queued = busy.start(hold_the_gil), busy.start(plane.lent)
    with open(tmp_path / "fifo", "w") as fifo:  # Opens once the other end has.
        buffer.read_into(target).get()
        buffer.write_from(plane.hold(b"written")).get()
        buffer.drop().get()
        fifo.write("x")
    assert plane.content(target) == plane.noise(1000)
    assert (holding.get(60), queued.get(60)[:7]) == (1, b"written")


def test_a_dropped_buffer_says_so_and_reaches_nothing(plane, owner):
    buffer, target = owner(plane.lend, 100), plane.hold(100)
    buffer.read_into(plane.hold(100)).get()
    owner(lambda worker: buffer.drop().get())
    again = owner(lambda worker: RDMABuffer(worker.memory))
    with pytest.raises(RDMAError, match="read of 100 B from owner rank 0 failed: it has been drop"):
        buffer.read_into(target).get()
    with pytest.raises(RDMAError, match="it has been dropped"):
        buffer.write_from(target).get()
    assert plane.content(target) == bytes(100)
    buffer.drop().get()
    again.read_into(target).get()
    assert plane.content(target) == plane.noise(100)


def test_nothing_moves_after_a_drop_that_races_transfers(plane, owner):
    size = MIB

    def drop_and_reuse(worker, buffer):
        buffer.drop().get()
        worker.memory[:] = plane.hold(b"\xff" * size)

    def transfer_until_dropped(buffer, begun):
        zeros, target = plane.hold(size), plane.hold(size)
        with pytest.raises(RDMAError, match="it has been dropped"):
            while True:
                buffer.write_from(zeros).get()
                begun.set()
                buffer.read_into(target).get()
                assert plane.content(target) == bytes(size)

    with ThreadPoolExecutor(1) as thread:
        for _ in range(4):
            buffer, begun = owner(plane.lend, size), threading.Event()
            racing = thread.submit(transfer_until_dropped, buffer, begun)
            assert begun.wait(60)
            owner(drop_and_reuse, buffer)
            racing.result(60)
            assert owner(lambda worker: plane.lent(worker) == b"\xff" * size)


def test_a_dead_owner_is_named_even_if_its_child_lives(plane, remote):
    def fork_a_child(worker):
        if (child := os.fork()) == 0:
            signal.pause()
        os.setpgid(child, child)  # Or it would be killed along with its parent's group.
        return child

    doomed, target = remote("doomed"), plane.hold(100)
    buffer = doomed(plane.lend, 100)
    buffer.read_into(target).get()
    child = doomed(fork_a_child)
    try:
        with pytest.raises(Exception, match="SIGKILL"):
            doomed(lambda worker: os.kill(os.getpid(), signal.SIGKILL))
        with pytest.raises(RDMAError, match="from doomed rank 0 failed: the owner has died"):
            buffer.read_into(target).get()
        buffer.drop().get()
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_frozen_owner_times_out_and_holds_up_nobody_else(plane, owner, remote):
    frozen, target = remote("frozen"), plane.hold(100)
    buffer, other = frozen(plane.lend, 100), owner(plane.lend, 100, 1)
    buffer.read_into(plane.hold(100)).get()
    frozen.signal(signal.SIGSTOP)
    try:
        with pytest.raises(TimeoutError, match="from frozen rank 0 timed out after 0.1 s"):
            buffer.read_into(target, timeout=0.1).get()
        patient = buffer.read_into(plane.hold(100))
        with pytest.raises(TimeoutError, match="no result"):
            patient.get(0.01)
        with pytest.raises(TimeoutError, match="an earlier transfer"):
            buffer.read_into(target, timeout=0.1).get()
        other.read_into(plane.hold(100)).get()
    finally:
        frozen.signal(signal.SIGCONT)
    patient.get()
    assert plane.content(target) == bytes(100)  # The reads that timed out never ran late.


def test_an_owner_that_dies_during_a_transfer_ends_it(plane, remote):
    doomed = remote("doomed")
    buffer = doomed(plane.lend, 100)
    buffer.read_into(plane.hold(100)).get()
    doomed.signal(signal.SIGSTOP)
    reading = buffer.read_into(plane.hold(100), timeout=float("inf"))
    with pytest.raises(TimeoutError, match="no result"):
        reading.get(0.01)
    doomed.signal(signal.SIGKILL)
    with pytest.raises(RDMAError, match="the owner has died"):
        reading.get(60)


def test_a_reader_that_dies_gives_up_its_hold(plane, owner, remote):
    def read_for_ever(worker, buffer):
        def loop():
            while True:
                buffer.read_into(target).get()

        target = plane.hold(MIB)
        buffer.read_into(target).get()
        threading.Thread(target=loop, daemon=True).start()
        return os.getpid()

    buffer = owner(plane.lend, MIB)
    os.kill(remote("reader")(read_for_ever, buffer), signal.SIGKILL)
    assert buffer.drop().get() is None
