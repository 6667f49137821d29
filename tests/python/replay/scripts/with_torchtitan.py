"""torchtitan's debug model, with its stock relative paths and its checkpoints. Its word: `prepare`.

torchtitan is written for GPUs, so the first lines give it a CPU in their place."""

import json
import os
import sys
from types import SimpleNamespace

import plant
import tokenizers
import torch

if "prepare" in sys.argv:
    texts = [" ".join(f"w{index}" for index in torch.randint(99, (50,))) for _ in range(100)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.train_from_iterator(texts, tokenizers.trainers.WordLevelTrainer(special_tokens=["?"]))
    for folder in ("tokenizer", "c4_test"):
        os.makedirs(f"tests/assets/{folder}")
    tokenizer.save("tests/assets/tokenizer/tokenizer.json")
    with open("tests/assets/c4_test/data.json", "w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in texts)
    sys.exit()


def nothing(*args):
    return 0


def import_for_a_cpu():
    sys.modules["torchtitan.models.moe.kernels"] = SimpleNamespace(generate_permute_indices=None)
    import torchtitan.tools.utils as utils

    utils.device_type = "cpu"
    utils.device_module = SimpleNamespace(
        **dict.fromkeys(("set_device", "current_device", "synchronize", "empty_cache"), nothing),
        reset_peak_memory_stats=nothing,
        get_device_name=str,
        get_device_properties=lambda _: SimpleNamespace(total_memory=1),
        memory_stats=lambda _: {},
    )
    for name in [name for name in sys.modules if name.startswith("torchtitan.")]:
        for attribute in {"device_type", "device_module"} & vars(sys.modules[name]).keys():
            setattr(sys.modules[name], attribute, getattr(utils, attribute))
    import torchtitan.train

    return torchtitan.train


sys.argv += [
    *("--training.steps=30", "--training.seq_len=16", "--training.local_batch_size=1"),
    *("--training.mixed_precision_param=float32", "--metrics.log_freq=2"),
    *("--checkpoint.enable", "--checkpoint.interval=4", "--lr_scheduler.warmup_steps=2"),
]
train = import_for_a_cpu()


class Trainer(train.Trainer):
    def __init__(self, config):
        super().__init__(config)
        for module in self.model_parts[0].modules():  # gloo lacks the reduction that it asks for.
            getattr(module, "set_force_sum_reduction_for_comms", nothing)(True)

    def forward_backward_step(self, *args, **kwargs):
        loss = super().forward_backward_step(*args, **kwargs)
        plant.check(self.step - 1, loss)
        return loss


train.main(Trainer)
