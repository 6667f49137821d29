"""A torchrun script that takes as many steps as its driver asks for, and answers in JSON."""

import functools
import inspect
import json
import resource
import socket
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

VOCABULARY, CONTEXT, WIDTH = 128, 32, 64


def trainer(kind: str, layers: int, batch: int) -> Callable[[], float]:
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True)
    body = nn.TransformerEncoder(layer, layers)
    ends = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
    model: nn.Module = nn.Sequential(ends[0], body, ends[1])
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:  # Each layer is gathered twice and reduced once, and the rest once each.
        for module in [*body.layers, model]:
            fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> float:
        tokens = torch.randint(VOCABULARY, (batch, CONTEXT + 1))
        guesses = model(tokens[:, :-1]).flatten(0, 1)
        loss = nn.functional.cross_entropy(guesses, tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return float(loss.item())

    return step


def seconds_to_issue(depth: int) -> float:
    """The calling thread's CPU time for one small all_reduce, under as many frames as a model's."""
    if depth:
        return seconds_to_issue(depth - 1)
    tensor, times = torch.ones(16), []
    clock = inspect.unwrap(time.thread_time)  # Or the recorder writes down each reading.
    for _ in range(20):
        begun = clock()
        work = dist.all_reduce(tensor, dist.ReduceOp.MAX, async_op=True)
        times.append(clock() - begun)
        work.wait()
    time.sleep(0.02)  # Collectives alone would use up the recorder's share of the time.
    return statistics.median(times)


address, kind, *sizes = sys.argv[1:]
dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
if kind == "collectives":
    act: Callable[[], float] = functools.partial(seconds_to_issue, 30)
else:
    act = trainer(kind, *map(int, sizes))

with socket.socket(socket.AF_UNIX) as driver:
    driver.connect(address)
    while count := driver.recv(1):
        used = time.process_time()
        values = [act() for _ in range(count[0])]
        used = time.process_time() - used
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        driver.sendall(json.dumps([dist.get_rank(), values, used, peak]).encode() + b"\n")
dist.destroy_process_group()
