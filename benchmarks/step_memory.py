"""The most memory that a rank has in a training step, against the estimate of `spmd.plan`, and
with the sequence split and whole.

It is the growth of the kernel's high-water mark from before the model is made. malloc is told to
return large blocks at once, so that this follows the tensors that are alive."""

import contextlib
import ctypes
import gc
import io
import os
import re
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from viceroy import spmd
from viceroy.actor import Actor, endpoint, this_host
from viceroy.spmd import _sizes

M_MMAP_THRESHOLD = -3
PLANS = [(1, 4, 1), (1, 1, 4), (4, 1, 1), (2, 2, 1)]  # pp, dp, tp
#: The model, its width, the samples and their length, and the plans.
CASES = [
    ("llama", 512, 4, 16, PLANS),  # Mostly weights.
    ("llama", 256, 8, 256, PLANS),  # Mostly activations.
    ("gpt2", 256, 8, 256, PLANS[:1]),
]


def build(kind: str, width: int) -> torch.nn.Module:
    sizes = {"num_hidden_layers": 8, "num_attention_heads": 4, "hidden_size": width}
    sizes |= {"vocab_size": 8 * width, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
    with torch.device("meta"):
        if kind == "gpt2":  # On a CPU, dropout in attention would store all the scores.
            return GPT2LMHeadModel(GPT2Config(attn_pdrop=0, n_positions=256, **sizes))
        return LlamaForCausalLM(LlamaConfig(intermediate_size=width * 11 // 4, **sizes))


def status(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


class Rank(Actor):
    @endpoint
    def measure(self, kind: str, width: int, batch: int, length: int, split: bool = True) -> int:
        libc, mesh = ctypes.CDLL(None), spmd.device_mesh()
        libc.mallopt(M_MMAP_THRESHOLD, 16 << 10)
        torch.set_num_threads(1)
        gc.collect()
        libc.malloc_trim(0)
        before = status("VmRSS")
        with contextlib.redirect_stdout(io.StringIO()):
            model = spmd.parallelize(build(kind, width), mesh, split_sequence=split)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)  # As on a GPU.
        tokens = torch.zeros(batch // mesh["dp"].size(), length, dtype=torch.long)
        Path("/proc/self/clear_refs").write_text("5")
        for each in (tokens[:, :2], tokens):  # The first step makes Adam's state.
            spmd.forward_backward(model, lambda x: model(x, labels=x).loss, each)
            optimizer.step()
            optimizer.zero_grad()
        return status("VmHWM") - before


def main() -> None:
    os.environ["VICEROY_RECORD"] = "off"
    procs = this_host().spawn_procs({"all": 4})
    for pp, dp, tp in PLANS:
        shaped = procs.split(all=("pp", "dp", "tp"), pp=pp, dp=dp, tp=tp)
        ranks = shaped.spawn("ranks", Rank)
        for kind, width, batch, length, plans in CASES:
            if (pp, dp, tp) not in plans:
                continue
            ranks.measure.call(kind, 32, batch, 16).get()  # For what torch loads at first use.
            peak = max(ranks.measure.call(kind, width, batch, length).get().values())
            sized = _sizes.Sizes(build(kind, width))
            estimate = sized.memory(pp, dp, tp, batch, length)
            line = f"{kind} {width}, {batch}x{length} tokens, pp={pp} dp={dp} tp={tp}: "
            line += f"{peak >> 20} MiB, estimated at {estimate / peak:.2f} times that"
            if tp == 4 and length > 16:
                whole = max(ranks.measure.call(kind, width, batch, length, False).get().values())
                line += f"; {peak / whole:.2f} of the {whole >> 20} MiB with a whole sequence"
            print(line, flush=True)
        ranks.stop().get()
    procs.stop().get()


if __name__ == "__main__":
    main()
