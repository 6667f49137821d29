"""Order, size and flow of messages."""

import asyncio
import os
import threading

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import viceroy
from viceroy.actor import Actor, Channel, endpoint, hosts_from_config


class Recorder(Actor):
    def __init__(self):
        self.seen = []

    @endpoint
    def note(self, number, padding=b""):
        self.seen.append(number)

    @endpoint
    def take(self):
        seen, self.seen = self.seen, []
        return seen

    @endpoint
    def echo(self, value):
        return value

    @endpoint
    def overwrite(self, array):
        before = int(array.sum())
        array[...] = 9
        return before

    @endpoint
    def ends(self, array):
        return len(array), int(array[0]), int(array[-1])

    @endpoint
    def wait_for_file(self, fifo):
        with open(fifo) as gate:
            gate.read()

    @endpoint
    def pour(self, port, count, progress):
        for number in range(count):
            port.send(np.full(1 << 20, number % 256, np.uint8))
            progress.send(number)

    @endpoint
    def usage(self):
        return usage(os.getpid())


def usage(pid):
    process = psutil.Process(pid)
    return process.memory_info().rss - process.memory_info().shared, process.num_fds()


@pytest.fixture(scope="module")
def two_hosts():
    hosts = hosts_from_config("test")
    yield hosts.spawn_procs({"gpus": 3}).spawn("recorders", Recorder)
    hosts.shutdown().get(60)


def selections(size):
    ranges = st.tuples(st.integers(0, size - 1), st.integers(1, size), st.integers(1, 2))
    return st.integers(0, size - 1) | ranges.map(lambda r: slice(r[0], r[0] + r[1], r[2]))


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    st.lists(
        st.tuples(
            selections(2),
            selections(3),
            st.sampled_from(["call", "broadcast", "stream"]),
            st.sampled_from([0, 0, 100_000, 300_000]),
        ),
        max_size=25,
    )
)
def test_order_holds_under_mixed_casts_slices_and_direct_calls(two_hosts, sends):
    expected = [[] for _ in range(6)]
    for number, (hosts, gpus, adverb, size) in enumerate(sends):
        getattr(two_hosts.slice(hosts=hosts, gpus=gpus).note, adverb)(number, bytes(size))
        for rank in np.arange(6).reshape(2, 3)[hosts, gpus].flatten():
            expected[rank].append(number)
    assert list(two_hosts.take.call().get(60).values()) == expected


@pytest.mark.parametrize("size", [10, 1 << 20])
@pytest.mark.parametrize("make", [np.ones, torch.ones])
def test_each_rank_gets_its_own_copy_as_it_was_at_the_call(two_hosts, make, size):
    array = make(size)
    results = two_hosts.overwrite.call(array)
    array += 1
    assert list(results.get(60).values()) == [size] * 6
    assert array[0] == 2


def test_tensors_arrive_as_ordinary_tensors(two_hosts):
    base = torch.arange(24.0).view(4, 6)
    sent = [
        base.t()[1:],
        base.bfloat16(),
        base > 3,
        torch.nn.Parameter(base),
        torch.empty(0),
        base.to_sparse(),
    ]
    got = two_hosts.echo.choose(sent).get(60)
    for before, after in zip(sent, got, strict=True):
        torch.testing.assert_close(after, before, rtol=0, atol=0, check_stride=True)
        assert (type(after), after.requires_grad) == (type(before), before.requires_grad)
    got[1].resize_(1000)


def test_a_tensor_that_several_threads_copy_is_whole_and_the_receivers_own(two_hosts):
    sent = torch.arange((8 << 20) + 13, dtype=torch.int32)
    first, second = two_hosts.echo.call(sent).get(60).values()[:2]
    first.neg_()
    assert torch.equal(first.resize_(2 * len(sent))[: len(sent)], -sent)
    first.untyped_storage().resize_(0)
    assert torch.equal(second, sent)


def test_a_kept_array_is_not_overwritten_by_later_messages(spawn_procs):
    mesh = spawn_procs().spawn("recorder", Recorder)
    kept = [mesh.echo.call_one(np.full(1 << 18, number)).get(60) for number in range(20)]
    assert [(array.min(), array.max()) for array in kept] == [(n, n) for n in range(20)]


def test_threads_and_tasks_share_one_connection(two_hosts):
    async def ask(first):
        numbers = range(first, first + 50)
        assert await asyncio.gather(*map(two_hosts.echo.choose, numbers)) == list(numbers)
        return first

    done = []
    threads = [
        threading.Thread(target=lambda n=n: done.append(asyncio.run(ask(n)))) for n in (0, 100, 200)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert sorted(done) == [0, 100, 200]


def test_a_message_can_be_over_4_gib(spawn_procs):
    if psutil.virtual_memory().available < 10 << 30:  # Now, and not when the tests were collected.
        pytest.skip("needs 10 GiB of memory")
    mesh = spawn_procs().spawn("recorder", Recorder)
    array = np.zeros((1 << 32) + 100, np.uint8)
    array[[0, -1]] = 3, 7
    assert mesh.ends.call_one(array).get(240) == (len(array), 3, 7)


def test_a_message_past_the_limit_is_refused_at_the_call(two_hosts):
    with pytest.raises(ValueError, match="over the limit of 10737418240.*codec_max_frame_length"):
        two_hosts.note.call(0, np.empty(11 << 30, np.uint8))
    with viceroy.configured(codec_max_frame_length=1000), pytest.raises(ValueError, match="limit"):
        two_hosts.note.call(0, bytes(2000))
    assert list(two_hosts.take.call().get(60).values()) == [[]] * 6


def test_a_sender_that_outruns_an_actor_waits_and_loses_nothing(spawn_procs, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    procs = spawn_procs()
    slow, other = procs.spawn("slow", Recorder), procs.spawn("other", Recorder)
    slow.wait_for_file.broadcast(gate)
    sent = threading.Semaphore(0)

    def flood():
        for number in range(300):
            slow.note.broadcast(number, bytes(1 << 20))
            sent.release()

    sender = threading.Thread(target=flood, daemon=True)
    sender.start()
    assert all(sent.acquire(timeout=60) for _ in range(64))
    # These round trips would give an unchecked sender time to go on.
    assert [other.echo.call_one(n).get(60) for n in range(300)] == list(range(300))
    assert sum(sent.acquire(blocking=False) for _ in range(300)) <= 9
    gate.write_text("go")
    sender.join(120)
    assert slow.take.call_one().get(60) == list(range(300))


def test_a_sender_that_outruns_a_channel_waits_and_loses_nothing(spawn_procs):
    (port, values), (progress, steps) = Channel.open(), Channel.open()
    pouring = spawn_procs().spawn("recorder", Recorder).pour.call_one(port, 200, progress)
    for number in range(200):
        if number >= 50:
            assert values.recv().get(60)[0] == number - 50
        assert steps.recv().get(60) == number
    pouring.get(60)


@pytest.mark.timeout(900)
@pytest.mark.exhaustive
def test_a_million_calls_leave_memory_and_descriptors_flat(spawn_procs):
    mesh = spawn_procs().spawn("recorder", Recorder)
    agent = viceroy._runtime.core.connection.current().agent.pid

    def after(calls):
        for _ in range(calls // 1000):
            for future in [mesh.echo.call_one(number) for number in range(1000)]:
                future.get(60)
        return np.array([usage(os.getpid()), usage(agent), mesh.usage.call_one().get(60)])

    before = after(10_000)
    growth = after(1_000_000) - before
    assert (growth[:, 0] < 2 << 20).all(), growth
    assert (growth[:, 1] <= 0).all(), growth
