"""A detached job on two hosts, and the notebook, commands and editor that visit it."""

import contextlib
import os
import pty
import re
import signal
import subprocess
from types import SimpleNamespace

import pytest

import viceroy.replay
from daemons import TIMEOUT, VICEROY, all_end, run, until, write
from dap_client import Client, line_of
from kernel_client import Kernel

TRAIN = """\
import os, time
while not os.path.exists("enough"):
    rank = int(os.environ["RANK"])
    with open(f"steps-{rank}", "a") as file:  # Counting.
        file.write(".")
    time.sleep(0.05)
"""
LINE = line_of(TRAIN, "Counting")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    write(folder / "train.py", TRAIN)
    # The terminal is its controlling one, so closing it sends SIGHUP.
    master, slave = pty.openpty()
    flags = ["--detach", "--output=log", "--launcher=process", "--nnodes=2"]
    script = 'exec <>"$0" >&0 2>&0; "$@"; echo over; exec sleep 1000'
    command = ["sh", "-c", script, os.ttyname(slave), *VICEROY, "run", *flags, "train.py"]
    with subprocess.Popen(command, cwd=folder, start_new_session=True):
        with open(master, "rb", buffering=0) as terminal:
            shown = b""
            while b"over" not in shown:
                shown += terminal.read(1)
        os.close(slave)
    pid = int(re.search(rb"Job (\d+) is detached", shown)[1])

    def goes_on():
        counts = [folder / f"steps-{rank}" for rank in (0, 1)]
        until(lambda: all(each.exists() for each in counts), "the first steps")
        before = [each.stat().st_size for each in counts]
        return until(
            lambda: all(e.stat().st_size > n + 1 for e, n in zip(counts, before, strict=True))
        )

    try:
        assert goes_on()
        yield SimpleNamespace(pid=pid, folder=folder, goes_on=goes_on)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
        all_end([pid])


def command(job, *words, **options):
    line = [*VICEROY, *words, f"--controller={job.pid}"]
    done = subprocess.run(line, capture_output=True, text=True, timeout=TIMEOUT, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_commands_debug_it_and_leave(job):
    assert "train.py" in command(job, "stacks")
    command(job, "break", "ranks", "1", f"train.py:{LINE}", "--once")
    assert "1001" in command(job, "attach", "ranks", "1", "--wait", input="p 1000 + rank\nc\n")
    command(job, "break", "--clear")
    assert job.goes_on()


def test_an_editor_debugs_it_and_leaves(job):
    dap = Client()
    try:
        dap.begin("attach", controller=job.pid)
        dap.set_breakpoints(job.folder / "train.py", {"line": LINE, "condition": "rank == 1"})
        dap.request("configurationDone")
        assert dap.evaluate(dap.event("stopped")["threadId"], "rank") == "1"
        dap.request("disconnect")
    finally:
        dap.close()
    assert job.goes_on()


def test_a_notebook_that_dies_with_ranks_stopped_does_no_harm(job):
    with Kernel() as kernel:
        assert str(job.pid) in kernel.run("%connect --list").stdout
        assert "train.py" in kernel.run(f"%connect {job.pid}").stdout
        assert "train.py" in kernel.run("%stacks").result
        assert kernel.run("%%on workers\nrank * 2").stdout == "[rank 0] 0\n[rank 1] 2\n"
        kernel.run(f"%break ranks 1 train.py:{LINE}")
        kernel.run("from viceroy import debug; debug.wait(count=1, timeout=100)")
        kernel.run("debug.pause('ranks 0')")
        assert kernel.run("debug.paused().eval('rank') == {0: 0, 1: 1}").result == "True"
        assert kernel.run("debug.paused().ranks").result == "[0, 1]"
        kernel.manager.shutdown_kernel(now=True)
    assert job.goes_on()
    assert "train.py" not in command(job, "break")


def test_a_notebook_saves_the_trace_of_a_running_rank(job, tmp_path):
    with Kernel() as kernel:
        kernel.run(f"%connect {job.pid}")
        assert "Saved" in kernel.run(f"%save_trace ranks 1 {tmp_path}/one.vtrace").stdout
        kernel.run(f"from viceroy import debug; debug.save_trace('ranks 0', '{tmp_path}/0.vtrace')")
        assert "one actor" in kernel.execute(f"%save_trace ranks 0:2 {tmp_path}/x.vtrace").stderr
    for rank, name in enumerate(["0", "one"]):
        assert viceroy.replay.info(tmp_path / f"{name}.vtrace").manifest["actor"]["rank"] == rank
    assert job.goes_on()


def test_a_notebook_leaves_and_hears_of_the_end(job):
    with Kernel() as kernel:
        kernel.run("from viceroy.actor import this_host; procs = this_host().spawn_procs()")
        assert "meshes of its own" in kernel.execute(f"%connect {job.pid}").stderr
        kernel.run(f"procs.stop().get()\n%connect {job.pid}")
        assert "1001" in kernel.run("%attach ranks 1 --pause", ["!1001", "detach"]).stdout
        kernel.run("%connect --leave")
        assert job.goes_on()

        kernel.run(f"%connect {job.pid}")
        (job.folder / "enough").touch()
        all_end([job.pid])
        assert "which has ended" in kernel.run("1").stdout
        assert kernel.run("this_host().spawn_procs().initialized.get()").result == "True"
    ending = f"viceroy: job {job.pid} exited with code 0\n"
    assert until(lambda: (job.folder / "log").read_text().endswith(ending))


def test_a_job_that_fails_at_once_says_so_in_the_terminal(tmp_path):
    write(tmp_path / "job.py", "import sys\nprint('no data')\nsys.exit(7)")
    done = run("--detach", "job.py", cwd=tmp_path)
    [log] = tmp_path.glob("job-*.log")
    assert (done.returncode, done.stderr) == (7, log.read_text())
    assert re.fullmatch(r"no data\nviceroy: job \d+ exited with code 7\n", done.stderr)
    done = run("--detach", "--launcher=ray", "-ogpus=8", "job.py", cwd=tmp_path)
    assert done.returncode == 1 and "no option gpus" in done.stderr
    done = run("--detach", "--output=missing/log", "job.py", cwd=tmp_path)
    assert done.returncode == 2 and "cannot write" in done.stderr
