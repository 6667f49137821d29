"""The magics on a real kernel, and the commands against that kernel."""

import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from daemons import until
from kernel_client import Kernel, plain

TRAINER = """\
import os, time, torch, torch.distributed as dist
from viceroy import debug
from viceroy.actor import Actor, current_rank, endpoint, this_host
from viceroy.spmd import setup_torch_elastic_env

class Trainer(Actor):
    @endpoint
    def join(self):
        dist.init_process_group("gloo")
        self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))

    @endpoint
    def step(self):
        loss = self.model(torch.ones(4)).sum()
        if current_rank().rank != 2:
            loss.backward()

    @endpoint
    def wait_for(self, path):
        while current_rank().rank == 1 and not os.path.exists(path):
            time.sleep(0.05)

procs = this_host().spawn_procs({"gpus": 4})
setup_torch_elastic_env(procs)
trainers = procs.spawn("trainers", Trainer)
waiters = procs.spawn("waiters", Trainer)
trainers.join.call().get()
trainers.step.broadcast()
def hung(groups):
    shape = [(group.ranks, bool(group.frames), group.running) for group in groups]
    return shape == [([2], False, []), ([0, 1, 3], True, [])]
while not hung(debug.stacks(trainers).groups):
    time.sleep(0.1)
"""


@pytest.fixture(scope="module")
def kernel():
    """Its four DDP ranks hang, because rank 2 has skipped a backward pass."""
    with Kernel(setup=TRAINER) as kernel:
        yield kernel


def command(kernel, *words):
    return [sys.executable, "-m", "viceroy", *words, "--controller", str(kernel.pid)]


def run(kernel, *words):
    return subprocess.run(command(kernel, *words), capture_output=True, text=True, timeout=120)


def test_a_skipped_collective_shows_as_two_groups(kernel):
    def stalled():  # A short wait in a collective is part of running.
        (shown,) = kernel.run("%stacks").displays
        return ": waiting" in shown["text/plain"] and shown

    shown = until(stalled, "the stall")
    lines = shown["text/plain"].splitlines()
    assert lines[:4] == [
        "trainers: 4 ranks in 2 groups",
        "├─ rank 2: idle (in no endpoint)",
        "└─ ranks 0,1,3: waiting",
        "     Trainer.step (Cell In[1]:16)  loss.backward()",
    ]
    assert "viceroy/" not in shown["text/plain"]
    assert "loss.backward()" in shown["text/html"] and "<script" not in shown["text/html"]


def test_native_frames_reach_into_torch(kernel):
    text = kernel.run("%stacks trainers 0:2 --native --locals").result
    assert text.startswith("trainers: 2 ranks in 1 group") and "loss = <Tensor>" in text
    assert text.index("Tensor.backward") < text.index("c10d::Reducer::finalize_backward")


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("%stacks nobody", "no mesh named 'nobody'"),
        ("%stacks trainers 9", "9"),
        ("%stacks --profile 0", "seconds must be above 0"),
        ("%stacks --profile 1 --locals", "cannot be combined"),
        ("%top --interval 0", "the interval must be"),
        ("%top nobody", "no mesh named 'nobody'"),
        ("%mesh trainers", "takes no arguments"),
    ],
)
def test_bad_input_is_a_usage_error(kernel, line, complaint):
    error = kernel.execute(line).error
    assert error["ename"] == "UsageError" and complaint in error["evalue"]


def test_top_updates_in_place_and_progress_counts_answers(kernel, tmp_path):
    top = kernel.run("%top waiters --interval 0.25")
    call = kernel.start(f"waiters.wait_for.call({str(tmp_path / 'go')!r}).get(); None")

    def shown(cell, words):
        cells = [cell] if cell is call else [top, call]  # An update may belong to either.
        return any(words in data["text/plain"] for each in cells for data in each.displays)

    kernel.wait_until(lambda: shown(top, "waiters: 4 ranks (1 running, 3 idle)"))
    kernel.wait_until(lambda: shown(call, "waiters.wait_for: 3 of 4 ranks have answered"))
    (tmp_path / "go").touch()
    kernel.finish(call)
    kernel.run("%top --stop")
    assert len(top.contents("display_data")) == 1
    (progress,) = [shown["transient"] for shown in call.contents("display_data")]
    updates = [u for u in call.contents("update_display_data") if u["transient"] == progress]
    assert updates[-1]["data"] == {"text/plain": ""}
    threads = kernel.run("import threading; [thread.name for thread in threading.enumerate()]")
    assert "viceroy-top" not in threads.result


def test_commands_report_on_the_kernel(kernel):
    assert "Trainer.step (Cell In[1]:16)  loss.backward()" in run(kernel, "stacks").stdout
    assert "└─ waiters: 4 Trainer actors" in run(kernel, "mesh").stdout
    assert "rank 2 idle" in kernel.run("%mesh").result
    assert "trainers rank 2 spends 100% of the time idle" in run(kernel, "stacks", "-p", "2").stdout
    refused = run(kernel, "stacks", "nobody")
    assert refused.returncode == 2 and "no mesh named 'nobody'" in refused.stderr


def test_top_on_a_terminal_redraws_until_interrupted(kernel):
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command(kernel, "top", "-i", "0.25"), stdout=theirs, env=env) as top:
        os.close(theirs)
        seen = b""
        while seen.count(b"As of") < 2:
            seen += os.read(ours, 65536)
        top.send_signal(signal.SIGINT)
    os.close(ours)
    assert top.returncode == 0 and "trainers.step" in plain(seen.decode(errors="replace"))


def test_commands_work_while_a_cell_keeps_the_gil(kernel, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    cell = kernel.start(
        f"import ctypes; fd = os.open({str(fifo)!r}, os.O_RDONLY)\n"
        "ctypes.PyDLL(None).read(fd, ctypes.create_string_buffer(1), 1)"
    )
    with open(fifo, "w"):
        groups = json.loads(run(kernel, "stacks", "trainers", "--json").stdout)["groups"]
        ranks = json.loads(run(kernel, "top", "trainers", "--json").stdout)["ranks"]
    kernel.finish(cell)
    assert [group["ranks"] for group in groups] == [[2], [0, 1, 3]]
    assert groups[1]["frames"][0]["place"] == "Cell In[1]:16"
    assert [rank["state"] for rank in ranks] == ["waiting", "waiting", "idle", "waiting"]
