"""Distributed tensors between hosts that have addresses of their own."""

import pytest
import torch

import namespaces
import viceroy
from viceroy.actor import ActorError, this_host


def test_tensors_cross_hosts_whose_names_mean_only_the_loopback(network):
    near = this_host().spawn_procs({"gpus": 1})
    with near.activate():  # Its first group forms while there is no other host.
        first = (torch.ones(2) * 5).reduce("gpus")
    assert viceroy.fetch_shard(first).get(120).tolist() == [5, 5]

    hosts = [network.add_host() for _ in range(2)]
    (network.folder / "hosts").write_text("127.0.0.1 localhost node0 node1\n")
    for host in hosts:
        assert host.start_agent(prefix=["env", "--unset=GLOO_SOCKET_IFNAME"]).address
    far = namespaces.attach(hosts, host_timeout="5s").spawn_procs({"gpus": 1})
    shards = first.to_mesh(far) + far.rank_tensor("hosts")
    total = shards.reduce("hosts").slice_mesh(hosts=1).to_mesh(near)
    assert viceroy.fetch_shard(total).get(120).tolist() == [11, 11]

    with viceroy.coalescing():
        cut_short = shards.reduce("hosts").slice_mesh(hosts=0).to_mesh(near)
        hosts[1].power_off()  # It closes no connection.
    with pytest.raises(ActorError):
        viceroy.fetch_shard(cut_short).get(120)
    kept = shards.slice_mesh(hosts=0).to_mesh(near)
    assert viceroy.fetch_shard(kept).get(120).tolist() == [5, 5]
