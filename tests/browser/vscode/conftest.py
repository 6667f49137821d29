"""The extension in code-server, installed as a user would. Each module gives its `folder`."""

import contextlib
import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys

import pytest
from playwright import sync_api as playwright
from playwright.sync_api import expect

TIMEOUT_MS = 240_000  # On a busy machine, the editor loads, and ranks start, for minutes.
SETTINGS = {
    "chat.disableAIFeatures": True,
    "editor.minimap.enabled": False,
    "extensions.ignoreRecommendations": True,
    "git.enabled": False,
    "remote.autoForwardPorts": False,
    "workbench.reduceMotion": "on",
    "editor.cursorBlinking": "solid",
    "terminal.integrated.gpuAcceleration": "off",
    "telemetry.telemetryLevel": "off",
    "workbench.secondarySideBar.defaultVisibility": "hidden",
    "workbench.startupEditor": "none",
}


@pytest.fixture(scope="module")
def other_extensions():
    return []


@pytest.fixture(scope="module")
def server(tmp_path_factory, other_extensions):
    """The address and password of a code-server that has the extension."""
    if not shutil.which("code-server") or not shutil.which("npm"):
        pytest.skip("code-server and npm are not both installed")
    home = tmp_path_factory.mktemp("code-server")
    for scope in (home / "code-server/User", home / "code-server/Machine"):
        scope.mkdir(parents=True)
        (scope / "settings.json").write_text(json.dumps(SETTINGS))
    password = secrets.token_hex()
    env = {**os.environ, "PASSWORD": password, "EXTENSIONS_GALLERY": "{}"}
    env |= {"XDG_DATA_HOME": home, "XDG_CONFIG_HOME": home}
    # It runs the first `node` on the path, and needs the one that it was installed with.
    env["PATH"] = f"{os.path.dirname(shutil.which('code-server'))}:{env['PATH']}"
    install = [sys.executable, "-m", "viceroy", "install-extension", "code-server"]
    subprocess.run(install, env=env | {"XDG_CACHE_HOME": home}, check=True)
    for package in other_extensions:
        subprocess.run(["code-server", "--install-extension", package], env=env, check=True)
    command = ["code-server", "--bind-addr=127.0.0.1:0", "--disable-workspace-trust"]
    command += ["--disable-telemetry", "--disable-update-check", "--disable-proxy"]
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            found = (re.search(r"listening on (http://\S+)", line) for line in process.stdout)
            yield next(filter(None, found))[1], password
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


class Workbench:
    def __init__(self, page):
        self.page = page
        self.picker = page.locator(".quick-input-widget")

    def pick(self, text, label=None, **options):
        self.picker.locator("input").fill(text, **options)
        self.picker.locator(".monaco-list-row", has_text=label or text).first.click(**options)

    def command(self, name):
        # The palette closes if a view that is still loading takes the focus.
        for _ in range(8):
            self.page.keyboard.press("F1")
            with contextlib.suppress(playwright.TimeoutError):
                return self.pick(f">{name}", name, timeout=15_000)
        pytest.fail(f"the palette does not offer {name}")

    def choose(self, title, label):
        expect(self.picker).to_contain_text(title)
        self.pick(label)

    def answer(self, title, text):
        expect(self.picker).to_contain_text(title)
        self.picker.locator("input").fill(text)
        self.page.keyboard.press("Enter")

    def open(self, file):
        self.command("View: Show Explorer")
        self.page.get_by_role("treeitem", name=file).dblclick()

    def clear(self):
        self.page.keyboard.press("Escape")
        self.command("View: Show Run and Debug")
        self.page.keyboard.press("Shift+F5")
        expect(self.page.locator(".debug-toolbar")).to_be_hidden()
        self.command("View: Close All Editors")

    def go_to(self, line):
        self.page.keyboard.press("Control+g")
        self.picker.locator("input").fill(f":{line}")
        self.page.keyboard.press("Enter")

    def pane(self, title):
        return self.page.locator(".pane", has=self.page.locator(f".title:text-is('{title}')"))

    def row(self, pane, text):
        return self.pane(pane).locator(".monaco-list-row", has_text=text)

    def unfold(self, title, open=True):
        header = self.pane(title).locator(".pane-header")
        if header.get_attribute("aria-expanded") != str(open).lower():
            header.locator(".twisty-container").click()

    def tool(self, name):
        self.page.locator(".debug-toolbar").get_by_role("button", name=name).first.click()

    def expect_frame(self, line):
        frames = self.pane("Call Stack").get_by_text(f"{line}:1", exact=True)
        expect(frames.first).to_be_attached()
        self.unfold("Variables")
        expect(self.row("Variables", "Locals")).to_be_visible()

    def drag(self, start, end):
        self.page.mouse.move(*start)
        self.page.mouse.down()
        self.page.mouse.move(*end)
        self.page.mouse.up()

    def enter(self, text):
        self.command("Debug Console: Focus on Debug Console View")
        self.page.keyboard.insert_text(text)
        self.page.keyboard.press("Enter")

    def in_both_themes(self, screenshot, name):
        for theme in ("first", "second"):
            screenshot(f"{name}-{theme}")
            before = self.page.locator(".monaco-workbench").get_attribute("class")
            self.command("Preferences: Toggle between Light/Dark Themes")
            expect(self.page.locator(".monaco-workbench")).not_to_have_class(before)

    def uncover_tabs(self):
        grip = self.page.locator(".debug-toolbar .drag-area").bounding_box()
        self.drag((grip["x"] + 5, grip["y"] + 10), (1050, grip["y"] + 10))


@pytest.fixture(scope="module")
def page(browser, server, folder):
    """One window for all the tests, since it takes longer to load than they do to run."""
    address, password = server
    page = browser.new_page(viewport={"width": 1400, "height": 960})
    page.set_default_timeout(TIMEOUT_MS)
    expect.set_options(timeout=TIMEOUT_MS)
    page.request.post(f"{address}login", form={"password": password})
    page.goto(f"{address}?folder={folder}", wait_until="commit")
    expect(page.get_by_role("treeitem", name="train.py")).to_be_visible()
    # The first sign that extensions have been registered.
    page.get_by_role("tab", name="Run and Debug").click()
    expect(page.get_by_role("button", name="Run and Debug", exact=True)).to_be_visible()
    edge = page.locator(".part.sidebar").bounding_box()
    Workbench(page).drag((edge["x"] + edge["width"], 400), (560, 400))
    yield page
    page.close()


@pytest.fixture
def code(page, screenshot, request):
    workbench = Workbench(page)
    yield workbench
    screenshot(request.node.name)
    workbench.clear()
