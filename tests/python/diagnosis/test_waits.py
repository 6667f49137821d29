"""Waits for threads, children, stores, groups that do not form and exits, with real gloo."""

import concurrent.futures
import json
import queue
import subprocess
import sys
import threading
import time

import cloudpickle
import pytest
import torch
import torch.distributed as dist
from torch import nn

from daemons import TIMEOUT, VICEROY, until
from viceroy import debug
from viceroy.actor import ActorError
from watched_job import Jobs

cloudpickle.register_pickle_by_value(sys.modules[__name__])

pytestmark = pytest.mark.also_on_fake_gpu

MISSING, MISMATCH = "missing_from_collective", "collective_mismatch"


def two_groups_in_another_order(rank):
    groups = [dist.new_group([0, 1, 2]), dist.new_group([0, 1, 2, 3])]
    for group in groups[1:] if rank == 3 else groups[:: -1 if rank == 1 else 1]:
        dist.all_reduce(torch.ones(1), group=group)


def two_threads_in_one_group(rank):
    def save():
        dist.broadcast(torch.ones(4), 0)

    dist.barrier()
    saver = threading.Thread(target=save, name="saver")
    if rank == 2:  # Its trainer wins the race.
        dist.all_reduce(torch.ones(4))
    saver.start()
    saver.join()


def fewer_elements_than_expected(rank):
    sent = [2, 2, 1 if rank == 0 else 2]
    dist.all_to_all_single(torch.empty(6), torch.ones(sum(sent)), [2, 2, 2], sent)


def a_shorter_send(rank):
    for step in range(5):
        if rank == 1:
            dist.send(torch.ones(3 if step == 3 else 4 + step), 2)
        if rank == 2:
            dist.recv(torch.empty(4 + step), 1)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.extra = nn.Linear(4, 4), nn.Linear(4, 4, bias=False)

    def forward(self, x, plain):
        return self.body(x) if plain else self.extra(self.body(x))


def a_parameter_without_a_gradient(rank, steps=3):
    model = nn.parallel.DistributedDataParallel(TwoHeads())
    for step in range(steps):
        model(torch.ones(2, 4), (rank, step) == (1, 2)).sum().backward()


def a_key_that_nobody_sets(rank):
    store = dist.distributed_c10d._get_default_store()
    if rank == 1:
        store.get("ready")
    dist.barrier()


def a_key_from_a_rank_that_is_stuck(rank):
    store = dist.distributed_c10d._get_default_store()
    if rank == 2:
        threading.Event().wait()
    store.wait(["ready"])


def a_thread_that_waits_for_a_child(rank):
    if rank == 0:
        uploader = threading.Thread(target=lambda: subprocess.run(["sleep", "600"]), name="upload")
        uploader.start()
        uploader.join()
    dist.barrier()


def a_future_that_waits_for_another_rank(rank):
    pair, other_pair = dist.new_group([0, 1]), dist.new_group([0, 2])
    if rank == 0:
        concurrent.futures.ThreadPoolExecutor().submit(dist.barrier, pair).result()
    if rank == 1:
        time.sleep(600)
    dist.barrier(other_pair)


def a_producer_that_died(rank):
    def produce():
        batches.put(1 / (rank - 1))

    batches = queue.Queue()
    threading.Thread(target=produce, name="prefetch").start()
    batches.get()
    dist.barrier()


def a_batch_that_one_rank_skips(rank):
    for step in range(4):
        loss = torch.tensor(float((rank, step) != (2, 1)))
        if not loss:
            continue
        dist.all_reduce(loss)


def groups_of_one_list_with_two_names(rank):
    dist.new_group([0, 2], use_local_synchronization=True)
    dist.new_group([0, 1, 2], use_local_synchronization=True)


FAULTS = {
    two_threads_in_one_group: (
        *(MISMATCH, [2], "` of rank 2 called all_reduce"),
        *("thread `saver` of ranks 0,1 called broadcast", "`dist.broadcast(", "group of its own"),
    ),
    fewer_elements_than_expected: (MISMATCH, [0, 2], "sent 1 element to rank 2", "expected 2"),
    a_shorter_send: (MISMATCH, [1, 2], "send #4", "sent 3 elements", "expected 7", "no error"),
    a_parameter_without_a_gradient: (MISSING, [1], "no gradient to `extra.weight`", "find_unused"),
    a_key_that_nobody_sets: ("stuck", [1], "key of a store", "`store.get(", "No rank is at work"),
    a_key_from_a_rank_that_is_stuck: ("stuck", [2], "Ranks 0,1 have waited", "`store.wait("),
    a_thread_that_waits_for_a_child: (
        *("stuck", [0], "`uploader.join()`) for its thread `upload`"),
        *("its child process `sleep`", "To recover", "stop()"),
    ),
    a_future_that_waits_for_another_rank: (MISSING, [1], "asleep", "on thread `ThreadPoolExecutor"),
    a_producer_that_died: ("stuck", [1], "`batches.get()`", "`prefetch` ended with ZeroDivision"),
    a_batch_that_one_rank_skips: (MISSING, [2], "(`continue`), under `if not loss`"),
    groups_of_one_list_with_two_names: (MISMATCH, [1], "new_group([0, 1, 2])", "another name"),
}
IN_CI = list(FAULTS)[:4] + [a_thread_that_waits_for_a_child, a_batch_that_one_rank_skips]


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr("viceroy.diagnosis._examine.PATIENCE", 0.6)


