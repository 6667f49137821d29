"""The `plane` fixture runs a test over every back end that this machine has.

Nothing here imports torch without a GPU, since the suite also runs in a slow virtual machine."""

import contextlib
import functools
import os
import random
import signal
import sys
import time
from pathlib import Path

import cloudpickle
import pytest

import viceroy
from viceroy import rdma
from viceroy.actor import Actor, endpoint, this_host

cloudpickle.register_pickle_by_value(sys.modules[__name__])


class Worker(Actor):
    """Runs functions of itself, and keeps what they put on it."""

    @endpoint
    def run(self, function, *args):
        return function(self, *args)


class Remote:
    """A proc with one worker."""

    def __init__(self, name):
        self.procs = this_host().spawn_procs({"gpus": 1})
        self.actor = self.procs.spawn(name, Worker)

    def start(self, function, *args):
        return self.actor.run.call_one(function, *args)

    def __call__(self, function, *args):
        return self.start(function, *args).get(120)

    @functools.cached_property
    def pid(self):
        return self(lambda worker: os.getpid())

    def signal(self, number):
        """After SIGSTOP, it returns once every thread has stopped."""
        os.kill(self.pid, number)
        while number == signal.SIGSTOP and not self._is_frozen():
            time.sleep(0.005)

    def _is_frozen(self):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # A thread has ended.
            threads = Path(f"/proc/{self.pid}/task").glob("*/stat")
            return all(") T " in stat.read_text() for stat in threads)

    def stop(self):
        self.procs.stop(timeout=0.3).get(60)


class Plane:
    """A back end, and the kind of memory that it is tried on."""

    def __init__(self, backend, device):
        self.backend, self.device = backend, device

    def hold(self, data):
        """Writable memory with these bytes, or this many zeros."""
        if self.device == "cpu":
            return bytearray(data)
        import torch

        return torch.frombuffer(bytearray(data), dtype=torch.uint8).cuda()

    def content(self, memory):
        return bytes(memory) if self.device == "cpu" else memory.cpu().numpy().tobytes()

    def part(self, memory, begin, end):
        return (memoryview(memory) if self.device == "cpu" else memory)[begin:end]

    @staticmethod
    def noise(size, seed=0):
        """Its period is prime, so bytes that land in the wrong place are noticed."""
        return (random.Random(seed).randbytes(4099) * (size // 4099 + 1))[:size]

    def lend(self, worker, size, seed=0):
        worker.memory = self.hold(self.noise(size, seed))
        return rdma.RDMABuffer(worker.memory)

    def lent(self, worker):
        return self.content(worker.memory)


PLANES = [
    *(pytest.param((name, "cpu"), id=name) for name in ("same_host", "tcp", "verbs")),
    *(
        pytest.param((name, "cuda"), id=f"{name}-gpu", marks=pytest.mark.gpu)
        for name in ("cuda_ipc", "tcp", "verbs")
    ),
]


@pytest.fixture(scope="module", params=PLANES)
def plane(request):
    name, device = request.param
    if device == "cuda" and rdma.local_device() == "cpu":
        pytest.skip("needs a CUDA device")
    backend = next(each for each in rdma.backends() if each.name == name)
    if not backend.available:
        pytest.skip(f"needs {name}, which tests/cluster/soft_roce.py provides: {backend.detail}")
    with viceroy.configured(rdma_backend=name):
        yield Plane(name, device)


@pytest.fixture(scope="module")
def owner(plane):
    remote = Remote("owner")
    yield remote
    remote.stop()


@pytest.fixture
def host_memory():
    return Plane("auto", "cpu")


@pytest.fixture
def remote():
    """`remote("name")` is a proc of its own for this test."""
    made = []

    def make(name):
        made.append(Remote(name))
        return made[-1]

    yield make
    for each in made:
        each.stop()
