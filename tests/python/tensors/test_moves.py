from unittest import mock

import pytest
import torch
from torch import nn

import viceroy
from viceroy import inspect
from viceroy.tensor import _client

ROWS = [torch.arange(6.0).view(2, 3) + 10 * rank for rank in range(4)]


@pytest.fixture
def x(mesh):
    with mesh.activate():
        return torch.arange(6.0).view(2, 3) + 10 * mesh.rank_tensor(("hosts", "gpus"))


COMBINE = {
    "sum": lambda both: both.sum(0),
    "avg": lambda both: both.mean(0),
    "product": lambda both: both.prod(0),
    "min": lambda both: both.amin(0),
    "max": lambda both: both.amax(0),
    "stack": lambda both: both,
}


def reduced(rows, dim, reduction, scatter):
    """What each rank should get."""
    for rank in range(4):
        peers = sorted([rank, rank ^ (1 if dim == "gpus" else 2)])
        both = torch.stack([rows[peer] for peer in peers])
        yield COMBINE[reduction](both[:, peers.index(rank)] if scatter else both)


@pytest.mark.parametrize("scatter", [False, True])
@pytest.mark.parametrize("dim", ["hosts", "gpus"])
@pytest.mark.parametrize("reduction", COMBINE)
def test_reduce(x, shards, reduction, dim, scatter):
    expected = list(reduced(ROWS, dim, reduction, scatter))
    torch.testing.assert_close(shards(x.reduce(dim, reduction, scatter)), expected)
    torch.testing.assert_close(shards(x), ROWS)


@pytest.mark.parametrize("rows", [2, 100_000])
def test_sums_of_several_tensors_small_and_large(x, rows):
    tensors = [x.repeat(rows, 1).t(), x[0].clone()]
    expected = [(ROWS[0] + 5).repeat(rows, 1).t(), ROWS[0][0] + 5]
    torch.testing.assert_close(inspect(viceroy.reduce(tensors, "gpus", "avg")), expected)
    torch.testing.assert_close(inspect(viceroy.reduce_(tensors, "gpus", "avg")), expected)


def test_reduce_in_place_reaches_views(x, shards):
    column, flags = x[:, 1], x > 15
    bits = 1 << x.mesh.rank("hosts")
    viceroy.reduce_({"column": column}, ("hosts", "gpus"))
    assert inspect(x).tolist() == [[0, 64, 2], [3, 76, 5]]
    assert inspect(bits.reduce_("hosts", "bor")) == 3
    flags.reduce_("hosts", "stack", scatter=True)
    assert inspect(flags).tolist() == [[False] * 3, [True] * 3]


def test_reduce_over_several_dimensions_and_to_one_rank(mesh, x):
    assert torch.equal(inspect(x.reduce(("hosts", "gpus"), "stack")), torch.stack(ROWS))
    turned = x.reduce(("gpus", "hosts"), "stack")
    assert torch.equal(inspect(turned), torch.stack(ROWS)[[0, 2, 1, 3]])
    gathered = x.reduce("gpus", "stack", mesh=mesh.slice(gpus=1))
    assert gathered.mesh.sizes == {"hosts": 2}
    assert torch.equal(inspect(gathered, hosts=1), torch.stack(ROWS[2:]))
    assert torch.equal(inspect(x.reduce((), out=torch.empty_like(x))), sum(ROWS))
    assert inspect(x[:0].reduce("gpus", "stack")).shape == (2, 0, 3)


@pytest.mark.parametrize("scatter", [False, True])
@pytest.mark.parametrize("reduction", ["sum", "avg", "stack"])
def test_gradient_of_reduce(x, shards, reduction, scatter):
    rows = [each.clone().requires_grad_() for each in ROWS]
    results = reduced(rows, "gpus", reduction, scatter)
    sum(each.square().sum() * rank for rank, each in enumerate(results)).backward()
    x.requires_grad_()
    (x.reduce("gpus", reduction, scatter).square().sum() * x.mesh.process_idx()).backward()
    torch.testing.assert_close(shards(x.grad), [each.grad for each in rows])


