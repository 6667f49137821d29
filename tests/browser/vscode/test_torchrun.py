"""A torchrun script in VS Code."""

import json
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from playwright.sync_api import expect

from dap_client import line_of

pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(1800)]

TRAIN = """\
import os, sys, time
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.nn.Linear(4, 2)
loss = torch.tensor(rank + 0.5)
dist.barrier()
out = model(torch.ones(4))  # first
dist.all_reduce(out.detach())  # reduces
print("polling", flush=True)
while rank == 1 and not os.path.exists("ready"):
    time.sleep(0.1)
dist.barrier()  # waits
batch = torch.ones(3, 4 + rank)  # before
model(batch)
dist.barrier()
"""
FIRST, REDUCES, WAITS, BEFORE = (
    line_of(TRAIN, f"# {word}") for word in ("first", "reduces", "waits", "before")
)

# Stands for Microsoft's, which is not in the environment. A file holds the selection.
PYTHON_EXTENSION = """
const fs = require("fs"), file = %s;
const selected = () => ({ path: fs.existsSync(file) ? fs.readFileSync(file, "utf8") : "python" });
exports.activate = () => ({ environments: { getActiveEnvironmentPath: selected } });
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workspace") / "job"
    folder.mkdir()
    (folder / "train.py").write_text(TRAIN)
    return folder


@pytest.fixture(scope="module")
def other_extensions(folder):
    manifest = {"publisher": "ms-python", "name": "python", "version": "1.0.0", "main": "main.js"}
    manifest |= {"engines": {"vscode": "^1.90.0"}, "activationEvents": []}
    selection = json.dumps(str(folder.parent / "selected"))
    with zipfile.ZipFile(package := folder.parent / "python.vsix", "w") as archive:
        archive.writestr("extension/package.json", json.dumps(manifest))
        archive.writestr("extension/main.js", PYTHON_EXTENSION % selection)
    return [package]


@pytest.fixture
def launch(code, page, folder, request):
    def start(**fields):
        name = request.node.name[5:25]
        configuration = {"type": "viceroy", "request": "launch", "name": name, **fields}
        (folder / ".vscode").mkdir()
        (folder / ".vscode/launch.json").write_text(json.dumps({"configurations": [configuration]}))
        code.command("View: Show Run and Debug")
        expect(page.locator(".start-debug-action-item")).to_contain_text(name)
        page.keyboard.press("F5")

    yield start
    shutil.rmtree(folder / ".vscode")


def break_at(code, ranks_by_line):
    code.command("Remove All Breakpoints")
    code.open("train.py")
    expect(code.page.locator(".editor-instance .view-lines")).to_contain_text("init_process_group")
    for line, ranks in ranks_by_line.items():
        code.go_to(line)
        code.command("Viceroy: Break Here on Some Ranks")
        code.answer("Ranks that stop at line", ranks)


def test_from_f5_through_a_hang_and_an_error_to_the_trace(code, page, folder, screenshot):
    break_at(code, {FIRST: "7", REDUCES: "rank 1"})
    page.keyboard.press("F5")
    code.answer("How many ranks run train.py?", "2")
    code.command("View: Show Run and Debug")
    code.expect_frame(REDUCES)
    expect(code.row("Variables", "Locals of rank 1")).to_be_visible()
    expect(code.pane("Call Stack")).not_to_contain_text("gpus")
    unverified = page.locator(".glyph-margin-widgets .codicon-debug-breakpoint-unverified")
    unverified.hover()
    expect(page.get_by_text("rank 7 is out of range: there are 2").first).to_be_visible()

    code.enter("@all loss")
    values = re.compile(r"rank 0: Tensor\(0\.5, .*rank 1: Tensor\(1\.5, ", re.S)
    expect(page.locator(".repl")).to_contain_text(values)
    code.enter("torch.arange(12)")
    expect(page.locator(".repl")).to_contain_text("9, 10, 11]")
    code.unfold("Watch", False)
    code.unfold("Meshes")
    expect(code.row("Meshes", "rank 1")).to_contain_text("paused")
    expect(code.row("Meshes", "rank 0")).to_contain_text("waiting")
    code.tool("Continue")

    expect(code.pane("Diagnosis")).to_contain_text("rank 1: ")
    expect(code.row("Meshes", "rank 1")).to_contain_text("hung")
    code.in_both_themes(screenshot, "vscode-hang")
    code.unfold("Breakpoints", False)
    code.row("Diagnosis", f"train.py:{WAITS}").first.click()
    expect(page.locator(".statusbar")).to_contain_text(f"Ln {WAITS},")
    code.tool("Pause")
    for rank in (0, 1):
        expect(code.row("Call Stack", f"rank {rank}")).to_contain_text("Paused")
    (folder / "ready").touch()
    code.enter("@1 rank + 50")
    expect(page.locator(".repl")).to_contain_text("rank 1: 51")
    code.tool("Continue")

    expect(page.locator(".exception-widget")).to_contain_text("cannot be multiplied")
    (folder / "ready").unlink()
    code.in_both_themes(screenshot, "vscode-error")
    code.command("Remove All Breakpoints")
    code.tool("Continue")
    offer = page.locator(".notifications-toasts").get_by_role("button", name="Replay rank 1")
    expect(offer).to_be_visible()
    screenshot("vscode-offer")
    offer.click()
    expect(page.locator(".exception-widget")).to_contain_text("cannot be multiplied")
    code.clear()

    code.command("Viceroy: Replay a Recent Trace")
    expect(code.picker).to_contain_text("viceroy run --nproc-per-node 2")
    screenshot("vscode-recent")
    page.keyboard.press("Enter")  # The newest. The stall has left one too.
    expect(page.locator(".exception-widget")).to_contain_text("cannot be multiplied")
    code.tool("Step Back")
    code.expect_frame(BEFORE)


def test_a_configuration_is_honoured_with_the_selected_interpreter(code, page, folder, launch):
    environment = folder.parent / "other"
    venv = [sys.executable, "-m", "venv", "--system-site-packages", "--without-pip", environment]
    subprocess.run(venv, check=True)
    (selected := folder.parent / "selected").write_text(str(environment / "bin/python"))
    (folder / ".env").write_text("WORD='from the file'\n")
    try:
        break_at(code, {FIRST: ""})
        fields = {"args": "one 'two words'", "envFile": ".env", "justMyCode": False}
        launch(program="train.py", nprocPerNode=2, ranks="1", **fields)
        code.expect_frame(FIRST)
        expect(code.row("Variables", "Locals of rank 1")).to_be_visible()
        code.enter("os.path.basename(sys.prefix), sys.argv[1:], os.environ['WORD']")
        shown = "('other', ['one', 'two words'], 'from the file')"
        expect(page.locator(".repl")).to_contain_text(shown)
        expect(code.row("Call Stack", "rank 0")).to_contain_text("Running")
        code.tool("Step Into")
        expect(page.locator(".tab.active")).to_contain_text("module.py")
    finally:
        selected.unlink()


def test_a_command_runs_in_the_terminal(code, page, launch):
    break_at(code, {FIRST: "1"})
    command = "torchrun --standalone --nproc-per-node 2 train.py"
    launch(command=command, console="integratedTerminal", python=sys.executable)
    code.expect_frame(FIRST)
    code.tool("Continue")
    expect(page.locator(".xterm-rows")).to_contain_text("polling")


def test_typing_in_the_terminal_reaches_the_program(page, folder, launch):
    (folder / "ask.py").write_text("word = input('word? ')\nprint(word.upper())\n")
    launch(program="ask.py", console="integratedTerminal")
    expect(page.locator(".xterm-rows:visible")).to_contain_text("word?")
    page.locator(".xterm-screen:visible").click()
    page.keyboard.type("typed\n")
    expect(page.locator(".xterm-rows:visible")).to_contain_text("TYPED")


@pytest.fixture
def hung_job(folder):
    command = [sys.executable, "-m", "viceroy", "run", "--nproc-per-node", "2", "train.py"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as job:
        try:
            assert b"polling" in job.stdout.readline()
            yield job
        finally:
            job.terminate()


def choose_if_asked(code, title, job, otherwise):
    choice = code.picker.filter(has_text=title, visible=True)
    expect(choice.or_(otherwise).first).to_be_visible()
    if choice.count():
        code.picker.locator(".monaco-list-row", has_text=f"process {job.pid}").click()


def test_a_hung_job_is_attached_to_and_seen_in_the_dashboard(hung_job, code, page, screenshot):
    code.command("Remove All Breakpoints")
    code.command("View: Show Run and Debug")
    code.command("Viceroy: Show Dashboard")
    choose_if_asked(code, "Which job?", hung_job, page.locator("iframe.webview"))
    panel = page.frame_locator("iframe.webview").frame_locator("#active-frame")
    expect(panel.get_by_label("rank 1: hung")).to_be_visible()
    code.in_both_themes(screenshot, "vscode-dashboard")
    panel.get_by_role("button", name=f"train.py:{WAITS}").first.click()
    expect(page.locator(".statusbar")).to_contain_text(f"Ln {WAITS}, Col 1")
    panel.get_by_role("button", name="Attach").click()
    expect(code.row("Variables", "Locals of rank 1")).to_be_visible()
    screenshot("vscode-dashboard-attached")

    # Another rank is shown in the same session.
    panel.get_by_label("rank 0: ").first.click()
    panel.get_by_role("button", name="Attach").click()
    expect(code.row("Variables", "Locals of rank 0")).to_be_visible()
    expect(code.pane("Call Stack")).not_to_contain_text("Viceroy: ")
    code.tool("Continue")
    code.clear()

    code.command("Viceroy: Attach to a Script or Kernel")
    choose_if_asked(code, "Which script or kernel?", hung_job, code.row("Call Stack", "rank 1"))
    expect(code.pane("Diagnosis")).to_contain_text("rank 1: ")
    screenshot("vscode-attached")
    code.tool("Pause")
    for rank in (0, 1):
        expect(code.row("Call Stack", f"rank {rank}")).to_contain_text("Paused")
    expect(code.row("Variables", "loss")).to_contain_text("Tensor(")
