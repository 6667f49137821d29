"""torch.distributed between hosts that have addresses of their own."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import namespaces
import viceroy.replay
from viceroy import spmd
from viceroy.actor import Actor, ActorError, endpoint


class Adder(Actor):
    @endpoint
    def along_each_dimension(self, mesh):
        totals = {name: torch.tensor(dist.get_rank()) for name in mesh.mesh_dim_names}
        for name, total in totals.items():
            dist.all_reduce(total, group=mesh.get_group(name))
        return {name: total.item() for name, total in totals.items()}

    @endpoint
    def in_the_world(self):
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.tensor(dist.get_rank()))
        return total.item()


def test_ranks_meet_where_the_hosts_names_mean_only_the_loopback(network):
    hosts = [network.add_host() for _ in range(2)]
    with open(network.folder / "hosts", "w") as names:
        names.write("127.0.0.1 localhost node0 node1\n")
    for host in hosts:
        assert host.start_agent(prefix=["env", "--unset=GLOO_SOCKET_IFNAME"]).address
    attached = namespaces.attach(hosts)

    procs = attached.spawn_procs({"tp": 2}).rename(hosts="dp")
    mesh = spmd.device_mesh(procs, device_type="cpu")
    totals = procs.spawn("adders", Adder).along_each_dimension.call(mesh).get(120)
    assert [(each["dp"], each["tp"]) for each in totals.values()] == [
        (2, 1),
        (4, 1),
        (2, 5),
        (4, 5),
    ]

    others = attached.spawn_procs({"gpus": 1})
    spmd.setup_torch_elastic_env(others)
    assert list(others.spawn("adders", Adder).in_the_world.call().get(120).values()) == [1, 1]


class Learner(Actor):
    @endpoint
    def train(self):
        dist.init_process_group("gloo")
        model = fully_shard(torch.nn.Linear(2048, 2048))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(4):
            loss = model(torch.randn(2048)).square().mean()
            assert (dist.get_rank(), step) != (1, 3), loss.item().hex()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()


def test_a_large_step_is_saved_with_the_shards_of_another_host(network):
    hosts = [network.add_host() for _ in range(2)]
    for host in hosts:
        assert host.start_agent(prefix=["env", "--unset=GLOO_SOCKET_IFNAME"]).address
    procs = namespaces.attach(hosts).spawn_procs({"gpus": 1})
    spmd.setup_torch_elastic_env(procs)
    with pytest.raises(ActorError) as raised:
        procs.spawn("learners", Learner).train.call().get(120)
    procs.stop(timeout=0.3).get(60)
    assert viceroy.replay.info(raised.value.trace).manifest["attached"] >= 4 * 2048 * 2048
    result = viceroy.replay.run(raised.value.trace)
    assert result.outcome == "reproduced", str(result)
