"""Fine-tunes GPT-2 with Transformers' Trainer. It knows nothing of Viceroy.

One row of its dataset has a label from a larger vocabulary than GPT-2's.
"""

import argparse
import pydoc_data.topics

import datasets
import torch.distributed.checkpoint
import transformers
from torch.distributed.fsdp import fully_shard

parser = argparse.ArgumentParser()
parser.add_argument("--bad-row", type=int, default=11, help="even rows are rank 0's, odd rank 1's")
parser.add_argument("--fsdp", action="store_true")
options = parser.parse_args()

MODEL, LENGTH = "openai-community/gpt2", 32
arguments = transformers.TrainingArguments(
    "output",
    per_device_train_batch_size=1,
    train_sampling_strategy="sequential",
    eval_strategy="steps",
    eval_steps=2,
    save_steps=4,
    logging_steps=1,
    report_to="none",
    disable_tqdm=True,
    use_cpu=True,
    ddp_backend="gloo",
    ddp_find_unused_parameters=False,
)
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
with arguments.main_process_first():
    if arguments.process_index == 0:
        tokens = tokenizer(pydoc_data.topics.topics["execmodel"][:4000])["input_ids"]
        rows = [tokens[at : at + LENGTH] for at in range(0, 24 * LENGTH, LENGTH)]
        labels = [list(row) for row in rows]
        labels[options.bad_row][7] = 50_300
        datasets.Dataset.from_dict({"input_ids": rows, "labels": labels}).save_to_disk("data")
data = datasets.load_from_disk("data").train_test_split(2, shuffle=False)
model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)


class Tuner(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        outputs = model(inputs["input_ids"], use_cache=False)
        logits, labels = outputs.logits[:, :-1].flatten(0, 1), inputs["labels"][:, 1:].flatten()
        loss = torch.nn.functional.cross_entropy(logits, labels)
        return (loss, outputs) if return_outputs else loss


class ShardedTuner(Tuner):
    """Trainer applies FSDP itself only on GPUs."""

    def __init__(self, model, *args, **kwargs):
        for module in [*model.transformer.h, model]:
            fully_shard(module)
        super().__init__(model, *args, **kwargs)
        self.accelerator.prepare_model = lambda model, **_: model

    def _save_checkpoint(self, model, trial):
        folder = f"output/checkpoint-{self.state.global_step}"
        torch.distributed.checkpoint.save(model.state_dict(), checkpoint_id=folder)


tuner = (ShardedTuner if options.fsdp else Tuner)(
    model, arguments, train_dataset=data["train"], eval_dataset=data["test"]
)
tuner.train()