@pytest.fixture
def settles_on():
    """Ranks that are still on their way can look like another fault, so only the end counts."""

    def check(mesh, kind, ranks, *phrases):
        deadline = time.monotonic() + 60
        while True:
            report = debug.diagnose(mesh)
            told = [(each.kind, each.ranks) for each in report.findings] == [(kind, ranks)]
            if told and all(phrase in str(report) for phrase in phrases):
                return
            assert time.monotonic() < deadline, f"wanted {kind} {ranks} {phrases}:\n{report}"

    return check


@pytest.mark.parametrize(
    "program",
    [
        each if each in IN_CI else pytest.param(each, marks=pytest.mark.exhaustive)
        for each in FAULTS
    ],
    ids=lambda program: program.__name__,
)
def test_names_the_culprit_of(world, settles_on, program):
    ranks = world(3)
    ranks.run.call(program)
    settles_on(ranks, *FAULTS[program])


@pytest.mark.exhaustive
def test_of_two_orders_the_minoritys_is_wrong_whoever_merely_waits(world, settles_on):
    ranks = world(4)
    ranks.run.call(two_groups_in_another_order)
    settles_on(ranks, "call_cycle", [1], "another order", "same order")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (lambda rank: (rank, 4), (MISSING, [], "world_size=4", "only ranks 0-2", "rank 3 has not")),
        (lambda rank: (min(rank, 1), 3), (MISMATCH, [1, 2], "each gave rank=1", "none as rank 2")),
        (lambda rank: (rank + 1, 3), (MISMATCH, [2], "gave rank=3", "none as rank 0")),
        (lambda rank: (rank, 3 + (rank == 2)), (MISMATCH, [2], "world_size=4", "world_size=3")),
    ],
    ids=["never started", "taken twice", "counted from 1", "another size"],
)
def test_a_world_that_never_forms(world, settles_on, arguments, expected):
    def program(rank):
        number, size = arguments(rank)
        dist.init_process_group("gloo", rank=number, world_size=size)

    ranks = world(3, join=False)
    ranks.run.call(program)
    settles_on(ranks, *expected, "dist.init_process_group(")


def test_the_error_of_a_rank_says_where_its_peers_were(world):
    def program(rank):
        pair = dist.new_group([0, 1])
        dist.barrier()
        if rank == 2:
            time.sleep(600)
        assert rank != 0, "bad batch"
        dist.barrier(pair)

    with pytest.raises(ActorError) as raised:
        world(3).run.call(program).get()
    notes = "\n".join(raised.value.__notes__)
    assert "It left rank 1 waiting" in notes
    assert "rank 2 was at " in notes and "`time.sleep(600)`" in notes


@pytest.mark.exhaustive
def test_a_job_in_which_nothing_moves_is_told_where_everyone_is(world, settles_on):
    ranks = world(2)
    ranks.run.call(lambda rank: time.sleep(600))
    report = until(lambda: (each := debug.diagnose(ranks)).notes and each)
    assert report.findings == [] and "ranks 0,1 are asleep at" in report.notes[0]
    settles_on(ranks, "stuck", [], "No rank moved", "ranks 0,1 are asleep")


ENDLESS = """\
import atexit, multiprocessing, queue, threading, time
import torch, torch.distributed as dist

def write():
    queue.Queue().get()

def beat():
    while True:
        time.sleep(0.1); str(1)

dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 0:
    {}
"""
EXITS = {
    "threading.Thread(target=write, name='log').start()": "`log`, which is not a daemon, and is "
    "blocked at train.py:5",
    "threading.Thread(target=beat, name='beat').start()": "train.py:9",
    "multiprocessing.get_context('fork').Process(target=write).start()": "child process",
    "atexit.register(write)": "blocked at train.py:5",
}


@pytest.mark.parametrize(
    "cause",
    [pytest.param(e, marks=[pytest.mark.exhaustive] * bool(n)) for n, e in enumerate(EXITS)],
    ids=["thread", "heartbeat", "child", "handler"],
)
def test_a_script_that_never_exits_is_told_why_and_so_is_its_history(tmp_path, cause):
    with Jobs(tmp_path / "job") as jobs:
        (jobs.folder / "train.py").write_text(ENDLESS.format(cause))
        jobs.environment["VICEROY_HISTORY_DIR"] = str(tmp_path / "history")
        stall = {"VICEROY_STALL_SECONDS": "2"}
        job = jobs.start(*VICEROY, "run", "--nproc-per-node=2", "train.py", env=stall)
        until(lambda: "[stuck] Rank 0 has not exited" in job.errors(), "the finding")
        assert EXITS[cause] in job.errors() and "To recover" in job.errors()
        job.terminate()
        job.wait(TIMEOUT)
        saved = jobs.viceroy("diagnose", "--json", "--from", "last")
        first = json.JSONDecoder().raw_decode(saved)[0]["findings"][0]
        assert (first["kind"], first["ranks"]) == ("stuck", [0]) and EXITS[cause] in first[
            "message"
        ]
