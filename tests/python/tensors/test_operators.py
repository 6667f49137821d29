"""Ordinary torch code gives on a mesh what it gives in one process."""

import asyncio
import copy
import io
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import viceroy
from viceroy import inspect
from viceroy.actor import Actor, endpoint


def both(mesh, program):
    with torch.random.fork_rng():
        torch.manual_seed(7)
        expected = program()
    with mesh.activate():
        torch.manual_seed(7)
        result = program()
    torch.testing.assert_close(inspect(result), expected)
    return result


def views_and_writes():
    x = torch.randn(4, 6)
    row, columns = x[1], x[:, ::2]
    row.mul_(2)
    columns += 1
    x[torch.tensor([0, 3])] = 5
    x[x < 0] = 0
    return x, row, columns.t().reshape(-1), x[[1, 2]], x.view(torch.int32)[0]


def shapes_changed_in_place():
    x = torch.randn(2, 3)
    alias = x.detach()
    x.t_().unsqueeze_(0).add_(1)
    out = torch.empty(0)
    torch.add(alias, 1, out=out)
    other = torch.zeros(1).set_(out)
    other.mul_(2)
    return x, alias, out, other


def several_results():
    x = torch.randn(5, 4)
    return *x.max(1), *x.split(2), *x.sort(), torch.cat([x, x]), torch.linalg.inv(x[:4]), x.unbind()


def dtypes():
    x = torch.arange(6).view(2, 3)
    with torch.autocast("cpu"):
        low = torch.randn(3, 3) @ torch.randn(3, 3)
    return x / 2, x + 1, x + 1.0, x + True, x.half(), low, x > 2, torch.randn(2, dtype=torch.cfloat)


def conjugates():
    z = torch.randn(3, dtype=torch.cfloat, requires_grad=True)
    torch.fft.fft(z * z).abs().sum().backward()
    view = z.detach().conj()
    return z.grad, view[1:], view.imag, view.imag + 1, torch.view_as_real(view.resolve_conj())


def in_inference_mode():
    layer, x = nn.Linear(3, 2), torch.randn(4, 3)
    with torch.inference_mode():
        y = layer(x.reshape(2, 2, 3)).softmax(-1).to(torch.float64)
        y[0].zero_()
        return y, x.view(-1)


def gradients():
    x = torch.randn(4, 3, requires_grad=True)
    y = x * 2
    y[1:].mul_(x[:3])
    first, _ = y.split(2)
    (slope,) = torch.autograd.grad(first.sin().sum(), x, create_graph=True)
    slope.square().sum().backward()
    return slope.detach(), x.grad


def checkpointed_dropout():
    x = torch.randn(64, requires_grad=True)
    checkpoint(lambda x: F.dropout(x.sin()).square(), x, use_reentrant=False).sum().backward()
    return x.grad, torch.rand(3)


def modules_converted_and_copied():
    model = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3)).double()
    nn.init.trunc_normal_(model[0].weight, std=0.5, a=-0.4, b=0.4)
    twin = copy.deepcopy(model)
    model[0].weight.data.add_(1)
    model[0].bias.data = torch.ones(3, dtype=torch.float64)
    x = torch.randn(2, 3, dtype=torch.float64)
    assert all(isinstance(each, nn.Parameter) for each in twin.parameters())
    return model(x).detach(), twin(x).detach(), dict(model.state_dict())


def recurrent():
    lstm = nn.LSTM(3, 4)
    output, _ = lstm(torch.randn(5, 2, 3))
    output.sum().backward()
    return output.detach(), lstm.weight_hh_l0.grad


def double_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        return torch.ones(2), torch.randn(3), torch.arange(3) / 2
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "program",
    [
        views_and_writes,
        shapes_changed_in_place,
        several_results,
        dtypes,
        conjugates,
        in_inference_mode,
        gradients,
        checkpointed_dropout,
        modules_converted_and_copied,
        recurrent,
        double_by_default,
    ],
)
def test_same_as_in_one_process(mesh, program):
    both(mesh, program)


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.Sequential(nn.Embedding(10, 8), layer, nn.Flatten(), nn.Linear(40, 3))
    return model, torch.randint(10, (4, 5))


def convolutional():
    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(True), nn.MaxPool2d(2), nn.Flatten()
    images = torch.randn(4, 2, 4, 4).contiguous(memory_format=torch.channels_last)
    return nn.Sequential(*layers), images


@pytest.mark.parametrize(
    ("build", "optimizer", "options"),
    [
        (transformer, torch.optim.AdamW, {}),
        (convolutional, torch.optim.SGD, {"momentum": 0.9}),
        (convolutional, torch.optim.Adam, {"foreach": True}),
    ],
)
def test_training_matches_one_process(mesh, build, optimizer, options):
    def train():
        model, batch = build()
        steps = optimizer(model.parameters(), lr=0.01, **options)
        schedule = torch.optim.lr_scheduler.StepLR(steps, 1, 0.9)
        losses = []
        for _ in range(3):
            steps.zero_grad()
            losses.append(F.cross_entropy(model(batch), torch.tensor([0, 1, 2, 0])))
            losses[-1].backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            steps.step()
            schedule.step()
        return [each.detach() for each in losses], dict(model.state_dict())

    losses, _ = both(mesh, train)
    assert inspect(losses[-1]) < inspect(losses[0])


