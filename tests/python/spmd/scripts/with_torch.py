import sys

import torch
import torch.distributed as dist
from mishaps import befall
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        hidden = self.inner(x).relu()
        return self.outer(hidden)  # stop here


dist.init_process_group("gloo")
torch.manual_seed(0)
model = Model()
if "fsdp" in sys.argv:
    fully_shard(model.inner)
    fully_shard(model)
else:
    model = DistributedDataParallel(model)
if "compile" in sys.argv:
    model = torch.compile(model)
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(dist.get_rank())
for step in range(100):
    loss = model(torch.randn(4, 32)).square().mean()
    befall(step, loss)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
