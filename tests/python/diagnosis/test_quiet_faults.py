"""Faults that hang nothing, and jobs that have no fault."""

import math
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join

import faulty_jobs as jobs
from viceroy import debug

pytestmark = [pytest.mark.alone, pytest.mark.also_on_fake_gpu]

QUIET = {
    jobs.different_dtypes: ("collective_mismatch", [3], "int32[4]", "float32[4]"),
    jobs.swapped_reductions: (
        *("collective_mismatch", [1], "collective #1", "`dist.all_reduce(accuracy)`"),
        "`dist.all_reduce(loss)`",
    ),
    jobs.one_slow_rank: ("straggler", [2], "ms a step", "%", "`time.sleep(0.03)`"),
    jobs.wandering_pause: ("straggler", [], "a different rank", "That cost", "garbage collection"),
    jobs.zero_over_zero: ("non_finite", [3], "NaN", "step = 5", "5 optimizer steps", "backward"),
}


@pytest.mark.parametrize("program", QUIET, ids=lambda program: program.__name__)
def test_names_the_culprit_of(world, expect, program):
    ranks = world()
    ranks.run.call(program).get()
    expect(ranks, *QUIET[program])


def test_a_nan_in_a_subclass_of_tensor_is_found(world, expect):
    def program(rank):
        loss = torch.zeros(1) / (1 - rank)
        dist.all_reduce(loss.as_subclass(type("Tagged", (torch.Tensor,), {})))

    ranks = world(2)
    ranks.run.call(program).get()
    expect(ranks, "non_finite", [1], "NaN")


def test_replicas_are_compared_on_request(world, expect):
    ranks = world()
    ranks.run.call(jobs.drifting_replicas).get()
    assert debug.diagnose(ranks).findings == []
    expect(ranks, "replicas_differ", [1], "module.1.weight is the first", replicas="self.model")
    with pytest.raises(ValueError, match="no attribute 'modle'"):
        debug.diagnose(ranks, replicas="self.modle")


def test_replicas_that_are_training_are_compared_at_the_same_step(world):
    def program(rank):
        model = jobs.small_ddp_model()
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        dist.send(torch.ones(1), 1) if rank == 0 else dist.recv(torch.ones(1), 0)
        while True:
            model(torch.randn(2, 4)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            time.sleep(0.02)

    ranks = world(2)
    ranks.run.call(program)
    while "recv" not in [event["name"] for event in debug.timeline(ranks).events]:
        time.sleep(0.1)
    assert debug.diagnose(ranks, replicas="model").findings == []


def idle(rank):
    pass


def evenly_slow(rank):
    for _ in range(6):
        time.sleep(0.1)
        dist.all_reduce(torch.ones(4))


def broadcast_in_two_arms(rank):
    for source in (0, 1, 0):
        if rank == source:
            dist.broadcast(torch.ones(4), source)
        else:
            dist.broadcast(torch.empty(4), source)


def main_process_first(rank):
    if rank != 0:
        dist.barrier()
    if rank == 0:
        dist.barrier()


def own_subgroups(rank):
    group = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]
    for _ in range(2 + 3 * (rank // 2)):
        dist.all_reduce(torch.ones(1 + rank // 2), group=group)
    dist.barrier()


def pipeline(rank):
    def first_stage():
        dist.send(torch.ones(4), 1)
        dist.all_reduce(torch.ones(1))

    def later_stage():
        dist.recv(activations := torch.empty(4), rank - 1)
        time.sleep(0.01 * rank)
        if rank < 3:
            dist.send(activations, rank + 1)
        dist.all_reduce(torch.ones(1))

    for _ in range(6):
        later_stage() if rank else first_stage()


def uneven_inputs_under_join(rank):
    model = jobs.small_ddp_model()
    with Join([model]):
        for _ in range(2 + rank):
            model(torch.randn(2, 4)).sum().backward()


def infinity_as_a_minimum(rank):
    dist.all_reduce(torch.tensor(math.inf if rank else 1.0), dist.ReduceOp.MIN)


def overflow_under_a_loss_scaler(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    scaler = torch.amp.GradScaler("cpu", init_scale=1e38)
    scaler.scale(model(torch.full((2, 4), 1e3)).sum()).backward()


def arguments_that_the_backend_refuses(rank):
    if rank == 1:
        with pytest.raises(RuntimeError):
            dist.all_gather([torch.ones(1)], torch.ones(1))
    dist.barrier()


def test_correct_programs_give_no_finding(world):
    ranks = world()
    for program in (
        *(idle, evenly_slow, broadcast_in_two_arms, main_process_first, own_subgroups, pipeline),
        *(uneven_inputs_under_join, infinity_as_a_minimum, arguments_that_the_backend_refuses),
        overflow_under_a_loss_scaler,
    ):
        ranks.run.call(program).get()
        assert debug.diagnose(ranks).findings == [], program.__name__
        ranks.run.call(lambda rank: dist.barrier() or dist.destroy_process_group()).get()
        ranks.join.call().get()


def busy_training(rank):
    model = jobs.small_ddp_model()
    while True:
        model(torch.randn(2, 4)).sum().backward()


def one_long_step(rank):
    time.sleep(600)
    dist.barrier()


@pytest.mark.parametrize("program", [busy_training, one_long_step])
def test_a_job_at_work_gives_no_finding(world, program):
    ranks = world(2)
    ranks.run.call(program)
    assert debug.diagnose(ranks).findings == []
