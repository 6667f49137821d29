import sys

import torch
from mishaps import befall
from transformers import AutoModelForCausalLM, GPT2Config, Trainer, TrainingArguments, set_seed


class Tuner(Trainer):
    def compute_loss(self, model, inputs, **options):
        loss = super().compute_loss(model, inputs, **options)  # stop here
        befall(self.state.global_step, loss)
        return loss


set_seed(0)
if "distilgpt2" in sys.argv:
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model.requires_grad_(False).transformer.h[-1].attn.requires_grad_(True)
else:
    config = GPT2Config(vocab_size=64, n_positions=8, n_embd=8, n_head=2, n_layer=1)
    model = AutoModelForCausalLM.from_config(config)
samples = [{"input_ids": row, "labels": row} for row in torch.randint(64, (96, 8))]
arguments = TrainingArguments(
    "output",
    per_device_train_batch_size=4,
    max_steps=100,
    logging_steps=5,
    save_steps=20,
    use_cpu=True,
    ddp_backend="gloo",
)
Tuner(model, arguments, train_dataset=samples).train()
