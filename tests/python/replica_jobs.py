"""A training whose result does not depend on how many replicas take each step, so that any run,
whatever fails in it, must end with the weights that one process gets."""

import copy
import os
import signal
import threading

import torch
import torch.distributed as dist
import torchft  # noqa: F401  So that the zygote preloads it.

from viceroy.actor import Actor, Channel, ValueMesh, current_rank, endpoint
from viceroy.fault_tolerance import Replica
from viceroy.replay import recorded


def make_model(seed):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2)
    return torch.nn.Sequential(*layers).double()


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def loss_of(model, step, rank=0, size=1):
    whole = torch.randn(12, 4, generator=torch.Generator().manual_seed(step))
    batch = whole.double().to(next(model.parameters()).device).chunk(size)[rank]
    return (model(batch) - batch[:, :2].sin()).square().mean()


def weights_of(model):
    whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return torch.cat([each.detach().cpu().flatten() for each in whole])


def expected(steps):
    model = make_model(0)
    optimizer = make_optimizer(model)
    for step in range(steps):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()
    return weights_of(model)


def history(groups):
    return [(event.replica, event.kind) for event in groups.events().get()]


def check_weights(groups, replicas):
    """They are the same on all these replicas, and what one process would have got."""
    states = groups.state.fanout().get(120)
    assert list(states) == replicas
    every = [
        one for each in states.values()
        for one in (each.values() if isinstance(each, ValueMesh) else [each])
    ]  # fmt: skip
    step, weights = every[0]
    assert all(at == step and torch.equal(each, weights) for at, each in every)
    torch.testing.assert_close(weights, expected(step))
    return step


def wait_for_test(port, *news):
    release, released = Channel.open()
    port.send((*news, release))
    released.recv().get()


class Trainer(Actor):
    def __init__(self, folder, kind="plain", gate=None):
        """A restart waits for the test at `gate`."""
        self.folder = folder
        self.index = int(os.environ["REPLICA_GROUP_ID"])
        if not self.is_first(f"start-{self.index}-{current_rank().rank}") and gate:
            wait_for_test(gate, "restarting", self.index)
        self.model = make_model(self.index)  # Replica 0's weights must prevail.
        if kind == "cuda":
            torch.cuda.set_device(self.index)
            self.model.cuda()
        elif kind == "fsdp":
            from torch.distributed.fsdp import fully_shard

            dist.init_process_group("gloo")
            fully_shard(self.model)
        self.optimizer = make_optimizer(self.model)
        self.replica = Replica(model=self.model, optimizer=self.optimizer)
        if (folder / "checkpoint").exists():
            self.replica.load_state_dict(torch.load(folder / "checkpoint"))

    @recorded
    def is_first(self, what):
        try:
            (self.folder / what).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def misbehave(self, fault):
        if fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "raise":
            raise FloatingPointError("a bit has flipped")
        elif fault == "hang":
            threading.Event().wait()
        elif fault == "lose host":
            os.kill(os.getppid(), signal.SIGKILL)
            threading.Event().wait()

    @endpoint
    def train(self, until, faults=(), whole=0, port=None):
        """Each fault, (replica, rank, step, what), happens once. It goes on past `until` for as
        long as fewer than `whole` replicas take part. Returns the size of each of its steps."""
        replica, sizes = self.replica, {}
        for step in replica.steps(10**9 if whole else until):
            if step >= until and replica.size == whole:
                break
            for fault in faults:
                here = fault[:3] == (self.index, current_rank().rank, step)
                if here and self.is_first(str(fault)):
                    self.misbehave(fault[3])
            self.optimizer.zero_grad()
            loss_of(self.model, step, replica.rank, replica.size).backward()
            if replica.commit():
                self.optimizer.step()
                sizes[step] = replica.size
                if port and replica.step == until and replica.rank == 0:
                    port.send(("reached", until, None))
        return sizes

    @endpoint
    def state(self):
        return self.replica.step, weights_of(self.model)

    @endpoint
    def save(self):
        if self.replica.rank == 0:
            torch.save(self.replica.state_dict(), self.folder / "checkpoint")

    @endpoint
    def pids(self):
        return os.getpid(), os.getppid()

    @endpoint
    def leave_early(self):
        for _ in self.replica.steps(10**9):
            if self.index == 0:
                return
            self.replica.commit()

    @endpoint
    def go_back(self, replicas, until):
        """Once, these replicas undo their first two steps. Returns the steps that it committed."""
        replica, saved, committed = self.replica, copy.deepcopy(self.replica.state_dict()), []
        for step in replica.steps(until):
            self.optimizer.zero_grad()
            loss_of(self.model, step, replica.rank, replica.size).backward()
            if replica.commit():
                self.optimizer.step()
                committed.append(step)
                if len(committed) == 2 and self.index in replicas:
                    replica.load_state_dict(saved)
        return committed

    @endpoint
    def train_unequally(self, until):
        for _ in self.replica.steps(until + self.index):
            self.replica.commit()

    @endpoint
    def forget_to_commit(self):
        for _ in self.replica.steps(10**9):
            pass
