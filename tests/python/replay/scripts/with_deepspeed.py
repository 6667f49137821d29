"""DeepSpeed's engine, with checkpoints. Its word is the stage of ZeRO."""

import sys

import deepspeed
import plant
import torch
from torch import nn

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to compile.
deepspeed.init_distributed("gloo")
model = nn.Sequential(nn.Linear(32, 2048), nn.Dropout(0.1), nn.Linear(2048, 32))
config = {
    "train_micro_batch_size_per_gpu": 4,
    "zero_optimization": {"stage": int(sys.argv[1]), "reduce_bucket_size": 1 << 20},
}
engine, *_ = deepspeed.initialize(
    model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config
)
for step in range(30):
    batch = torch.randn(4, 32)
    loss = (engine(batch) - batch).square().mean()
    plant.check(step, loss)
    engine.backward(loss)
    engine.step()
    if step % 4 == 3:
        engine.save_checkpoint("saved")
