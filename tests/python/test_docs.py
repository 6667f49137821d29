"""The manual is true: its samples run and its links lead somewhere.

Each page's `python` blocks run in order, as the cells of one kernel in an empty folder. A block
that cannot run here, as one that needs a cluster, begins with "```python fragment", and is only
compiled.
"""

import ast
import re
from pathlib import Path

import pytest
from IPython.core.inputtransformer2 import TransformerManager

from kernel_client import Kernel

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])

TRAINERS = """
import logging, types
import viceroy
from viceroy import debug
from viceroy.actor import Actor, ActorError, current_rank, endpoint, this_host

class Trainer(Actor):
    steps = 7
    model = types.SimpleNamespace(parameters=list)

    @endpoint
    def step(self, lr=0.1):
        assert not FAILS or current_rank().rank != 3
        return lr

procs = this_host().spawn_procs({"gpus": 4})
trainers = procs.spawn("trainers", Trainer)
"""
HUNG_TRAINERS = """
import torch.distributed as dist
from viceroy import debug
from viceroy.actor import Actor, endpoint, this_host
from viceroy.spmd import setup_torch_elastic_env

class Trainer(Actor):
    @endpoint
    def train(self, step):
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() != 2:
            dist.barrier()

procs = this_host().spawn_procs({"gpus": 4})
setup_torch_elastic_env(procs)
trainers = procs.spawn("trainers", Trainer)
next(iter(trainers.train.stream(7))).get()
"""
# What a page takes for granted, and what must be true after its samples.
AROUND = {
    "README.md": ("", "all(each.get(60) for each in pending)"),
    "debugging.md": (f"FAILS = False{TRAINERS}", "pending.get(60).values() == [0.1, 0.1, 0.1, 0]"),
    "diagnosis.md": (HUNG_TRAINERS, "finding.kind == 'missing_from_collective'"),
    "output.md": (f"FAILS = False{TRAINERS}", "True"),
    "replay.md": (f"FAILS = True{TRAINERS}", "True"),
    "stacks.md": (HUNG_TRAINERS, "odd.ranks == [2]"),
}


def blocks(page, fence):
    return re.findall(rf"^```{fence}\n(.*?)^```", page.read_text(), re.S | re.M)


def having(fence):
    pages = [page for page in PAGES if blocks(page, fence)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@having("python")
def test_samples_run(page, tmp_path):
    before, after = AROUND.get(page.name, (None, "True"))
    with Kernel(setup=before, cwd=tmp_path) as kernel:
        kernel.setup = None
        for sample in blocks(page, "python"):
            assert "Unhandled fault" not in kernel.run(sample, answers=["detach"]).stderr
        assert kernel.run(after).result == "True"


@having("python fragment")
def test_fragments_are_python(page):
    for fragment in blocks(page, "python fragment"):
        assert ast.parse(TransformerManager().transform_cell(fragment)).body


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text(), flags=re.S | re.M)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
