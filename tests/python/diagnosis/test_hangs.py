"""Each kind of hang, with real gloo: the first finding names the rank and its line."""

import os
import signal
import socket
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import faulty_jobs as jobs
from viceroy import debug
from viceroy._runtime.core import services, targets
from viceroy.actor import Actor, Channel, current_rank, endpoint, hosts_from_config
from viceroy.spmd import setup_torch_elastic_env

pytestmark = pytest.mark.also_on_fake_gpu

MISSING, MISMATCH = "missing_from_collective", "collective_mismatch"
HANGS = {
    jobs.fewer_batches: (MISSING, [2], "idle, having returned from run", ".backward()`", "against"),
    jobs.fewer_batches_then_a_barrier: (MISSING, [1], "left the loop", "after 3 collectives"),
    jobs.barrier_on_rank_zero: (
        *(MISSING, [0], "Only rank 0 entered barrier #2", "`if rank == 0`"),
        "ranks 1-3 are idle",
    ),
    jobs.save_on_rank_zero_within_the_loop: (
        *(MISSING, [0], "`dist.barrier()`", "`if rank == 0 and step == 1`"),
        "ranks 1-3 called all_reduce",
    ),
    jobs.evaluation_through_ddp: (MISMATCH, [0], "`model(torch.zeros(2, 4))`"),
    jobs.swallowed_exception: (MISSING, [3], "caught ValueError: corrupt sample", "`raise Value"),
    jobs.skipped_submodule: (MISMATCH, [2], "module layers.2", "module layers.1", "layer(x)"),
    jobs.different_operations: (
        *(MISMATCH, [2], "rank 2 called broadcast of float32[4] with root rank 0"),
        "`dist.all_reduce(torch.ones(4))`",
    ),
    jobs.different_group_lists: (MISMATCH, [3], "rank 3 gave [0, 1, 3]", "0-2 gave [0, 1, 2]"),
    jobs.hang_in_a_subgroup: (MISSING, [3], "group of ranks 2,3", "group=pairs"),
    jobs.both_receive_first: (
        *("call_cycle", [0, 1], "rank 0 waits for rank 1 in recv", "rank 1 waits for rank 0"),
        "`dist.recv(",
    ),
    jobs.spin_in_c: ("stuck", [1], "holding the GIL", "in native pthread_spin_lock"),
    jobs.wait_on_a_lock: ("stuck", [2], "waiting for a lock", "`lock.acquire()`", "[native]"),
    jobs.blocked_loader: ("stuck", [1], "DataLoader worker", "Samples.__getitem__", "os.read("),
    jobs.poll_for_a_file: ("stuck", [], "Ranks 0-3", "polling", "faulty_jobs.py:"),
    jobs.long_preparation: ("straggler", [0], "making progress", "times out in 30 min"),
    jobs.stopped_by_a_signal: ("frozen", [1], "SIGCONT", "Ranks 0,2,3 have waited"),
}


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr("viceroy.diagnosis._examine.PATIENCE", 0.6)


@pytest.mark.parametrize("program", HANGS, ids=lambda program: program.__name__)
def test_names_the_culprit_of(world, expect, program):
    ranks = world()
    ranks.run.call(program)
    culprits = HANGS[program][1]
    expect(ranks, *HANGS[program], victims=[rank for rank in range(4) if rank not in culprits])


def test_with_two_ranks_both_sides_are_described(world, expect):
    def program(rank):
        jobs.different_operations(rank * 2)

    ranks = world(2)
    ranks.run.call(program)
    expect(ranks, MISMATCH, [0, 1], "rank 0 called all_reduce", "rank 1 called broadcast")


@pytest.mark.also_on_fake_gpu(in_ci=True)
def test_with_two_ranks_the_source_can_single_one_out(world, expect):
    ranks = world(2)
    ranks.run.call(jobs.barrier_on_rank_zero)
    expect(ranks, MISSING, [0], "Only rank 0 entered", "rank 1 is idle")


