"""Transformers' Trainer on an Arrow dataset, with evaluation, checkpoints and TensorBoard.

Its words: `prepare`, `peft`, `stream`, `resume`."""

import sys

import datasets
import plant
import torch
import transformers

if "prepare" in sys.argv:
    config = transformers.GPT2Config(
        vocab_size=4096,
        n_positions=8,
        n_embd=32,
        n_head=2,
        n_layer=1,
        bos_token_id=0,
        eos_token_id=0,
    )
    transformers.GPT2LMHeadModel(config).save_pretrained("pretrained")
    rows = datasets.Dataset.from_dict({"input_ids": torch.randint(4096, (40, 8))})
    rows.save_to_disk("arrow")
    rows.to_parquet("rows.parquet")
    sys.exit()


class Tuner(transformers.Trainer):
    def compute_loss(self, model, inputs, **options):
        found = super().compute_loss(model, inputs, **options)
        if model.training:
            plant.check(self.state.global_step, found)
        return found


def labelled(row):
    return {"labels": row["input_ids"]}


model = transformers.AutoModelForCausalLM.from_pretrained("pretrained")
if "peft" in sys.argv:
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(r=2, fan_in_fan_out=True))
rows = datasets.load_from_disk("arrow").map(labelled).train_test_split(8, seed=0)
if "stream" in sys.argv:
    stream = datasets.load_dataset("parquet", data_files="rows.parquet", streaming=True)["train"]
    rows["train"] = stream.shuffle(seed=0, buffer_size=4).map(labelled)
arguments = transformers.TrainingArguments(
    "output",
    per_device_train_batch_size=2,
    max_steps=30,
    eval_strategy="steps",
    eval_steps=2,
    save_steps=4,
    save_total_limit=2,
    logging_steps=3,
    report_to="tensorboard",
    use_cpu=True,
    ddp_backend="gloo",
    ddp_find_unused_parameters=False,
    disable_tqdm=True,
)
# Trainer loads its optimizer to the device "cpu:0", which torch does not know by itself.
torch.serialization.register_package(99, lambda _: None, lambda storage, _: storage)
tuner = Tuner(model, arguments, train_dataset=rows["train"], eval_dataset=rows["test"])
tuner.train(resume_from_checkpoint="resume" in sys.argv)