def test_each_rank_has_its_own_shard(mesh, shards):
    with mesh.activate():
        x = torch.ones(2) * mesh.rank_tensor(("hosts", "gpus"))
        noise = torch.rand(4)
        assert viceroy.get_active_mesh() == mesh == x.mesh
    assert isinstance(x, viceroy.Tensor) and repr(x).startswith("Tensor(float32[2] on shared")
    assert [each.tolist() for each in shards(x)] == [[rank] * 2 for rank in range(4)]
    assert inspect({"x": [x + 1], "n": 3}, hosts=1)["x"][0].tolist() == [3, 3]
    assert viceroy.fetch_shard(x, {"hosts": 1}, gpus=1).result().tolist() == [3, 3]
    assert [int(each) for each in shards(mesh.rank_tensors()["gpus"])] == [0, 1, 0, 1]
    assert noise.shape == (4,) and noise.device.type == "cpu"


def test_ranks_draw_their_own_numbers_until_seeded(spawn_procs, shards):
    with spawn_procs(2).activate():
        own = torch.rand(4)
        torch.manual_seed(1)
        alike = torch.rand(4)
    assert not torch.equal(*shards(own)) and torch.equal(*shards(alike))


def test_small_constants_can_be_read_until_ranks_may_differ(mesh):
    with mesh.activate():
        count = torch.tensor(0.0)
        count += 2
        rates = torch.linspace(0, 1, 3)
        assert count.item() == 2 and rates.tolist() == [0, 0.5, 1] and f"{count:.1f}" == "2.0"
        first = rates[0]
        rates[1:] += mesh.rank_tensor("gpus")
        norm = nn.BatchNorm1d(2)
        norm(torch.randn(3, 2))
        for changed in (first, norm.running_mean[0], torch.empty(())):
            with pytest.raises(RuntimeError, match="inspect"):
                changed.item()


def test_local_data_goes_when_asked(mesh):
    local = nn.Linear(2, 2)
    weights = copy.deepcopy(local.state_dict())
    scale = torch.tensor(2.0)
    with mesh.activate():
        model = nn.Linear(2, 2)
        model.load_state_dict(weights)
        y = model(viceroy.to_mesh(torch.eye(2), mesh)) * scale
    weights["weight"].zero_(), scale.zero_()
    torch.testing.assert_close(inspect(y), local(torch.eye(2)).detach() * 2)


class Source(Actor):
    @endpoint
    def get(self):
        return torch.ones(2)


def test_what_stays_local_in_an_active_mesh(mesh):
    source = mesh.slice(hosts=0, gpus=0).spawn("source", Source)
    data, file = torch.arange(4.0), io.BytesIO()
    torch.save(data, file)
    file.seek(0)
    with mesh.activate():
        local = [source.get.call_one().get(60), inspect(torch.ones(2)), data + 1, torch.load(file)]
        local += list(DataLoader(data, batch_size=2, shuffle=True))
        with viceroy.no_mesh.activate():
            local.append(torch.ones(2))
        assert isinstance(torch.ones(2), viceroy.Tensor)
    assert {type(each) for each in (*local, torch.ones(2))} == {torch.Tensor}


def test_activation_without_a_block(mesh):
    mesh.activate()
    x = torch.ones(2)
    viceroy.get_active_mesh().deactivate()
    assert isinstance(x, viceroy.Tensor) and type(torch.ones(2)) is torch.Tensor
    with pytest.raises(ValueError, match="no mesh is active"):
        viceroy.get_active_mesh()


def test_each_task_has_its_own_active_mesh(mesh):
    async def make(host, turns):
        with mesh.slice(hosts=host).activate():
            for _ in range(turns):
                await asyncio.sleep(0)
            made = torch.ones(1)
        return made.mesh, (await viceroy.fetch_shard(made)).item(), type(torch.ones(1))

    async def main():
        return await asyncio.gather(make(0, 1), make(1, 3))

    assert asyncio.run(main()) == [(mesh.slice(hosts=n), 1, torch.Tensor) for n in range(2)]


def test_show_prints_a_shard(mesh, capsys):
    viceroy.show(mesh.rank_tensor("gpus"), gpus=1)
    assert "tensor(1)" in capsys.readouterr().out


def test_importing_viceroy_leaves_torch_alone():
    code = "import sys, viceroy, viceroy.tensor; viceroy.actor, viceroy.Future; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "viceroy.tensor" in modules and "torch" not in modules


@pytest.mark.gpu
def test_on_gpus(spawn_gpu_procs, shards):
    procs, side = spawn_gpu_procs(2), viceroy.Stream("side")
    with procs.activate():
        model = nn.Linear(4, 4).cuda()
        model(torch.ones(4, device="cuda") * procs.rank_tensor("gpus")).sum().backward()
        gradient, borrow = side.borrow(model.weight.grad, mutable=True)
        with borrow, side.activate():
            gradient.reduce_("gpus", "avg")
        where = viceroy.remote(lambda tensor: tensor.device.index).call(model.weight).get(60)
    assert list(where.values()) == [0, 1 % torch.cuda.device_count()]
    assert torch.equal(inspect(model.weight.grad), torch.full((4, 4), 0.5))
