"""Small torch.distributed programs that go wrong, as reported from real jobs.

Each is a function of the rank, run once the world group exists. The tests of diagnosis run them on
a mesh, and benchmarks/flight_recorder.py runs them on plain processes.
"""

import ctypes
import gc
import os
import signal
import threading
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def small_ddp_model():
    return DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))


def fewer_batches(rank):
    model = DistributedDataParallel(nn.Linear(4, 1))
    for _ in range(3 if rank == 2 else 5):
        model(torch.randn(2, 4)).sum().backward()


def fewer_batches_then_a_barrier(rank):
    for _ in range(3 if rank == 1 else 5):
        dist.all_reduce(torch.ones(4))
    dist.barrier()


def barrier_on_rank_zero(rank):
    dist.all_reduce(torch.ones(4))
    if rank == 0:
        dist.barrier()


def save_on_rank_zero_within_the_loop(rank):
    for step in range(4):
        dist.all_reduce(torch.ones(4))
        if rank == 0 and step == 1:
            dist.barrier()


def evaluation_through_ddp(rank):
    model = small_ddp_model()
    for step in range(4):
        model(torch.randn(2, 4)).sum().backward()
        if step == 1 and dist.get_rank() < 1:
            with torch.no_grad():
                model(torch.zeros(2, 4))


def swallowed_exception(rank):
    for step in range(4):
        try:
            if (rank, step) == (3, 1):
                raise ValueError("corrupt sample")
        except ValueError:
            continue
        dist.all_reduce(torch.ones(4))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x, skip):
        for index, layer in enumerate(self.layers):
            if index != skip:
                x = layer(x)
        return x


def skipped_submodule(rank):
    from torch.distributed.fsdp import fully_shard

    model = Experts()
    for layer in model.layers:
        fully_shard(layer)
    fully_shard(model)
    model(torch.randn(2, 4), None).sum().backward()
    model(torch.randn(2, 4), 1 if rank == 2 else None).sum().backward()


def different_shapes(rank):
    dist.barrier()
    dist.all_reduce(torch.ones(4096 if rank == 1 else 16))


def different_dtypes(rank):
    dist.all_reduce(torch.ones(4, dtype=torch.int32 if rank == 3 else torch.float32))


def different_operations(rank):
    if rank == 2:
        dist.broadcast(torch.ones(4), 0)
    else:
        dist.all_reduce(torch.ones(4))


def swapped_reductions(rank):
    loss, accuracy = torch.ones(1), torch.zeros(1)
    if rank == 1:
        dist.all_reduce(accuracy)
    dist.all_reduce(loss)
    if rank != 1:
        dist.all_reduce(accuracy)


def different_group_lists(rank):
    dist.new_group([0, 1, 3] if rank == 3 else [0, 1, 2])
    dist.barrier()


def hang_in_a_subgroup(rank):
    pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    if rank != 3:
        dist.all_reduce(torch.ones(4), group=pairs[rank // 2])
    dist.all_reduce(torch.ones(8))


def both_receive_first(rank):
    if rank < 2:
        dist.recv(torch.empty(1), 1 - rank)
        dist.send(torch.ones(1), 1 - rank)
    dist.barrier()


def spin_in_c(rank):
    if rank == 1:
        lock = ctypes.c_int()
        libc = ctypes.PyDLL("libpthread.so.0")  # Its calls keep the GIL.
        libc.pthread_spin_init(ctypes.byref(lock), 0)
        os.nice(19)
        for _ in range(2):
            libc.pthread_spin_lock(ctypes.byref(lock))
    dist.barrier()


def wait_on_a_lock(rank):
    lock = threading.Lock()
    for _ in range(2 if rank == 2 else 1):
        lock.acquire()
    dist.barrier()


class Samples(torch.utils.data.Dataset):
    def __init__(self, blocks):
        self.blocks = blocks

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if self.blocks and index == 2:
            os.read(os.pipe()[0], 1)
        return torch.ones(4)


def blocked_loader(rank):
    for batch in torch.utils.data.DataLoader(Samples(rank == 1), num_workers=1):
        dist.all_reduce(batch)


def poll_for_a_file(rank):
    while not os.path.exists("a file that never comes"):
        time.sleep(0.05)


def long_preparation(rank):
    tokens = 0
    for _ in range(10**6 if rank == 0 else 0):
        tokens += sum(range(1000))
        time.sleep(0.01)
    dist.barrier()


def one_slow_rank(rank):
    for _ in range(22):
        time.sleep(0.1)
        if rank == 2:
            time.sleep(0.03)
        dist.all_reduce(torch.ones(4))


def wandering_pause(rank):
    gc.callbacks.append(lambda phase, info: phase == "start" and time.sleep(0.06))
    gc.disable()
    for step in range(12):
        time.sleep(0.02)
        if step % dist.get_world_size() == rank:
            gc.collect(0)
        dist.all_reduce(torch.ones(4))


def zero_over_zero(rank):
    model = DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(8):
        mask = torch.full((2, 1), float((rank, step) != (3, 5)))
        loss = (model(torch.randn(2, 4)) * mask).sum() / mask.sum()
        loss.backward()
        optimizer.step()


def drifting_replicas(rank):
    model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)))
    model(torch.randn(2, 4)).sum().backward()
    if rank == 1:
        nn.utils.clip_grad_norm_(model.module[1].parameters(), 0.01)
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return model


def segfault(rank):
    dist.barrier()
    if rank == 2:
        print("loading shard 7", flush=True)
        ctypes.string_at(8)
    dist.all_reduce(torch.ones(4))


def stopped_by_a_signal(rank):
    if rank == 1:
        signal.raise_signal(signal.SIGSTOP)
    dist.barrier()
