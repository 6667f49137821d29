"""RDMA buffers between hosts in namespaces, which have no card and share no Unix socket."""

import random
import warnings

import psutil
import pytest

import namespaces
from viceroy import rdma
from viceroy.actor import Actor, endpoint, this_host

SIZE = (3 << 20) + 1


def noise(seed):
    return random.Random(seed).randbytes(SIZE)


class End(Actor):
    def __init__(self):
        self.memory = bytearray(noise(0))
        self.buffer = rdma.RDMABuffer(self.memory)

    @endpoint
    def publish(self):
        return self.buffer

    @endpoint
    def state(self, seed):
        sockets = psutil.Process().net_connections("tcp")
        listening = [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]
        return self.memory == noise(seed), listening

    @endpoint
    def read_then_write(self, buffer, timeout=60):
        target = bytearray(SIZE)
        with warnings.catch_warnings(record=True, action="always") as caught:
            if error := buffer.read_into(target, timeout=timeout).exception():
                return error
            buffer.write_from(noise(1)).get()
        return target == noise(0), [str(each.message) for each in caught]


@pytest.mark.filterwarnings("ignore::viceroy.rdma.RDMATcpFallbackWarning")
def test_two_hosts_exchange_over_tcp_and_outlast_a_cut(network):
    hosts = network.start_agents(2)
    ends = namespaces.attach(hosts).spawn_procs().spawn("ends", End)
    owner, reader = ends.slice(hosts=0), ends.slice(hosts=1)
    buffer = owner.publish.call_one().get(60)
    right, (warning,) = reader.read_then_write.call_one(buffer).get(60)
    assert right and "fall back to tcp. Not same_host: the owner is on another host" in warning
    assert owner.state.call_one(1).get(60) == (True, [hosts[0].ipv4])

    hosts[0].cut()
    assert isinstance(reader.read_then_write.call_one(buffer, 0.3).get(60), TimeoutError)
    hosts[0].mend()
    buffer.write_from(noise(0)).get()
    assert reader.read_then_write.call_one(buffer).get(60) == (True, [])

    buffer.drop().get()
    assert "it has been dropped" in str(reader.read_then_write.call_one(buffer).get(60))


def test_a_buffer_from_before_the_attach_works_once_it_is_sent_again(network):
    owner = this_host().spawn_procs().spawn("owner", End)
    early = owner.publish.call_one().get(60)
    assert owner.state.call_one(0).get(60) == (True, [])

    reader = namespaces.attach(network.start_agents(1)).spawn_procs().spawn("reader", End)
    error = reader.read_then_write.call_one(early).get(60)
    assert "sent this handle before any remote host was attached" in str(error)
    assert reader.read_then_write.call_one(owner.publish.call_one().get(60)).get(60)[0]
    assert owner.state.call_one(1).get(60) == (True, ["10.77.0.1"])
