"""Actors, their traces and a notebook, in VS Code."""

import json
import re

import pytest
from playwright.sync_api import expect

from dap_client import line_of
from kernel_client import Kernel
from recorded_job import LEDGER, record

# The first test's time includes loading the editor, which takes minutes on a busy machine.
pytestmark = pytest.mark.timeout(900)

TRAIN = """\
from viceroy.actor import Actor, current_rank, endpoint, this_host


class Trainer(Actor):
    def __init__(self):
        self.rank = current_rank().rank
        self.weight = 1.0

    @endpoint
    def step(self, rate):
        batch = [self.rank + 0.5 * index for index in range(4)]
        loss = sum((self.weight * x - 1) ** 2 for x in batch)
        self.weight -= rate * loss
        return loss


procs = this_host().spawn_procs({"hosts": 2, "gpus": 8})
trainers = procs.spawn("trainers", Trainer)
for step in range(2):
    losses = trainers.step.call(0.001).get()
print("trained", len(losses), "ranks")
"""

CELL = """\
import ctypes, time
from viceroy.actor import Actor, current_rank, endpoint, this_host

class Loader(Actor):
    @endpoint
    def load(self, stall):
        shard = f"shard-{current_rank().rank}"
        if stall and shard == "shard-2":
            print("stalling", flush=True)
            time.sleep(600)
        return shard

loaders = this_host().spawn_procs({"gpus": 4}).spawn("loaders", Loader)
loaders.load.call(False).get();"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workspace") / "job"
    folder.mkdir()
    (folder / "train.py").write_text(TRAIN)
    cell = {"cell_type": "code", "source": CELL, "metadata": {}, "outputs": []}
    metadata = {"language_info": {"name": "python"}}
    notebook = {"nbformat": 4, "nbformat_minor": 2, "metadata": metadata, "cells": [cell]}
    (folder / "load.ipynb").write_text(json.dumps(notebook))
    record(folder)
    return folder


def test_launching_a_script_choosing_ranks_and_stepping(code, page, screenshot):
    line = line_of(TRAIN, "self.weight -=")
    code.open("train.py")
    expect(page.locator(".editor-instance .view-lines")).to_contain_text("Trainer")
    code.go_to(line)
    page.keyboard.press("F9")
    page.keyboard.press("F5")

    code.expect_frame(line)
    expect(code.row("Call Stack", "and 15 more")).to_be_visible()
    code.unfold("Meshes")
    expect(code.row("Meshes", "ranks 0-15")).to_contain_text("paused")

    code.command("Viceroy: Choose Ranks")
    code.answer("Ranks on which breakpoints stop", "trainers hosts=1,gpus=2:5")
    code.tool("Continue")
    expect(code.row("Meshes", "ranks 10-12")).to_contain_text("paused")
    expect(code.row("Meshes", "ranks 0-9,13-15")).to_contain_text("idle")
    for title in ("Watch", "Breakpoints"):
        code.unfold(title, False)
    code.row("Meshes", "ranks 10-12").click()
    code.row("Meshes", "rank 11").click()
    expect(code.row("Variables", "batch")).to_contain_text("[11.0, 11.5")

    code.command("Viceroy: Step the Group or One Rank")
    code.choose("What a step moves", "One rank")
    code.tool("Step Over")
    code.expect_frame(line + 1)
    expect(code.row("Meshes", "ranks 10,12")).to_contain_text(f"line {line}")
    expect(code.row("Meshes", "rank 11")).to_contain_text(f"line {line + 1}")
    expect(code.row("Variables", "batch")).to_contain_text("[11.0, 11.5")
    code.uncover_tabs()
    screenshot("vscode-ranks")

    code.command("Viceroy: Step the Group or One Rank")
    code.choose("What a step moves", "The group")
    code.tool("Continue")
    expect(page.locator(".repl")).to_contain_text("trained 16 ranks")


def test_opening_a_trace_replays_it_forwards_and_backwards(code, page, screenshot):
    code.open("rank1.vtrace")
    expect(page.locator(".exception-widget")).to_contain_text("ZeroDivisionError")
    code.command("View: Show Run and Debug")
    code.expect_frame(line_of(LEDGER, "# fails"))

    code.tool("Jump to a Recorded Message")
    code.choose("Jump to the start", "2 add")
    code.expect_frame(line_of(LEDGER, "# adds"))
    expect(code.row("Variables", "amount")).to_contain_text("2")

    code.tool("Step Back")
    code.expect_frame(line_of(LEDGER, "# fails"))
    expect(code.row("Variables", "amount")).to_contain_text("1")
    code.uncover_tabs()
    screenshot("vscode-replay")
    code.tool("Continue")
    expect(page.locator(".exception-widget")).to_be_visible()


def test_a_breakpoint_in_a_notebook_and_stacks_of_a_busy_kernel(code, page, screenshot):
    with Kernel() as kernel:
        kernel.run(CELL)
        code.open("load.ipynb")
        expect(page.locator(".statusbar")).to_contain_text("Cell 1 of 1")
        page.locator(".view-line", has_text="return shard").get_by_text("return").click()
        code.command("Viceroy: Break Here on Some Ranks")
        code.answer("Ranks that stop at line", "loaders 0,3")
        code.command("View: Show Run and Debug")
        code.command("Viceroy: Attach to a Script or Kernel")
        choice = code.picker.filter(has_text="Which script or kernel?", visible=True)
        expect(choice.or_(code.row("Call Stack", "loaders gpus=3"))).to_be_visible()
        if choice.count():
            code.pick(str(kernel.pid))
        expect(code.row("Call Stack", "loaders gpus=3")).to_be_visible()

        waiting = kernel.start("loaders.load.call(True).get()")
        code.expect_frame(line_of(CELL, "return shard"))
        code.unfold("Meshes")
        expect(code.row("Meshes", "ranks 0,3")).to_contain_text("paused")
        expect(code.row("Variables", "shard")).to_contain_text(re.compile("shard-[03]"))
        expect(page.locator(".notebook-editor .debug-top-stack-frame-line").first).to_be_visible()
        expect(code.row("Meshes", "rank 2")).to_contain_text("in load")
        code.tool("Continue")
        kernel.wait_until(lambda: "stalling" in waiting.stdout)
        kernel.interrupt()
        kernel.finish(waiting)

        # This sleeps with the GIL held. Its output is written without Python's help.
        busy = kernel.start("c = ctypes.PyDLL(None); c.write(1, b'holding\\n', 8); c.sleep(600)")
        kernel.wait_until(lambda: "holding" in busy.stdout)
        for title in ("Variables", "Watch", "Breakpoints"):
            code.unfold(title, False)
        code.command("Viceroy: Show Stacks of All Ranks")
        expect(code.row("Mesh Stacks", "loaders rank 2")).to_be_visible()
        expect(code.row("Mesh Stacks", "Loader.load")).to_contain_text(
            f":{line_of(CELL, 'time.sleep')}"
        )
        code.uncover_tabs()
        screenshot("vscode-stacks")
        kernel.manager.shutdown_kernel(now=True)
        expect(page.locator(".debug-toolbar")).to_be_hidden()


@pytest.mark.exhaustive
def test_a_trace_that_is_cut_off_says_so(code, page, folder, screenshot):
    (folder / "cut.vtrace").write_bytes((folder / "rank1.vtrace").read_bytes()[:-100])
    code.open("cut.vtrace")
    expect(page.locator(".notifications-toasts")).to_contain_text("it is cut off")
    screenshot("vscode-cut-off")
