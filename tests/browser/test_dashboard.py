"""The dashboard in Chromium: of a hung torchrun script, of a failed actor, and of 4,096 ranks."""

import contextlib
import json
import os
import re
import subprocess
import sys

import psutil
import pytest
from playwright.sync_api import expect

import constructed_run
from daemons import TIMEOUT, VICEROY, free_port, is_listening, until
from sshd import Sshd
from viceroy import ui
from viceroy.actor import ActorError
from viceroy.history import Run
from watched_job import TORCHRUN, TWO, WATCH, Jobs

MARKUP = "</script><img src=x onerror=\"document.title='ran'\">"
SECRET = "q8Zr27xLw0Pd94Kd"

TRAIN = f"""\
import os, time, torch, torch.distributed as dist

def load(step):
    note, key = {MARKUP!r}, os.environ["DATA_TOKEN"]
    if dist.get_rank() == 0 and step == 2:
        print(f"{{note}} {{key}} hanging\\n", end="", flush=True)
        while os.path.exists("hold"):
            time.sleep(0.1)
        raise ValueError("planted")
    return torch.ones(4)

dist.init_process_group("gloo")
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(4):
    batch = load(step)
    dist.all_reduce(batch)
    optimizer.zero_grad()
    model(batch).square().sum().backward()
    optimizer.step()
"""


class Dashboard:
    def __init__(self, page, screenshot):
        self.page, self._screenshot = page, screenshot
        self.errors, self.requests = [], []
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("console", lambda said: said.type == "error" and self.errors.append(said.text))
        page.on("request", lambda request: self.requests.append(request.url))
        self.finding = page.get_by_role("article", name="Finding").first
        self.panel = page.locator("aside")
        self.line = page.locator(".debugger .excerpt .current")

    def show(self, name):
        self.page.get_by_role("tab", name=name).click()

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).first.click()

    def square(self, rank):
        return self.page.locator(f".grid [data-rank='{rank}']")

    def screenshots(self, name):
        for scheme in ("dark", "light") if "VICEROY_SCREENSHOTS" in os.environ else ():
            self.page.emulate_media(color_scheme=scheme)
            self._screenshot(f"dashboard-{name}-{scheme}")


@pytest.fixture
def dashboard(page, screenshot):
    dashboard = Dashboard(page, screenshot)
    yield dashboard
    assert not dashboard.errors


def test_a_hung_script_from_its_finding_to_its_end(page, dashboard, tmp_path):
    pytest.importorskip("torch")
    with Jobs(tmp_path / "job") as jobs:
        (jobs.folder / "job.py").write_text(TRAIN)
        job = jobs.start_hanging(*WATCH, *TORCHRUN, *TWO, "job.py", env={"DATA_TOKEN": SECRET})
        server = jobs.start(*VICEROY, "ui")
        page.goto(server.stdout.readline())

        expect(dashboard.finding.locator(".excerpt .current")).to_contain_text("time.sleep(0.1)")
        expect(dashboard.square(0)).to_have_accessible_name("rank 0: hung")
        expect(dashboard.square(1)).to_have_accessible_name("rank 1: waiting")
        expect(page.get_by_title(re.compile(r"rank 0: all_reduce #\d+ missing"))).to_be_visible()
        until(lambda: "rank 0 hung; rank 1 waiting" in jobs.viceroy("mesh"), "the same states")
        expect(dashboard.panel).to_contain_text("step = 2")
        expect(dashboard.panel).to_contain_text(f"{MARKUP} {'*' * len(SECRET)} hanging")
        dashboard.screenshots("hung")

        page.get_by_label("Colour by").select_option("Loss")
        expect(dashboard.square(1)).to_have_accessible_name(re.compile(r"rank 1: \d"))
        dashboard.show("Vitals")
        expect(page.get_by_role("figure", name="Loss").locator("canvas")).to_be_visible()
        dashboard.screenshots("vitals")

        jobs.viceroy("report", "-o", report := tmp_path / "report.html")
        assert SECRET not in report.read_text()

        dashboard.press("Attach")
        expect(page.locator(".variables")).to_contain_text("step = 2")
        page.get_by_label("Python").fill("step * 21")
        page.keyboard.press("Enter")
        expect(page.get_by_role("log", name="Console")).to_contain_text("[rank 0] 42")
        page.keyboard.press("ArrowUp")
        expect(page.get_by_label("Python")).to_have_value("step * 21")
        before = dashboard.line.inner_text()
        dashboard.press("Step over")
        expect(dashboard.line).not_to_have_text(before)
        dashboard.screenshots("debugger")

        # Rank 1 cannot end a step while it waits for rank 0. Continue leaves no step behind, or
        # the job would not end.
        dashboard.show("Overview")
        dashboard.square(1).click()
        dashboard.press("Attach")
        expect(page.get_by_role("heading", name="Variables of rank 1")).to_be_visible()
        dashboard.press("Step over")
        expect(page.get_by_text("The step of rank 1 has not ended")).to_be_visible()
        expect(page.get_by_role("button", name="Continue")).to_be_enabled()
        dashboard.press("Continue")
        expect(page.get_by_text("No rank is stopped")).to_be_visible()

        jobs.go_on()
        job.communicate(timeout=TIMEOUT)
        expect(page.locator("header")).to_contain_text("failed with exit status 1")
        dashboard.show("Overview")
        expect(dashboard.square(0)).to_have_accessible_name(re.compile("rank 0: (failed|dead)"))
        expect(page.get_by_label("The last error").locator("h2")).to_contain_text("planted")
        dashboard.screenshots("failed")
        dashboard.show("Traces")
        expect(page.get_by_role("tabpanel")).to_contain_text("ValueError at")

        page.goto("about:blank")
        dashboard.requests.clear()
        page.goto(report.as_uri())
        expect(dashboard.panel).to_contain_text("step = 2")
        expect(dashboard.panel).to_contain_text(MARKUP)
        assert page.title() == "Viceroy" and dashboard.requests == [report.as_uri()]
        server.terminate()
        assert server.wait(TIMEOUT) == 0