def test_a_chain_of_groups_is_followed_out_of_the_slice_that_was_asked_about(world, expect):
    def program(rank):
        pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])]
        if rank == 2:
            time.sleep(600)
        dist.all_reduce(torch.ones(1), group=pairs[rank // 2])
        dist.barrier()

    ranks = world()
    ranks.run.call(program)
    first_only = ranks.slice(**dict.fromkeys(ranks.sizes, 0))
    expect(first_only, MISSING, [2], "asleep", "group of ranks 2,3", victims=[0, 1, 3])


def test_a_rank_that_is_stopped_during_the_watch_is_frozen(world, expect, monkeypatch):
    examine = sys.modules["viceroy.diagnosis._examine"]
    ranks = world(2)
    ranks.run.call(lambda rank: time.sleep(600) if rank else dist.barrier())
    expect(ranks, MISSING, [1])
    (host,) = services.ask_agents(targets.resolve(ranks)[0], "procs", {})
    watch = examine._watch

    def stop_and_watch(*arguments):
        os.kill(host.value[1]["pid"], signal.SIGSTOP)
        return watch(*arguments)

    monkeypatch.setattr(examine, "_watch", stop_and_watch)
    first = debug.diagnose(ranks).findings[0]
    assert (first.kind, first.ranks) == ("frozen", [1])


def test_a_rank_that_waits_on_a_channel_is_not_making_progress(world, expect, monkeypatch):
    def program(rank):
        _, receiver = Channel.open()
        if rank == 1:
            receiver.recv().get()
        dist.barrier()

    monkeypatch.setattr("viceroy.diagnosis._examine.PATIENCE", 1.5)  # The wait wakes each second.
    ranks = world(2)
    ranks.run.call(program)
    expect(ranks, "stuck", [1], "blocked", "`receiver.recv().get()`")


def test_a_rank_that_waits_for_inductors_compiler_is_making_progress(world, expect, tmp_path):
    def program(rank):
        if rank == 1:
            from torch._inductor.cpp_builder import run_compile_cmd

            run_compile_cmd(f"sh -c 'echo > {begun}; exec sleep 600'", ".")
        dist.barrier()

    os.mkfifo(begun := tmp_path / "begun")
    ranks = world(2)
    ranks.run.call(program)
    begun.read_text()
    expect(ranks, "straggler", [1], "making progress", "run_compile_cmd(")


def test_one_rank_prints_a_dtensor(world, expect):
    def program(rank):
        from torch.distributed.tensor import DTensor, Shard, init_device_mesh

        weight = DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (3,)), [Shard(0)])
        weight.full_tensor()
        if rank == 1:
            print(weight.full_tensor())

    ranks = world(3)
    ranks.run.call(program)
    expect(ranks, MISSING, [1], "Only rank 1 entered all_gather", "`print(weight.full_tensor())`")


def test_ranks_that_meet_at_different_ports(world, expect):
    def program(rank):
        if rank == 2:
            os.environ["MASTER_PORT"] = str(port)
        dist.init_process_group("gloo")

    ranks = world(join=False)
    with socket.socket() as unused:
        unused.bind(("", 0))
        port = unused.getsockname()[1]
        ranks.run.call(program)
        expect(ranks, MISMATCH, [2], "init_process_group", f":{port} and world_size=4")


def test_a_rank_that_never_joins(world, expect):
    ranks = world(3, join=False)
    ranks.run.call(lambda rank: rank == 1 or dist.init_process_group("gloo"))
    expect(ranks, MISSING, [1], "has not entered init_process_group")


class Caller(Actor):
    @endpoint
    def ask(self, other, back):
        return other.ask.call_one(back, other).get()


@pytest.mark.not_on_fake_gpu("it has no tensors")
def test_actors_that_call_each_other(spawn_procs, expect):
    callers = spawn_procs({"gpus": 3}).spawn("callers", Caller)
    callers.slice(gpus=0).ask.call_one(callers.slice(gpus=2), callers.slice(gpus=0))
    expect(
        callers,
        *("call_cycle", [0, 2], "rank 0 of callers waits for rank 2 of callers in a call of ask"),
        "`return other.ask.call_one(",
    )


