"""Setting up torch.distributed by a mesh's names, and debugging a model that is split over it."""

import datetime
import functools
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import language_models as models
import viceroy.replay
from viceroy import debug, spmd
from viceroy._replay import settings
from viceroy._replay.format import records
from viceroy._replay.format.tape import Tape
from viceroy.actor import Actor, ActorError, current_rank, endpoint


class Runner(Actor):
    @endpoint
    def run(self, function, *args):
        return function(*args)


def on(procs, function, *args):
    return list(procs.spawn("runners", Runner).run.call(function, *args).get(120).values())


def place_in(mesh):
    assert isinstance(mesh, DeviceMesh) and mesh is spmd.device_mesh()
    dist.all_reduce(total := torch.tensor(dist.get_rank()), group=mesh.get_group(0))
    assert dict(zip(mesh.mesh_dim_names, mesh.get_coordinate(), strict=True)) == {**current_rank()}
    return total.item(), int(os.environ["LOCAL_RANK"])


def test_an_actor_gets_a_device_mesh_with_its_meshs_dimensions(spawn_procs):
    procs = spawn_procs({"rows": 2, "columns": 2})
    assert on(procs, lambda: place_in(spmd.device_mesh())) == [(2, 0), (4, 1), (2, 2), (4, 3)]


def test_the_controllers_mesh_arrives_as_each_ranks_own(spawn_procs):
    procs = spawn_procs(4)
    halves = [procs.slice(gpus=slice(at, at + 2)).rename(gpus="dp") for at in (0, 2)]
    meshes = [spmd.device_mesh(half) for half in halves]
    assert (meshes[0].mesh_dim_names, meshes[0].shape) == (("dp",), (2,))
    assert on(halves[1], place_in, meshes[1]) == [(1, 2), (1, 3)]
    assert on(halves[0], lambda other: other, meshes[1]) == [meshes[1]] * 2
    with pytest.raises(ActorError, match="already rank . of 2 in torch.distributed"):
        spmd.device_mesh(procs)


def test_a_rank_that_never_comes_ends_the_wait(spawn_procs):
    runners = spawn_procs({"dp": 2}).spawn("runners", Runner)
    brief = datetime.timedelta(seconds=1)
    with pytest.raises(ActorError, match="Timed out after 1 seconds waiting for the other ranks"):
        runners.slice(dp=1).run.call_one(lambda: spmd.device_mesh(timeout=brief)).get(120)


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (spmd.device_mesh, r"device_mesh\(procs\)"),
        (lambda: spmd.device_mesh({"dp": 2}), "what spawn_procs returned"),
        (lambda: spmd.device_mesh(device_type="tpu"), '"cpu" or "cuda"'),
        (lambda: spmd.device_mesh(timeout=5), "timedelta"),
        (lambda: spmd.parallelize(models.GPT(), {"dp": 2}), "call it in an actor"),
        (lambda: spmd.forward_backward(models.GPT(), print), "that parallelize has returned"),
    ],
)
def test_a_wrong_call_says_what_to_do(call, advice):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=advice):
        call()


class Trainer(Actor):
    def __init__(self, device_type):
        torch.set_num_threads(1)
        mesh = spmd.device_mesh(device_type=device_type)
        self.model = spmd.parallelize(models.GPT(layers=2, dropout=0.1), mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    @endpoint
    def train(self, steps, failing=None):
        loss_of = functools.partial(models.loss_of, self.model)
        for step in range(steps):
            loss = spmd.forward_backward(self.model, loss_of, models.batch(step), microbatches=2)
            self.optimizer.step()
            self.optimizer.zero_grad()
        if current_rank().rank == failing:
            raise ValueError(loss.item().hex())
        return loss.item()


def test_a_split_model_stops_at_a_breakpoint_and_replays_from_a_checkpoint(
    spawn_procs, monkeypatch, tmp_path
):
    monkeypatch.setattr(settings, "_configured", None)
    viceroy.replay.configure(directory=tmp_path, budget="1MiB", time_budget=1)
    trainers = spawn_procs({"pp": 2, "tp": 2}).spawn("trainers", Trainer, "cpu")
    trainers.train.call(1).get(120)
    with debug.break_at(trainers.slice(pp=1), "FusedAttention.forward"):
        running = trainers.train.call(16, failing=3)
        stopped = debug.wait(count=2, timeout=120)
    assert stopped.eval("self.n_head") == dict.fromkeys([2, 3], models.HEADS // 2)
    stopped.resume()

    error = running.exception(200)
    assert any(kind == records.GAP for kind, _ in Tape(error.trace))
    result = viceroy.replay.run(error.trace)
    assert (result.outcome, str(result.error)) == ("reproduced", str(error.exception)), str(result)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["dp", "tp", "pp"])
def test_a_split_model_trains_on_gpus(spawn_gpu_procs, name):
    trainers = spawn_gpu_procs({name: 2}).spawn("trainers", Trainer, "cuda")
    first, later = (trainers.train.call(steps).get(120).item(**{name: 0}) for steps in (1, 30))
    assert later < first