COUNTER = """\
from viceroy.actor import Actor, endpoint

class Counter(Actor):
    @endpoint
    def share(self, parts):
        total = 12
        each = total // parts
        return each
"""


def words_of(process):
    with contextlib.suppress(psutil.Error):
        return process.cmdline()
    return []


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:Future.get")  # Playwright's event loop runs in this thread.
def test_a_trace_replays_steps_back_and_takes_a_fix(
    page, dashboard, spawn_procs, tmp_path, monkeypatch
):
    (file := tmp_path / "dashboard_counter.py").write_text(COUNTER)
    monkeypatch.syspath_prepend(tmp_path)
    counters = spawn_procs(2).spawn("counters", __import__(file.stem).Counter)
    monkeypatch.setitem(sys.modules, file.stem, sys.modules.pop(file.stem))
    with pytest.raises(ActorError) as failure:
        counters.slice(gpus=1).share.call_one(0).get(TIMEOUT)
    with ui.serve() as server:
        page.goto(server.url)
        dashboard.press("Show traces")
        trace = page.get_by_role("article", name=failure.value.trace)
        trace.get_by_role("button", name="Replay").click()
        expect(trace.get_by_label("Result")).to_contain_text("reproduced: counters rank 1")
        trace.get_by_role("button", name="dashboard_counter.py, line 7").click()
        expect(page.locator("dialog .current")).to_contain_text("each = total // parts")
        page.keyboard.press("Escape")

        trace.get_by_role("button", name="Step back").click()
        expect(dashboard.line).to_contain_text("total = 12")
        expect(trace).to_contain_text("It ends with ZeroDivisionError")
        trace.get_by_role("button", name="Step over").click()
        expect(dashboard.line).to_contain_text("each = total // parts")
        expect(trace.locator(".variables")).to_contain_text("total = 12")
        children = psutil.Process().children()
        (replay,) = [each for each in children if failure.value.trace in words_of(each)]
        trace.get_by_role("button", name="Step back").click()
        expect(dashboard.line).to_contain_text("total = 12")
        dashboard.screenshots("replay")

        file.write_text(COUNTER.replace("// parts", "// max(parts, 1)"))
        trace.get_by_role("button", name="Try fix").click()
        expect(trace.get_by_label("Result")).to_contain_text("completed")
        until(lambda: not replay.is_running(), "the end of the replay's process")
        page.close()


def test_ranks_are_resumed_when_the_dashboard_is_killed(tmp_path):
    program = "from viceroy.actor import *; import time\n" + COUNTER
    program += "c = this_host().spawn_procs({'gpus': 1}).spawn('c', Counter)\n"
    program += "c.share.call(1).get(); print('ready', flush=True); input()\n"
    program += "print(c.share.call_one(4).get(), flush=True)"
    with Jobs(tmp_path / "job") as jobs:
        (jobs.folder / "job.py").write_text(program)
        job = jobs.start(sys.executable, "job.py", stdin=subprocess.PIPE)
        assert job.stdout.readline() == "ready\n", job.errors()
        panel = jobs.start(*VICEROY, "ui", "--stdio", stdin=subprocess.PIPE)
        for method, arguments in (("snapshot", {}), ("pause", {"mesh": "c", "ranks": [0]})):
            print(
                json.dumps({"method": method, "arguments": arguments}), file=panel.stdin, flush=True
            )
            answer = json.loads(panel.stdout.readline())
        assert [stop["reason"] for stop in answer["value"]] == ["pause"]
        panel.kill()
        assert job.communicate("\n", timeout=TIMEOUT)[0] == "3\n"


