"""A torchrun script in an editor. The checks share one job, since each would import torch."""

import re
import time

import psutil
import pytest

from dap_client import TIMEOUT, Client, Refused, line_of
from viceroy.history import history

TRAIN = """\
import time
import torch
import torch.distributed as dist

def forward(batch):
    hidden = batch + 1  # before
    return model(hidden)  # fails

dist.init_process_group("gloo")
rank, is_ready = dist.get_rank(), False
model = torch.nn.Linear(4, 2)
loss = torch.tensor(rank + 0.5)
dist.barrier()
total = loss.clone()  # first
dist.all_reduce(total)  # second
print(f"total {total.item()}\\n", end="")
while rank == 1 and not is_ready:
    time.sleep(0.05)
dist.barrier()  # hangs
forward(torch.ones(3, 4 + rank))
dist.barrier()
"""
FIRST, SECOND, HANGS, BEFORE, FAILS = (
    line_of(TRAIN, f"# {word}") for word in ("first", "second", "hangs", "before", "fails")
)


def frame_in_view(dap, thread):
    """The one in which VS Code shows an exception."""
    frames = dap.request("stackTrace", threadId=thread)["stackFrames"]
    return next(each for each in frames if each["source"].get("presentationHint") != "deemphasize")


def states(dap):
    [mesh] = dap.request("viceroy/meshes")["meshes"]
    return {each["label"]: (each["state"], each["tone"]) for each in mesh["groups"]}


def check_only_the_chosen_rank_stops(dap, job):
    dap.begin(
        "launch", program=str(job), nprocPerNode=2, ranks="1", env={"VICEROY_STALL_SECONDS": "3"}
    )
    _, absent = dap.set_breakpoints(job, FIRST, {"line": SECOND, "condition": "@7"})
    dap.request("setExceptionBreakpoints", filters=["uncaught"])
    dap.request("configurationDone")
    thread = dap.stops()["rank 1"]
    assert list(dap.threads().values()) == ["controller", "rank 0", "rank 1"]
    changed = dap.event("breakpoint")["breakpoint"]
    assert (changed["id"], changed["verified"]) == (absent["id"], False)
    assert "rank 7 is out of range: there are 2" in changed["message"]

    [point] = dap.set_breakpoints(job, {"line": SECOND, "condition": "@rank 1"})
    assert point["verified"]
    dap.request("continue", threadId=thread)
    assert dap.top(dap.stops()["rank 1"])["line"] == SECOND
    return thread


def check_the_console_reaches_a_running_rank(dap, thread):
    zero, one = dap.evaluate(thread, "@all loss.item()", "repl").split("\n")
    assert zero.startswith("rank 0: 0.5") and one == "rank 1: 1.5"
    assert dap.evaluate(thread, "@0 rank + 10", "repl").startswith("rank 0: 10")
    with pytest.raises(Refused, match="rank 7 is out of range"):
        dap.evaluate(thread, "@7 loss", "repl")
    assert [stop["threadId"] for stop in dap.events("stopped")] == [thread] * 2
    [mesh] = dap.request("viceroy/meshes")["meshes"]
    assert "gpus" not in str(mesh)
    assert {each["label"]: each["state"] for each in mesh["groups"]}["rank 0"] != "paused"

    assert "[ 8,  9, 10, 11]" in dap.evaluate(thread, "torch.arange(12).view(3, 4)", "repl")
    assert "\n" not in dap.evaluate(thread, "torch.arange(12_000)", "repl")
    assert (
        dap.evaluate(thread, "loss", "repl") == "Tensor(1.5, shape=(), dtype=float32, device=cpu)"
    )
    dap.evaluate(thread, "layers = torch.nn.Sequential(model)", "repl")
    assert dap.variables(dap.locals(thread))["layers"]["value"].startswith(
        "Sequential( (0): Linear"
    )
    dap.evaluate(thread, "total += 40", "repl")
    dap.request("continue", threadId=thread)
    dap.wait_for_output("total 42.0")


def check_a_hang_is_diagnosed_and_paused(dap):
    while f":{HANGS}" not in (found := dap.event("viceroy/diagnosis")["findings"][0])["message"]:
        continue
    assert (found["ranks"], found["victims"]) == ([1], [0])
    wanted = {"rank 0": ("waiting", "info"), "rank 1": ("hung", "bad")}
    deadline = time.monotonic() + TIMEOUT
    while (shown := states(dap)) != wanted:  # A reading of a stalled job is kept for a while.
        assert time.monotonic() < deadline, shown
        time.sleep(0.2)
    dap.request("pause", threadId=1)
    threads = dap.stops(2)
    assert frame_in_view(dap, threads["rank 0"])["line"] == HANGS
    dap.evaluate(threads["rank 1"], "is_ready = True", "repl")
    dap.request("continue", threadId=threads["rank 1"])


def check_an_error_in_torch_is_shown_at_the_users_line(dap):
    thread = dap.event("stopped", reason="exception")["threadId"]
    assert frame_in_view(dap, thread)["line"] == FAILS
    error = dap.request("exceptionInfo", threadId=thread)
    assert "cannot be multiplied" in error["description"]
    folded = r"in forward\n.*\n  \[\d+ frames in libraries\]\n  File .*linear\.py"
    assert re.search(folded, error["details"]["stackTrace"])
    return thread


def test_a_script_is_debugged_through_a_breakpoint_a_hang_and_an_error(dap, script):
    thread = check_only_the_chosen_rank_stops(dap, script(TRAIN))
    check_the_console_reaches_a_running_rank(dap, thread)
    check_a_hang_is_diagnosed_and_paused(dap)
    dap.request("continue", threadId=check_an_error_in_torch_is_shown_at_the_users_line(dap))
    assert dap.event("exited") == {"exitCode": 1}
    assert re.search(r"viceroy replay \S+\.vtrace", dap.output())
    runs = {run["pid"]: run for run in history().to_json()["runs"]}
    run = runs[dap.events("process")[0]["systemProcessId"]]
    assert run["command"].startswith("viceroy run --nproc-per-node 2 ") and run["traces"]


@pytest.mark.exhaustive
def test_the_first_step_back_from_an_error_in_torch_moves(dap, script):
    job = script(TRAIN.replace("dist.get_rank(), False", "dist.get_rank(), True"))
    dap.begin("launch", program=str(job), nprocPerNode=2)
    dap.request("configurationDone")
    dap.event("exited")
    replay = Client()
    try:
        replay.begin("launch", trace=re.search(r"viceroy replay (\S+)", dap.output())[1])
        replay.request("configurationDone")
        thread = check_an_error_in_torch_is_shown_at_the_users_line(replay)
        replay.request("stepBack", threadId=thread)
        assert replay.event("stopped")["reason"] == "step"
        assert replay.top(thread)["line"] == BEFORE
    finally:
        replay.close()


@pytest.mark.exhaustive
def test_any_command_is_watched_and_ends_with_the_editor(dap, script):
    job = script(TRAIN)
    shell = script(f"torchrun --standalone --nproc-per-node 2 {job}\necho after", "run.sh")
    dap.begin("launch", command=f"sh {shell}", ranks="0")
    dap.set_breakpoints(job, FIRST)
    dap.request("configurationDone")
    assert dap.evaluate(dap.stops()["rank 0"], "rank") == "0"
    family = psutil.Process(dap.process.pid).children(recursive=True)
    dap.request("disconnect")
    assert not psutil.wait_procs(family, TIMEOUT)[1]
