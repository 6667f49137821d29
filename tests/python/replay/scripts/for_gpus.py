"""Written as scripts for GPUs are. With the word `assert`, it fails on the device."""

import os
import sys

import plant
import torch
import torch.distributed as dist
from torch import nn

local = int(os.environ["LOCAL_RANK"])
device = torch.device(torch.accelerator.current_accelerator().type, local)
torch.accelerator.set_device_index(local)
torch.cuda.set_device(device)
dist.init_process_group("nccl")
assert torch.cuda.get_device_capability() >= (8, 0)
width = torch.cuda.get_device_properties(local).total_memory >> 32
dtype = torch.bfloat16 if torch.cuda.is_bf16_supported() else torch.float16

model = nn.Sequential(nn.Embedding(2048, width), nn.LayerNorm(width), nn.Linear(width, 2048))
model = nn.parallel.DistributedDataParallel(model.to(device), device_ids=[local])
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
scaler = torch.amp.GradScaler("cuda", init_scale=64)
dist.barrier(device_ids=[local])
for step in range(int(os.environ["FAIL_STEP"]) + 2):
    tokens = torch.arange(9, device="cpu") + step + local
    tokens = tokens.pin_memory().to(device, non_blocking=True)
    torch.cuda.nvtx.range_push("forward")
    with torch.autocast(device_type="cuda", dtype=dtype):
        loss = nn.functional.cross_entropy(model(tokens[:-1]), tokens[1:])
    torch.cuda.nvtx.range_pop()
    if plant.is_due(step) and "assert" in sys.argv:
        shift = torch.full((1,), 10**6, device=device)
        picked = model.module[0].weight[shift]
        print(picked.sum().item())
    scaler.scale(loss).backward()
    plant.check(step, loss)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
