"""A real Chromium, driven by Playwright, and a JupyterLab to open in it.

With VICEROY_SCREENSHOTS set to a folder, `screenshot(name)` saves the page there.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

TIMEOUT_MS = 60_000


@pytest.fixture(scope="session")
def chromium():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    return program or pytest.skip("Chromium is not installed")


@pytest.fixture(scope="module")
def browser(chromium):
    # One for each module: Playwright keeps an event loop running in this thread while it lives.
    with sync_playwright() as driver:
        expect.set_options(timeout=TIMEOUT_MS)
        browser = driver.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    context = browser.new_context(viewport={"width": 1400, "height": 860})
    context.set_default_timeout(TIMEOUT_MS)
    yield context.new_page()
    context.close()


@pytest.fixture
def screenshot(page):
    def save(name, **options):
        if folder := os.environ.get("VICEROY_SCREENSHOTS"):
            page.screenshot(path=Path(folder) / f"{name}.png", **options)

    return save


@pytest.fixture(scope="session")
def lab(chromium, tmp_path_factory):
    """A running JupyterLab: its folder, its address and the query that admits to it."""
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
                if found := re.search(r"(http://127.0.0.1:\d+)/lab\?(token=\w+)", line):
                    break
            assert found, "JupyterLab did not start"
            with subprocess.Popen(["cat"], stdin=server.stdout, stdout=sys.stderr) as log:
                try:
                    yield folder, found[1], found[2]
                finally:
                    log.terminate()
        finally:
            server.terminate()


class Notebook:
    def __init__(self, page, lab, name, *sources):
        folder, address, token = lab
        cells = [nbformat.v4.new_code_cell(source) for source in sources]
        metadata = {"kernelspec": {"name": "viceroy", "display_name": "Viceroy"}}
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), folder / name)
        self.page = page
        page.goto(f"{address}/lab/workspaces/{uuid.uuid4().hex}/tree/{name}?{token}")
        expect(page.get_by_text("Viceroy | Idle")).to_be_visible()
        self.command("application:toggle-left-area")

    def command(self, name):
        self.page.evaluate("name => { jupyterapp.commands.execute(name) }", name)

    def cell(self, index):
        return self.page.locator(".jp-Notebook .jp-CodeCell").nth(index)

    def output(self, index):
        return self.cell(index).locator(".jp-Cell-outputArea")

    def click_gutter(self, index, line):
        cell = self.cell(index)
        gutter = cell.locator(".cm-gutter.cm-breakpoint-gutter")
        expect(gutter).to_be_visible()
        top = cell.locator(".cm-line").nth(line - 1).bounding_box()["y"]
        self.page.mouse.click(gutter.bounding_box()["x"] + 5, top + 8)
        expect(gutter.locator("span.cm-breakpoint-gutter:visible")).to_have_count(1)

    def run(self, index):
        self.cell(index).locator(".jp-InputPrompt").click()
        self.page.keyboard.press("Control+Enter")


@pytest.fixture
def open_notebook(page, lab):
    """`open_notebook(name, *cells)` opens a new notebook on the Viceroy kernel."""
    yield lambda name, *sources: Notebook(page, lab, name, *sources)
    _, address, token = lab
    for session in page.request.get(f"{address}/api/sessions?{token}").json():
        assert page.request.delete(f"{address}/api/sessions/{session['id']}?{token}").ok
