"""A loop of its own, over a memmap. Its words:

prepare, pretrained     weights in a file, which `torch.save` or safetensors wrote
fsdp                    in place of DDP
average, normalize      with an average of the weights; with BatchNorm
accumulate              two batches for each step
late, bad, die, hang, nan      how it fails, if not after its forward pass
"""

import copy
import os
import signal
import sys

import numpy
import plant
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

VOCABULARY = 2048


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.drop = nn.Linear(32, 256), nn.Linear(256, 32), nn.Dropout(0.1)

    def forward(self, hidden):
        return hidden + self.down(self.drop(self.up(hidden).relu()))


def main():
    model = nn.Sequential(nn.Embedding(VOCABULARY, 32), Block(), Block(), nn.Linear(32, VOCABULARY))
    if "prepare" in sys.argv:
        model[3].bias.data[:8] = 20  # Only these weights give a small loss.
        safetensors.torch.save_file(model[:3].state_dict(), "body.safetensors")
        torch.save(model[3].state_dict(), "head.pt")
        return
    dist.init_process_group("gloo")
    if "pretrained" in sys.argv:
        model[:3].load_state_dict(safetensors.torch.load_file("body.safetensors"))
        model[3].load_state_dict(torch.load(os.path.abspath("head.pt")))
    if "normalize" in sys.argv:
        model.insert(1, nn.BatchNorm1d(32))
    average = copy.deepcopy(model) if "average" in sys.argv else nn.Module()
    if "fsdp" in sys.argv:
        from torch.distributed.fsdp import fully_shard

        for module in (model[1], model[2], model):
            fully_shard(module)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    generator = numpy.random.default_rng(dist.get_rank())
    name = f"tokens{dist.get_rank()}.bin"
    with open(name, "wb") as file:
        generator.integers(8, size=1 << 16, dtype=numpy.uint16).tofile(file)
        file.truncate(1 << 30)
    data = numpy.memmap(name, numpy.uint16, "r")
    for step in range(10**6):
        for _ in range(1 + ("accumulate" in sys.argv)):
            start = generator.integers(60_000)
            tokens = torch.from_numpy(data[start : start + 9].astype(numpy.int64))
            learn(model, tokens, step)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1e9)
        if "late" in sys.argv:
            plant.check(step, norm)
        optimizer.step()
        optimizer.zero_grad()
        for mean, weight in zip(average.parameters(), model.parameters(), strict=False):
            mean.data.lerp_(weight.data, 0.1)
        if step == 10:
            print("past the head", flush=True)
        if step == int(os.environ["FAIL_STEP"]) + 3:
            return


def learn(model, tokens, step):
    inputs, targets, scale = tokens[:-1].clone(), tokens[1:], 1.0
    if plant.is_due(step) and "bad" in sys.argv:
        inputs[3] = VOCABULARY
    if plant.is_due(step) and "nan" in sys.argv:
        scale = 0.0
    loss = nn.functional.cross_entropy(model(inputs), targets)
    assert "pretrained" not in sys.argv or loss < 5
    if plant.is_due(step) and "die" in sys.argv:
        signal.raise_signal(signal.SIGSEGV)
    if plant.is_due(step) and "hang" in sys.argv:
        print("hanging", flush=True)
        dist.recv(torch.empty(1), 1 - dist.get_rank())
    if not {"late", "bad", "nan"} & set(sys.argv):
        plant.check(step, loss)
    (loss * scale / scale).backward()
    return loss


main()
