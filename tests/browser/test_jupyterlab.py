"""The kernel and its debugger in JupyterLab, used as a person would."""

import json
import os
import re
import subprocess
import sys
import uuid

import nbformat
import pytest

expect = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed").expect


@pytest.fixture(scope="module")
def lab(browser, tmp_path_factory):
    """A running JupyterLab: its folder, and its address with a place for a notebook's name."""
    home = tmp_path_factory.mktemp("lab")
    folder = home / "notebooks"
    folder.mkdir()
    places = ["JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    settings = home / "JUPYTER_CONFIG_DIR/lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text(json.dumps({"fetchNews": "false"}))
    command = [
        *[sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"],
        *["--port=0", "--expose-app-in-browser", "--LabApp.extension_manager=readonly"],
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--ServerApp.jpserver_extensions=jupyter_lsp=False",
    ]
    env = {**os.environ, **{name: str(home / name) for name in places}}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=folder, env=env, **pipes) as server:
        try:
            for line in server.stdout:
                if found := re.search(r"(http://127.0.0.1:\d+/lab)\?(token=\w+)", line):
                    break
            assert found, "JupyterLab did not start"
            with subprocess.Popen(["cat"], stdin=server.stdout, stdout=sys.stderr) as log:
                try:
                    yield folder, f"{found[1]}/workspaces/{{}}/tree/{{}}?{found[2]}"
                finally:
                    log.terminate()
        finally:
            server.terminate()


class Notebook:
    def __init__(self, page, lab, name, *sources):
        folder, address = lab
        cells = [nbformat.v4.new_code_cell(source) for source in sources]
        metadata = {"kernelspec": {"name": "viceroy", "display_name": "Viceroy"}}
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), folder / name)
        self.page = page
        page.goto(address.format(uuid.uuid4().hex, name))
        expect(page.get_by_text("Viceroy | Idle")).to_be_visible()
        self.command("application:toggle-left-area")

    def command(self, name):
        self.page.evaluate("name => { jupyterapp.commands.execute(name) }", name)

    def cell(self, index):
        return self.page.locator(".jp-Notebook .jp-CodeCell").nth(index)

    def output(self, index):
        return self.cell(index).locator(".jp-Cell-outputArea")

    def run(self, index):
        self.cell(index).locator(".jp-InputPrompt").click()
        self.page.keyboard.press("Control+Enter")


def test_a_days_work(page, lab, screenshot):
    notebook = Notebook(
        page,
        lab,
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
