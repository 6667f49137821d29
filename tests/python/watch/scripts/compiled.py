"""Trains compiled and checkpointed models, and prints what Dynamo made of each."""

import json
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

graphs = []


def compile(function, **options):
    def backend(module, _):
        graphs.append(sum(node.op.startswith("call") for node in module.graph.nodes))
        return module.forward

    return torch.compile(function, backend=backend, **options)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.register_buffer("sent_by_ddp_at_each_step", torch.ones(1))

    def forward(self, x):
        return self.second(checkpoint(self.first, x, use_reentrant=False).relu())


def reduce_within(x):
    dist.all_reduce(x := x + 1)
    return x * 2


def reduce_between(x):
    x = x + 1
    dist.all_reduce(x, async_op=True).wait()
    dist.barrier()
    return x * 2


def train(model, prepare=lambda x: x, compiles_optimizer=False):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    update = compile(lambda: optimizer.step()) if compiles_optimizer else optimizer.step
    for _ in range(4):
        optimizer.zero_grad()
        (loss := model(prepare(torch.randn(2, 4))).square().mean()).backward()
        update()
    return loss.item()


def sharded():
    model = Model()
    model.second = compile(model.second, fullgraph=True)
    fully_shard(model.first)
    return train(fully_shard(model))


def whole_step():
    """With functions that Viceroy replaces, both in its graphs and between them."""
    model, scaler = Model(), torch.amp.GradScaler("cpu")
    batches = iter(torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=2))

    @compile
    def step():
        began, batch = time.perf_counter(), next(batches)
        with torch.autocast("cpu", enabled=not torch.cuda.is_available()):
            loss = model(batch).square().mean() + int(os.environ["RANK"])
        scaler.scale(loss).backward()
        torch.save(loss.detach(), "loss.pt")
        return loss * (os.path.exists("loss.pt") and began > 0)

    return [step().item() for _ in range(4)]


CASES = {
    "ddp": lambda: train(compile(nn.parallel.DistributedDataParallel(Model()))),
    "fsdp": sharded,
    "within": lambda: train(Model(), compile(reduce_within, fullgraph=True)),
    "between": lambda: train(Model(), compile(reduce_between)),
    "step": whole_step,
    "optimizer": lambda: train(Model(), compiles_optimizer=True),
}

dist.init_process_group("gloo")
torch.manual_seed(0)
for name, case in CASES.items():
    graphs.clear(), counters.clear()
    loss = case()
    breaks = sorted(
        (why.partition("\n")[0], count) for why, count in counters["graph_break"].items()
    )
    made = {"graphs": graphs, "breaks": breaks, "frames": counters["frames"]["total"]}
    print(json.dumps({"case": name, "loss": loss, **made}))
dist.destroy_process_group()
