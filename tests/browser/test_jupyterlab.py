"""The kernel and its debugger in JupyterLab, used as a person would."""

import pytest
from playwright.sync_api import expect


def test_a_days_work(page, open_notebook, screenshot):
    notebook = open_notebook(
        "work.ipynb",
        "import ipywidgets\n_ = ipywidgets.interact(lambda n: print(n * n), n=(0, 12))",
        "from tqdm.auto import tqdm\nimport matplotlib.pyplot as plt\n"
        "plt.figure(figsize=(4, 1.5)); plt.plot([n * n for n in tqdm(range(9))]);",
        "import time\nprint('hello', input('name?'))\ntime.sleep(1000)",
    )
    notebook.run(0)
    expect(notebook.output(0)).to_contain_text("36")
    notebook.output(0).locator(".noUi-handle").press("ArrowRight")
    expect(notebook.output(0)).to_contain_text("49")
    expect(notebook.output(0)).not_to_contain_text("36")

    notebook.run(1)
    expect(notebook.output(1)).to_contain_text("9/9")
    expect(notebook.output(1).locator("img")).to_be_visible()

    notebook.run(2)
    page.locator(".jp-Stdin-input").fill("world")
    page.keyboard.press("Enter")
    expect(notebook.output(2)).to_contain_text("hello world")
    notebook.command("notebook:interrupt-kernel")
    expect(notebook.output(2)).to_contain_text("KeyboardInterrupt")
    screenshot("jupyterlab-work")


TRAINER = """import torch
from viceroy.actor import Actor, current_rank, endpoint, this_host

class Trainer(Actor):
    def loss(self, batch):
        errors = (batch - 2) ** 2
        mean = errors.mean().item()
        return mean

    @endpoint
    def step(self, lr):
        batch = torch.arange(4.0) + current_rank().rank
        return lr * self.loss(batch)

trainers = this_host().spawn_procs({"gpus": 4}).spawn("trainers", Trainer)
trainers"""

CALL = """losses = trainers.step.call(lr=0.5).get()
total = sum(losses.values())
total"""


def test_a_click_in_the_gutter_stops_the_ranks_and_then_the_cell(page, open_notebook, screenshot):
    notebook = open_notebook("train.ipynb", TRAINER, CALL)
    notebook.run(0)
    expect(notebook.output(0)).to_contain_text("ActorMesh")
    page.locator(".jp-DebuggerBugButton").click()
    frames = page.locator(".jp-DebuggerCallstack-body li")
    variables = page.locator(".jp-DebuggerVariables-body:visible")
    expect(variables).to_contain_text("trainers")

    edge = page.locator("#jp-right-stack").bounding_box()["x"]
    page.mouse.move(edge - 1, 600)
    page.mouse.down()
    page.mouse.move(edge - 280, 600)
    page.mouse.up()
    notebook.click_gutter(0, line=7)
    notebook.click_gutter(1, line=3)
    notebook.run(1)
    expect(frames).to_contain_text(["loss [trainers ranks 0-3]", "step [trainers ranks 0-3]"])
    expect(frames.first).to_contain_text("Cell [1]")
    expect(variables).to_contain_text("float32")
    expect(page.get_by_role("combobox", name="Scope")).to_contain_text("of trainers rank 0")
    expect(notebook.cell(0).locator(".jp-DebuggerEditor-highlight")).to_contain_text(
        "mean = errors"
    )

    page.keyboard.press("F10")
    expect(notebook.cell(0).locator(".jp-DebuggerEditor-highlight")).to_contain_text("return mean")
    expect(variables).to_contain_text("1.5")
    screenshot("jupyterlab-ranks")
    frames.nth(1).click()
    expect(variables).to_contain_text("lr")

    page.keyboard.press("F9")
    expect(frames).to_contain_text(["<module>"])
    expect(variables).to_contain_text("total7")
    page.reload()
    expect(frames).to_contain_text(["<module>"])
    notebook.command("debugger:continue")
    expect(frames).to_have_count(0)
    expect(page.get_by_text("Viceroy | Idle")).to_be_visible()


FAULTY = """import os, threading
from viceroy.actor import Actor, current_rank, endpoint, this_host

class Worker(Actor):
    @endpoint
    def share(self, total):
        left = total - current_rank().rank
        return 1 / left

    @endpoint
    def hang(self):
        if current_rank().rank == 1:
            threading.Event().wait()

    @endpoint
    def die(self):
        if current_rank().rank == 1:
            os.kill(os.getpid(), 9)

workers = this_host().spawn_procs({"gpus": 2}).spawn("workers", Worker)
workers.share.call(4).get()"""


