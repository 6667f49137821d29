"""A failed call's error names the rank where the failure began, and says how it died."""

import mmap
import os
import signal
import tempfile
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import faulty_jobs as jobs
from viceroy.actor import ActorError, SupervisionError

pytestmark = pytest.mark.also_on_fake_gpu


def told(error):
    return "\n".join([str(error), *getattr(error, "__notes__", [])])


def test_a_segfault_is_reported_with_its_frames_and_its_peers_folded_under_it(world, expect):
    ranks = world()
    with pytest.raises(SupervisionError) as raised:
        ranks.run.call(jobs.segfault).get()
    assert raised.value.ranks == [2]
    phrases = ("SIGSEGV", "`ctypes.string_at(8)`", "[native]", "loading shard 7", "Peak memory")
    assert [phrase for phrase in phrases if phrase not in told(raised.value)] == []
    expect(ranks, "dead", [2], f"on host {os.uname().nodename}", *phrases, victims=[0, 1, 3])


def abort():
    os.abort()


def exit_at_once():
    os._exit(0)


def be_killed():
    os.kill(os.getpid(), signal.SIGKILL)


def outgrow_a_mapping():
    with tempfile.TemporaryFile() as file:
        file.truncate(mmap.PAGESIZE)
        shared = mmap.mmap(file.fileno(), mmap.PAGESIZE)
        file.truncate(0)
        shared[0] = 1


@pytest.mark.parametrize(
    "die, phrases",
    [
        (abort, ["SIGABRT", "`os.abort()`"]),
        (exit_at_once, ["exited with code 0", "`os._exit(0)`"]),
        (be_killed, ["SIGKILL", "in run, last seen at", "Peak memory"]),
        (outgrow_a_mapping, ["SIGBUS", "/dev/shm", "`shared[0] = 1`"]),
    ],
)
def test_each_manner_of_death_is_told(world, die, phrases):
    def program(rank):
        dist.barrier()
        if rank == 1:
            die()
        dist.barrier()

    with pytest.raises(SupervisionError) as raised:
        world(2).run.call(program).get()
    assert raised.value.ranks == [1]
    assert [phrase for phrase in phrases if phrase not in told(raised.value)] == []


@pytest.mark.not_on_fake_gpu("NCCL hangs or gives junk")
def test_a_mismatch_that_makes_gloo_abort_is_blamed_on_the_odd_rank(world, expect):
    ranks = world()
    with pytest.raises(SupervisionError) as raised:
        ranks.run.call(jobs.different_shapes).get()
    assert "float32[4096]" in told(raised.value)
    expect(ranks, "collective_mismatch", [1], "float32[4096]", "float32[16]", "SIGABRT")


@pytest.mark.also_on_fake_gpu(in_ci=True)
def test_a_rank_that_raises_is_named_while_its_peers_hang(world):
    def program(rank):
        model = jobs.small_ddp_model()
        model(torch.randn(2, 5 if rank == 2 else 4)).sum().backward()

    with pytest.raises(ActorError) as raised:
        world().run.call(program).get()
    assert raised.value.ranks == [2]
    assert "It left ranks 0,1,3 waiting" in told(raised.value)


def test_peers_that_fail_because_a_rank_raised_are_not_named(world):
    def program(rank):
        dist.barrier()
        try:
            assert rank != 1, "bad batch"
            dist.all_reduce(torch.ones(1))
        finally:
            dist.destroy_process_group()

    with pytest.raises(ActorError) as raised:
        world(2).run.call(program).get()
    assert sorted(raised.value.failures) == [0, 1]
    assert raised.value.ranks == [1]
    assert isinstance(raised.value.exception, AssertionError)


def test_a_rank_that_finishes_early_and_hangs_up_is_named_though_only_its_peers_fail(world):
    def program(rank):
        for _ in range(2 if rank == 2 else 3):
            dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()

    with pytest.raises(ActorError) as raised:
        world(3).run.call(program).get()
    assert raised.value.ranks == [2]
    assert "Rank 2 has not entered all_reduce #3" in told(raised.value)


def test_a_timeout_is_blamed_on_the_rank_that_never_came(world, tmp_path, monkeypatch):
    def program(rank):
        if rank != 1:
            dist.barrier(timeout=timedelta(seconds=0.5))

    monkeypatch.setenv("VICEROY_REPORT_DIR", str(tmp_path))
    with pytest.raises(ActorError) as raised:
        world(3).run.call(program).get()
    assert raised.value.ranks == [1]
    assert "Rank 1 has not entered barrier #1" in told(raised.value)