def test_it_works_through_an_ssh_tunnel_from_another_port(page, dashboard):
    with Sshd() as sshd, ui.serve(constructed_run.SAMPLE) as server:
        sshd.serve("127.0.0.1")
        local = free_port()
        sshd.start("ssh", *sshd.arguments, "-N", "-L", f"{local}:127.0.0.1:{server.port}", "there")
        sshd.until(lambda: is_listening(local))
        page.goto(server.url.replace(f"127.0.0.1:{server.port}", f"localhost:{local}"))
        expect(dashboard.finding).to_be_visible()
        assert all(f"localhost:{local}/" in url for url in dashboard.requests)
        assert page.request.get(f"http://localhost:{local}/").status == 403
        page.close()


def test_4096_ranks_from_the_keyboard(page, dashboard, tmp_path, monkeypatch):
    monkeypatch.setattr(Run, "vitals", lambda _: constructed_run.vitals(4096, broken=77, steps=4))
    saved = constructed_run.summary(4096, missing=1337, late=3001)
    printed = lambda rank: ["ready", *[f"no shard for {rank}"] * (rank == 1337)]  # noqa: E731
    run = constructed_run.write(tmp_path / "run", saved, printed)
    page.goto(ui.report(tmp_path / "report.html", run).as_uri())

    expect(dashboard.finding).to_contain_text("Rank 1337 has not entered all_reduce #6")
    expect(page.locator("header")).to_contain_text("1 hung4,095 waiting")
    expect(page.locator(".grid .host")).to_have_count(512)
    expect(page.locator(".collectives tbody th")).to_have_text(
        ["rank 1337", "rank 3001", re.compile(r"\(4094\)")]
    )
    dashboard.screenshots("4096")

    page.get_by_label("Colour by").select_option("Loss")
    expect(dashboard.square(77)).to_have_accessible_name("rank 77: nan")
    expect(page.locator(".grid .marked")).to_have_count(1)
    dashboard.screenshots("4096-loss")
    page.get_by_label("Colour by").select_option("State")
    dashboard.square(9).hover()
    expect(dashboard.square(9)).to_have_attribute("title", "rank 9 on node-1: waiting")

    page.locator(".grid").focus()
    for key, rank in (("ArrowRight", 1338), ("ArrowDown", 1346), ("End", 4095), ("n", 1337)):
        page.keyboard.press(key)
        expect(dashboard.panel.locator("h2")).to_have_text(f"rank {rank}")
    expect(dashboard.panel).to_contain_text("on node-167")
    expect(dashboard.panel).to_contain_text("no shard for 1337")

    dashboard.panel.get_by_role("button", name="job.py:13").press("Enter")
    expect(page.locator("dialog .current")).to_contain_text("time.sleep(600)")
    page.keyboard.press("Escape")
    expect(page.locator("dialog")).to_have_count(0)

    page.get_by_role("tab", name="Overview").press("End")
    page.keyboard.press("ArrowLeft")
    lines = page.get_by_role("tabpanel", name="Logs").locator(".lines > div")
    expect(lines).to_have_text(["ranks 0-4095ready", "rank 1337no shard for 1337"])
    page.get_by_label("Ranks", exact=True).fill("0-7")
    expect(lines).to_have_count(1)
    page.get_by_label("Text").fill("SHARD")
    expect(page.get_by_text("No line matches")).to_be_visible()

    dashboard.show("Vitals")
    plot = page.get_by_role("figure", name="Loss")
    expect(plot).to_contain_text("rank 77: nan from step 3")
    expect(plot.locator(".u-label")).to_contain_text(["median", "rank 1337", "rank 77"])
    dashboard.screenshots("4096-vitals")

    dashboard.show("Stacks")
    bars = page.locator(".flame button")
    expect(bars).to_have_count(5)
    dashboard.screenshots("4096-stacks")
    page.get_by_title("job.py:13: 1 rank").press("Enter")
    expect(bars).to_have_text(["all", "<module> job.py:13"])
    page.keyboard.press("Escape")
    expect(bars).to_have_count(5)
