"""A training job that never reads its GPU, and the ways in which it fails."""

import sys
import weakref

import torch
import torch.distributed as dist
from torch import nn

from viceroy.actor import Actor, endpoint


class Rank(Actor):
    def __init__(self, wrapper, rows):
        dist.init_process_group("nccl")
        self.rank = dist.get_rank()
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Embedding(rows, 16), nn.BatchNorm1d(16), nn.Linear(16, 8))
        if wrapper == "fsdp":
            from torch.distributed.fsdp import fully_shard

            fully_shard(self.model.cuda())
        else:
            self.model = nn.parallel.DistributedDataParallel(self.model.cuda())
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)
        self.total = torch.zeros(1, device="cuda")

    def loss(self, shift=0):
        tokens = torch.arange(4, device="cuda") + self.rank
        return nn.functional.cross_entropy(self.model(tokens + shift), tokens)

    @endpoint
    def train(self, steps, scales=(1, 1)):
        for _ in range(steps):
            loss = self.loss()
            (loss * scales[self.rank] / scales[self.rank]).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.total += loss.detach()

    @endpoint
    def fail(self):
        loss = self.loss()
        got = torch.zeros(1, device="cuda")
        sending = dist.P2POp(dist.isend, self.total * 3, 1 - self.rank)
        for work in dist.batch_isend_irecv([sending, dist.P2POp(dist.irecv, got, 1 - self.rank)]):
            work.wait()
        mean = self.total.clone()
        dist.all_reduce(mean, async_op=True).wait()
        mean /= 2
        if self.rank == 1:
            raise ValueError(f"{loss.item():.5f} {got.item():.5f} {mean.item():.5f}")
        loss.backward()  # Its stream now waits for rank 1.

    @endpoint
    def look_up_too_far(self):
        shift = torch.full((1,), 10**6 * self.rank, device="cuda")
        torch.cuda._sleep(10**9)
        dist.broadcast(shift, 1)
        if self.rank == 1:
            weights = torch.ones(4, device="cuda")
            picked = weights[shift]
            print(picked.sum().item())

    @endpoint
    def gather_and_drop(self):
        """As FSDP does for each layer, while the device is behind."""
        storages, gpu = [], sys.modules["fake_gpu"]
        with gpu.held():
            for size in (4, 1024):
                shard, whole = torch.ones(size, device="cuda"), torch.empty(2 * size, device="cuda")
                dist.all_gather_into_tensor(whole, shard, async_op=True).wait()
                dist.reduce_scatter_tensor(shard, whole)
                storages += [weakref.ref(each.untyped_storage()) for each in (shard, whole)]
                del shard, whole
            return list(map(gpu.is_freed, storages))

    @endpoint
    def capture(self):
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            self.loss().backward()
            self.optimizer.step()
            dist.all_reduce(self.total)

    @endpoint
    def skip(self):
        if self.rank == 0:
            dist.all_reduce(torch.ones(5, device="cuda"))
            self.total += 1
            self.total.tolist()
