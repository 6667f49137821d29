"""A torchrun script that takes as many DDP steps as it is told, and answers with the losses."""

import json
import socket
import sys

import torch
import torch.distributed as dist
from torch import nn

VOCABULARY, CONTEXT = 128, 32

address, (width, layers, batch) = sys.argv[1], map(int, sys.argv[2:])
dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
body = nn.TransformerEncoder(layer, layers)
model = nn.Sequential(nn.Embedding(VOCABULARY, width), body, nn.Linear(width, VOCABULARY))
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())


def step() -> float:
    tokens = torch.randint(VOCABULARY, (batch, CONTEXT + 1))
    loss = nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


with socket.socket(socket.AF_UNIX) as driver:
    driver.connect(address)
    while count := driver.recv(1):
        losses = [step() for _ in range(count[0])]
        driver.sendall(json.dumps([dist.get_rank(), losses]).encode() + b"\n")
dist.destroy_process_group()
