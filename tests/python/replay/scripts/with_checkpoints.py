"""FSDP2 with torchdata's loader, distributed checkpoints saved in the background, and TensorBoard.

Its words: `resume`."""

import os
import sys

import plant
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.tensorboard import SummaryWriter
from torchdata.stateful_dataloader import StatefulDataLoader

mesh = init_device_mesh("cpu", (2,))
saving = torch.distributed.new_group()
model = nn.Sequential(nn.Linear(32, 2048), nn.Dropout(0.1), nn.Linear(2048, 32))
fully_shard(model[0], mesh=mesh)
fully_shard(model, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters())
loader = StatefulDataLoader(list(torch.randn(400, 32)), batch_size=4, shuffle=True)
board = SummaryWriter(f"board/{os.environ['RANK']}")


def state():
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


if "resume" in sys.argv:
    dcp.load(loaded := state(), checkpoint_id="saved/3")
    set_state_dict(
        model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
pending = None
for step, batch in enumerate(loader):
    loss = (model(batch) - batch).square().mean()
    if pending:
        pending.result()
    plant.check(step, loss)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    board.add_scalar("loss", loss.item(), step)
    position = loader.state_dict()
    if step % 4 == 3:
        folder = f"{'later' if 'resume' in sys.argv else 'saved'}/{step}"
        pending = dcp.async_save(state(), checkpoint_id=folder, process_group=saving)
