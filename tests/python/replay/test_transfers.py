"""What a rank read from RDMA buffers is served again, with their owners gone."""

import pytest

import viceroy.replay

JOB = """
import asyncio
import numpy
from viceroy.actor import Actor, endpoint
from viceroy.rdma import RDMAAction, RDMABuffer, RDMAError

class Server(Actor):
    def __init__(self):
        self.weights = numpy.arange(4.0)
        self.buffer = RDMABuffer(self.weights)

    @endpoint
    def publish(self):
        self.weights += 1
        return self.buffer

    @endpoint
    def fail(self):
        self.buffer.drop().get()
        raise ValueError(f"{self.buffer} held {self.weights}")

class Puller(Actor):
    def __init__(self, make):
        self.weights, self.total = make(6), 0

    @endpoint
    def pull(self, buffer):
        buffer.read_into(self.weights[1:]).get()
        self.total += float(self.weights.sum())

    @endpoint
    def push(self, buffer):
        buffer.write_from(self.weights[:2]).get()

    @endpoint
    def fail(self, buffer):
        error = buffer.read_into(self.weights).exception()
        raise ValueError(f"{self.weights.tolist()} {self.total} {error}")

class AsyncPuller(Actor):
    @endpoint
    async def fail(self, buffer):
        first, second, third = numpy.zeros((3, 4))
        action = RDMAAction().read_remote(first, buffer).read_remote(second, buffer)
        await asyncio.gather(action.submit(), buffer.read_into(third))
        raise ValueError(first + second + third)

def tensor(size):
    import torch
    return torch.zeros(size, dtype=torch.float64)
"""


@pytest.mark.parametrize("make", ["numpy.zeros", "tensor"])
def test_reads_and_their_errors_are_served_again(job, make):
    code = job.cell(JOB)
    server, puller = job.spawn(code["Server"]), job.spawn(code["Puller"], eval(make, code))
    for _ in range(2):
        buffer = server.publish.call_one().get()
        puller.pull.call_one(buffer).get()
    puller.push.call_one(buffer).get()
    buffer.drop().get()

    result = job.replay(job.error_of(puller.fail.call_one(buffer)).trace)
    assert result.outcome == "reproduced", str(result)
    assert str(result.error).startswith("[0.0, 2.0, 3.0, 4.0, 5.0, 0.0] 24.0 the RDMA read of 32 B")


def test_reads_are_served_after_a_checkpoint(job):
    viceroy.replay.configure(budget="400KiB")
    code = job.cell(JOB)
    buffer = job.spawn(code["Server"]).publish.call_one().get()
    puller = job.spawn(code["Puller"], code["numpy"].zeros)
    for _ in range(1200):
        puller.pull.broadcast(buffer)
    trace = job.error_of(puller.fail.call_one(buffer)).trace
    assert len(viceroy.replay.info(trace).messages) < 1200
    result = job.replay(trace)
    assert result.outcome == "reproduced", str(result)
    assert str(result.error).endswith("12000.0 None")


def test_reads_of_tasks_are_served_again(job):
    code = job.cell(JOB)
    buffer = job.spawn(code["Server"]).publish.call_one().get()
    result = job.replay(job.error_of(job.spawn(code["AsyncPuller"]).fail.call_one(buffer)).trace)
    assert (result.outcome, str(result.error)) == ("reproduced", "[ 3.  6.  9. 12.]")


def test_an_owner_replays_with_the_handle_that_it_had(job):
    server = job.spawn(job.cell(JOB)["Server"])
    server.publish.call_one().get()
    result = job.replay(job.error_of(server.fail.call_one()).trace)
    assert result.outcome == "reproduced", str(result)
    assert str(result.error) == "<RDMABuffer of 32 bytes, owned by job rank 0> held [1. 2. 3. 4.]"