def test_to_mesh(mesh, x, shards):
    spread = x.slice_mesh(gpus=1).to_mesh(mesh)
    torch.testing.assert_close(shards(spread), [ROWS[rank] for rank in (1, 1, 3, 3)])
    turned = mesh.rename(hosts="gpus", gpus="hosts")
    torch.testing.assert_close(shards(x.to_mesh(turned)), [ROWS[rank] for rank in (0, 2, 1, 3)])
    flat = mesh.flatten("all")
    parts = viceroy.slice_mesh({"t": x.to_mesh(flat).t()}, all=slice(0, 3))
    shifted = viceroy.to_mesh(parts, flat.slice(all=slice(1, 4)))["t"]
    torch.testing.assert_close(shards(shifted), [each.t() for each in ROWS[:3]])
    x.to_mesh(mesh).zero_()
    torch.testing.assert_close(shards(x), ROWS)


def test_to_another_proc_mesh(x, shards, spawn_procs):
    other = spawn_procs(2)
    there = x.slice_mesh(hosts=1).to_mesh(other) + 1
    torch.testing.assert_close(shards(there), [each + 1 for each in ROWS[2:]])
    torch.testing.assert_close(shards(there.to_mesh(x.mesh)), [each + 1 for each in ROWS[2:] * 2])


def test_a_mesh_on_the_same_host_needs_no_store_of_its_own(x, shards, spawn_procs):
    x.reduce("gpus")
    with mock.patch.object(_client, "_ask_for_store", wraps=_client._ask_for_store) as opening:
        there = x.to_mesh(spawn_procs({"hosts": 2, "gpus": 2}))
    torch.testing.assert_close(shards(there), list(ROWS))
    opening.assert_not_called()


def test_gradient_of_a_broadcast(x, shards):
    x.requires_grad_()
    (x.slice_mesh(gpus=1).to_mesh(x.mesh) * x.mesh.process_idx()).sum().backward()
    assert [each[0, 0].item() for each in shards(x.grad)] == [0, 0 + 1, 0, 2 + 3]


def test_pipeline_with_data_parallelism_matches_one_process(mesh):
    torch.manual_seed(0)
    first, last, data = nn.Linear(3, 4), nn.Linear(2, 1), torch.randn(2, 5, 3)
    last(first(data).tanh().chunk(2, -1)[0]).square().mean().backward()

    stages = [mesh.slice(hosts=stage) for stage in range(2)]
    layers = []
    for stage, local in zip(stages, (first, last), strict=True):
        with stage.activate():
            layers.append(nn.Linear(local.in_features, local.out_features))
            layers[-1].load_state_dict(local.state_dict())
    batch = viceroy.to_mesh(data, stages[0]).index_select(0, stages[0].rank_tensor("gpus")[None])
    hidden = layers[0](batch).tanh().chunk(2, -1)[0]
    layers[1](hidden.to_mesh(stages[1])).square().mean().backward()
    for layer, local in zip(layers, (first, last), strict=True):
        averaged = viceroy.reduce_([each.grad for each in layer.parameters()], "gpus", "avg")
        torch.testing.assert_close(inspect(averaged), [each.grad for each in local.parameters()])


def test_streams_share_by_borrowing(x):
    side, main = viceroy.Stream("side"), viceroy.get_active_stream()
    with side.activate(), pytest.raises(RuntimeError, match="borrow"):
        x + 1

    lent, borrow = side.borrow(x)
    with borrow:
        with side.activate():
            doubled = lent * 2
            with pytest.raises(RuntimeError, match="mutable=True"):
                lent[0].zero_()
        assert doubled.stream is side and (x + 1).stream is main
        with pytest.raises(RuntimeError, match="another stream is reading"):
            x.add_(1)
    with side.activate(), pytest.raises(RuntimeError, match="borrow has been dropped"):
        lent + 1

    lent, borrow = side.borrow(x, mutable=True)
    with side.activate():
        lent.reduce_("gpus")
    with pytest.raises(RuntimeError, match="is lent to Stream"):
        x + 1
    borrow.drop()
    assert torch.equal(inspect(x), ROWS[0] + ROWS[1])
    assert torch.equal(inspect(doubled.to_mesh(x.mesh, main) + x), 3 * ROWS[0] + ROWS[1])