class Sender(Actor):
    @endpoint
    def join(self):
        dist.init_process_group("gloo")
        port, self.receiver = Channel.open()
        return port

    @endpoint
    def take(self, padding):
        pass

    @endpoint
    def step(self, send):
        for _ in range(100 * current_rank().rank):
            send(bytes(1 << 20))
        dist.barrier()


@pytest.mark.parametrize("to_port", [False, True])
def test_a_send_that_waits_for_a_rank_in_a_collective(spawn_procs, expect, to_port):
    procs = spawn_procs(2)
    setup_torch_elastic_env(procs)
    senders = procs.spawn("senders", Sender)
    port, first = senders.join.call().get().get(0), senders.slice(gpus=0)
    senders.step.call(port.send if to_port else lambda data: first.take.broadcast(data))
    expect(
        senders,
        *("call_cycle", [0, 1], "rank 0 of senders waits for rank 1 of senders in barrier"),
        "rank 1 of senders waits for rank 0 of senders in a send to a full queue",
    )


class SlowToStart(Actor):
    def __init__(self):
        if current_rank().rank == 1:
            threading.Event().wait()


@pytest.mark.not_on_fake_gpu("it has no tensors")
def test_an_actor_whose_constructor_blocks(spawn_procs, expect):
    actors = spawn_procs(3).spawn("starters", SlowToStart)
    expect(actors, "stuck", [1], "has not started", "`threading.Event().wait()`")


@pytest.mark.not_on_fake_gpu("it has no tensors")
def test_an_actor_whose_import_blocks(spawn_procs, expect, tmp_path, monkeypatch):
    (tmp_path / "slow_import.py").write_text(
        "import os, time\n"
        "from viceroy.actor import Actor, current_rank\n"
        f"if os.getpid() != {os.getpid()} and current_rank().rank == 0:\n"
        "    time.sleep(600)\n"
        "class Importer(Actor): pass\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    from slow_import import Importer

    actors = spawn_procs(2).spawn("importers", Importer)
    expect(actors, "stuck", [0], "has not started", "slow_import.py:4")


def test_a_rank_left_at_a_breakpoint(world, expect):
    def program(rank):
        if rank == 1:
            breakpoint()
        dist.barrier()

    ranks = world(2)
    pending = ranks.run.call(program)
    stopped = debug.wait(count=1, timeout=60)
    expect(ranks, "paused", [1], "test_hangs.py:", "viceroy attach ranks 1", "Rank 0 has waited")
    stopped.resume()
    pending.get()


class Family(Actor):
    @endpoint
    def parent(self):
        return os.getppid()


def test_a_host_that_is_cut_off(spawn_procs, world, expect):
    procs = spawn_procs(1, on=hosts_from_config("hosts"))
    ranks = world(procs=procs)
    agents = procs.spawn("families", Family).parent.call().get()
    agent = list(agents.values())[1]
    os.kill(agent, signal.SIGSTOP)
    try:
        ranks.slice(hosts=0).run.call(lambda rank: dist.barrier())
        expect(ranks, "unreachable", [1], "cannot be reached", "Rank 0 has waited")
    finally:
        os.kill(agent, signal.SIGCONT)


@pytest.mark.not_on_fake_gpu("it is there already")
@pytest.mark.parametrize("name", ["skip_a_barrier", "skip_the_first_collective", "skip_a_batch"])
def test_under_nccl_the_rank_that_stays_away_is_named(on_fake_gpu, world, expect, name):
    def program(rank):
        assert dist.get_backend() == "nccl"
        if name != "skip_the_first_collective":
            dist.barrier()
        if rank == 1:
            threading.Event().wait()
        if name == "skip_a_barrier":
            dist.barrier()
        if name == "skip_the_first_collective":
            dist.all_reduce(torch.ones(4, device="cuda"))
        got = torch.zeros(4, device="cuda")
        dist.batch_isend_irecv([dist.P2POp(dist.irecv, got, 1)])[0].wait()
        got.tolist()

    ranks = world(2)
    ranks.run.call(program)
    operation = {"skip_a_barrier": "barrier #2", "skip_a_batch": "recv"}.get(name, "all_reduce #1")
    expect(ranks, "stuck", [1], operation, victims=[0])
