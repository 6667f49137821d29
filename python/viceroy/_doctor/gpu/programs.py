"""What the ranks of the checks run. A copy of this file is imported, so that it is the user's code.

`device` is "cuda", or "cpu" for the variants that need no GPU.
"""

import contextlib
import json
import os
import resource
import statistics
import sys
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn


def join(device: str) -> int:
    rank = int(os.environ["RANK"])
    torch.set_num_threads(1)  # As under torchrun.
    if device == "cuda":
        if (count := torch.cuda.device_count()) < int(os.environ["WORLD_SIZE"]):
            # NCCL refuses two ranks on one device, unless it takes them to be on two hosts.
            os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo")
            os.environ.update(NCCL_IB_DISABLE="1")
        torch.cuda.set_device(rank % count)
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    return rank


def drain(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def reduce_once(device: str) -> float:
    total = torch.ones(4, device=device)
    dist.all_reduce(total)
    dist.all_reduce(total, async_op=True).wait()
    return float(total.mean().item())


def train_fsdp(device: str) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    rank, width = join(device), int(sys.argv[2])
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(width, width, device=device) for _ in range(16)))
    # As torch sees it, which is how it sees the weights.
    mesh = init_device_mesh(model[0].weight.untyped_storage().device.type, (2,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    optimizer, seconds = torch.optim.AdamW(model.parameters(), lr=1e-4), []
    for _ in range(8):
        began = time.perf_counter()
        loss = model(torch.ones(64, width, device=device) * (rank + 1)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        drain(device)
        seconds.append(time.perf_counter() - began)
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else host_memory()
    if rank == 0:
        found = {"peak": peak, "step": statistics.median(seconds[3:]), "loss": loss.item()}
        print(f"RESULT {json.dumps(found)}\n", end="")
    dist.destroy_process_group()


def host_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def capture_graphs(device: str, times: int) -> float:
    count = torch.zeros(4, device=device)
    for _ in range(times):
        dist.all_reduce(torch.ones(4, device=device), async_op=True).wait()
        graph = torch.cuda.CUDAGraph() if device == "cuda" else None
        with torch.cuda.graph(graph) if graph else contextlib.nullcontext():
            count += 1
            time.sleep(0.2)  # Long enough for each of Viceroy's threads to have a turn.
        if graph:
            graph.replay()
    return float(count[0].item())


def train_in_a_graph(device: str) -> list[list[float]]:
    """The weights after four steps, and after three and one that was captured."""
    found = []
    for captures in (False, device == "cuda"):
        model = nn.Linear(4, 1, bias=False, device=device)
        nn.init.ones_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        batch = torch.full((2, 4), dist.get_rank() + 1.0, device=device)
        drain(device)
        # Autograd's nodes remember their stream, and a capture cannot use the default one.
        with torch.cuda.stream(torch.cuda.Stream()) if captures else contextlib.nullcontext():
            for _ in range(3 if captures else 4):
                _step(model, optimizer, batch)
        if captures:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                _step(model, optimizer, batch)
            graph.replay()
        found.append(model.weight[0].tolist())
    return found


def _step(model: Any, optimizer: Any, batch: Any) -> None:
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    dist.all_reduce(model.weight.grad)
    optimizer.step()


def skip_a_barrier(device: str) -> None:
    while dist.get_rank() == 1:
        time.sleep(600)
    dist.barrier()


def skip_the_first_collective(device: str) -> None:
    while dist.get_rank() == 1:
        time.sleep(600)
    reduce_once(device)


def skip_a_batch(device: str) -> None:
    while dist.get_rank() == 1:
        time.sleep(600)
    got = torch.zeros(4, device=device)
    for work in dist.batch_isend_irecv([dist.P2POp(dist.irecv, got, 1)]):
        work.wait()
    got.tolist()


def fail_on_results(device: str) -> None:
    rank = dist.get_rank()
    mean, got = torch.full((1 << 16,), rank + 1.0, device=device), torch.zeros(4, device=device)
    dist.all_reduce(mean, async_op=True).wait()
    mean.div_(2)
    sending = dist.P2POp(dist.isend, torch.full((4,), rank + 7.0, device=device), 1 - rank)
    for work in dist.batch_isend_irecv([sending, dist.P2POp(dist.irecv, got, 1 - rank)]):
        work.wait()
    seen = f"a mean of {mean.mean().item()}, and {got.mean().item()} received"
    if rank == 1:
        raise ValueError(seen)


def index_too_far(device: str) -> None:
    table, index = torch.ones(4, device=device), torch.full((1,), 9, device=device)
    dist.broadcast(index, 0)
    if dist.get_rank() == 1:
        picked = table[index]
        picked.tolist()


def train_beside_frozen_weights(device: str, size: int, steps: int) -> dict[str, float]:
    if device == "cuda":
        size = min(size, torch.cuda.mem_get_info()[0] // 2)
    model, before = nn.Linear(1024, 8, device=device), host_memory()
    shape = (size // 10 // 4096, 1024)
    blocks = [nn.Parameter(torch.ones(shape, device=device), False) for _ in range(10)]
    model.frozen = nn.ParameterList(blocks)
    optimizer, seconds = torch.optim.AdamW([model.weight, model.bias]), []
    for step in range(steps):
        began = time.perf_counter()
        model(blocks[step % 10][:16]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        drain(device)
        seconds.append(time.perf_counter() - began)
        if step == 0:  # CUDA has loaded its kernels.
            before = host_memory()
    return {"size": size, "grown": host_memory() - before, "longest": max(seconds[1:])}


def train_without_waiting(device: str, steps: int) -> None:
    layers = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 1))
    model = nn.parallel.DistributedDataParallel(layers.to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    total = torch.zeros(1, device=device)
    for step in range(steps):
        if step == 2 and device == "cuda":  # DDP has waited, to order its buckets.
            torch.cuda.set_sync_debug_mode("error")
        loss = model(torch.ones(8, 64, device=device)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total += loss.detach()
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("default")
    drain(device)


def pause_in_a_collective(device: str, timeout: float) -> float:
    reduce_once(device)
    group = dist.new_group(timeout=timedelta(seconds=timeout))
    total, weights = torch.ones(4, device=device), torch.arange(9.0, device=device)
    dist.all_reduce(total, group=group)
    drain(device)
    if dist.get_rank() == 1:
        breakpoint()
    work = dist.all_reduce(total, group=group, async_op=True)
    if device == "cuda":
        work.wait()  # Only the stream does.
    if dist.get_rank() == 0:
        breakpoint()
    work.wait()
    return float((total[0] + weights[0]).item())


_lent: list[Any] = []


def lend(device: str) -> Any:
    from viceroy import rdma

    _lent.append(torch.arange(1 << 22, device=device, dtype=torch.float32))
    return rdma.RDMABuffer(_lent[-1])


def fetch(device: str, buffer: Any) -> tuple[str, bool]:
    target = torch.zeros(1 << 22, device=device)
    buffer.read_into(target).get(30)
    expected = torch.arange(1 << 22, device=device, dtype=torch.float32)
    return buffer.route(target).get(30).backend, torch.equal(target, expected)


if __name__ == "__main__":
    train_fsdp(sys.argv[1])