def answer(page, text):
    """JupyterLab keeps an answered box for a moment, beside the next one."""
    box = page.wait_for_selector(".jp-Stdin-input")
    box.fill(text)
    box.press("Enter")
    page.wait_for_function("box => !box.isConnected", arg=box)


def test_an_errors_buttons_debug_it_and_replay_it(page, open_notebook):
    notebook = open_notebook("buttons.ipynb", FAULTY.replace("call(4)", "call(1)"))
    notebook.run(0)
    notebook.output(0).get_by_role("button", name="Debug").click()
    answer(page, "p 'left is', left")
    expect(notebook.output(1)).to_contain_text("('left is', 0)")
    answer(page, "q")
    expect(page.get_by_text("Viceroy | Idle")).to_be_visible()
    notebook.output(0).get_by_role("button", name="Replay").press("Enter")
    expect(notebook.output(1)).to_contain_text("workers rank 1 raised in message 1 (share)")


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
def test_a_replays_prompt_and_the_debuggers_panel_name_its_rank(page, open_notebook, screenshot):
    page.set_viewport_size({"width": 1400, "height": 1600})
    cells = ["%replay", FAULTY.replace("call(4)", "call(1)"), "%replay --pdb"]
    notebook = open_notebook("replay.ipynb", *cells)
    notebook.run(0)
    expect(notebook.output(0)).to_contain_text("nothing has failed in this notebook")
    notebook.run(1)
    expect(notebook.output(1)).to_contain_text("ZeroDivisionError")
    page.locator(".jp-DebuggerBugButton").click()
    expect(page.locator(".jp-DebuggerVariables-body:visible")).to_contain_text("workers")
    notebook.run(2)
    expect(page.locator(".jp-DebuggerCallstack-body li").first).to_contain_text("workers rank 1")
    expect(page.get_by_role("combobox", name="Scope")).to_contain_text("of workers rank 1")
    answer(page, "p 'left is', left")
    expect(notebook.output(2)).to_contain_text("('left is', 0)")
    screenshot("jupyterlab-replay")
    answer(page, "q")
    expect(page.get_by_text("Viceroy | Idle")).to_be_visible()
    expect(notebook.output(2)).not_to_contain_text("rank 0")
    expect(notebook.output(2)).not_to_contain_text("nterrupt")


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
def test_a_hang_has_one_card_and_a_death_one_report(page, open_notebook, screenshot):
    page.set_viewport_size({"width": 1200, "height": 2000})
    again = 'workers = this_host().spawn_procs({"gpus": 2}).spawn("workers", Worker)'
    cells = [FAULTY, "%top workers", "workers.die.call().get()", again, "workers.hang.call().get()"]
    notebook = open_notebook("faults.ipynb", *cells)
    notebook.run(0)
    expect(notebook.output(0).locator("tbody tr")).to_contain_text(["0.25", "0.333"])

    notebook.run(1)
    notebook.run(2)
    expect(notebook.output(2).get_by_role("button")).to_have_text(["Debug", "Replay"])
    expect(notebook.output(1)).to_contain_text("1 dead")
    notebook.run(3)
    expect(notebook.output(1)).to_contain_text("2 idle")

    notebook.run(4)
    expect(notebook.output(4).locator(".card")).to_contain_text("rank 1")
    expect(notebook.output(1)).to_contain_text("1 hung")
    expect(notebook.output(4)).to_contain_text("again by itself: %replay")
    notebook.command("notebook:interrupt-kernel")
    expect(notebook.output(4)).to_contain_text("KeyboardInterrupt")
    expect(notebook.output(4).locator(".card")).to_have_count(1)
    expect(page.locator(".jp-OutputArea-output", has_text="SIGKILL")).to_have_count(1)
    for theme in ("Dark", "Light"):
        change = "theme => jupyterapp.commands.execute('apputils:change-theme', {theme})"
        page.evaluate(change, f"JupyterLab {theme}")
        expect(page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {theme}")
        expect(page.locator("#jupyterlab-splash")).to_be_hidden()
        screenshot(f"jupyterlab-faults-{theme.lower()}")
