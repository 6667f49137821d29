"""Runs that stall, fail or get a signal can be read afterwards."""

import shutil
import signal
import stat
import subprocess

import pytest

from daemons import TIMEOUT, VICEROY, until
from history_jobs import ACTORS, HANG, SECRET
from kernel_client import Kernel
from viceroy import debug, history, replay

TORCHRUN = [*VICEROY, "run", "--nproc-per-node", "3"]


def holds_secret(machine):
    script = 'for file in "$0"/*/*.json*; do zcat -f "$file"; done'
    return SECRET.encode() in subprocess.check_output(["sh", "-c", script, machine.history])


def test_a_stall_is_saved_with_its_trace_and_reads_the_same_elsewhere(machine, tmp_path):
    job = machine.start(HANG, command=TORCHRUN, VICEROY_STALL_SECONDS="2", DATA_TOKEN=SECRET)
    until(lambda: machine.files("*.vtrace"), "the trace")
    live, live_stacks = machine.json("diagnose"), machine.json("stacks")
    assert history.load().ending == "running" and not machine.files("failure.*")
    machine.signal_all(job)
    (folder,) = machine.history.iterdir()
    assert not holds_secret(machine)
    assert {stat.S_IMODE(each.stat().st_mode) for each in (folder, folder.parent)} == {0o700}

    moved = shutil.copytree(folder, tmp_path / "copy")
    for gone in (machine.work, machine.runtime, machine.history):
        shutil.rmtree(gone)
    (before,), (after,) = live["findings"], machine.json("diagnose", "--from", moved)["findings"]
    assert (after["kind"], after["ranks"]) == ("missing_from_collective", [1])
    for finding in (before, after):  # The wait has grown meanwhile.
        start, _, rest = finding["message"].partition(" waited ")
        finding["message"] = start + rest.partition(" s.")[2]
    assert after == before and "asleep at job.py:13 (`time.sleep(600)`)" in after["message"]

    run = history.load(moved)
    assert run.ending == "killed"
    assert machine.json("stacks", "--from", moved)["groups"] == live_stacks["groups"]
    states = {
        state: ranks for g in live_stacks["groups"] for state, ranks in g["rank_states"].items()
    }
    assert states["hung"] == [1] and 0 in states["waiting"]
    assert [group.ranks for group in run.stacks("ranks 0:2").groups] == [[0], [1]]
    assert str(run.logs("1", grep="hang|use")).splitlines() == [
        f"[rank 1] cannot use '{'*' * len(SECRET)}'",
        "[rank 1] hanging",
    ]
    (trace,) = run.traces
    assert replay.info(trace).manifest["actor"]["rank"] == 1


@pytest.mark.parametrize(
    "whom", [pytest.param("the controller", marks=pytest.mark.exhaustive), "every process"]
)
def test_sigterm_saves_the_culprits_trace(machine, whom):
    job = machine.start(HANG, command=TORCHRUN, VICEROY_STALL_SECONDS="0")
    machine.await_line(job, "hanging")
    until(lambda: machine.json("diagnose")["findings"])
    if whom == "every process":
        machine.signal_all(job, signal.SIGTERM)
    job.terminate()
    job.wait(TIMEOUT)

    (run,) = debug.history().runs
    assert (run.ending, run.detail) == ("terminated", "by SIGTERM")
    assert run.finding.startswith("[missing_from_collective] Rank 1 has not entered all_reduce #4")
    assert run.command.startswith("viceroy run --nproc-per-node 3 job.py")
    assert run.stacks().groups[0].frames[-1].place == "job.py:13"
    (trace,) = run.traces
    assert replay.info(trace).manifest["actor"]["rank"] == 1
    assert f"viceroy replay {trace}" in machine.errors()


def test_a_failure_is_kept_and_short_runs_that_end_well_are_not(machine):
    arguments = ["raise", "--api-key", SECRET[::-1]]
    assert machine.start(ACTORS, *arguments, DATA_TOKEN=SECRET).wait(TIMEOUT) == 1
    assert machine.start(ACTORS, "well").wait(TIMEOUT) == 0

    (run,) = machine.json("history")["runs"]
    assert run["ending"] == "failed" and run["command"].endswith(f"--api-key '{'*' * 16}'")
    assert run["finding"].startswith("workers rank 1 failed in work: ValueError: bad batch from **")
    assert "raise ValueError" in run["error"] and not holds_secret(machine)
    assert replay.run(*run["traces"]).outcome == "reproduced"
    shown = machine.viceroy("diagnose", "--from", "last")
    assert "when workers rank 1 failed in work" in shown.stderr
    assert machine.viceroy("logs", "--from", "last").stdout.count("[ranks 0,1] working with *") == 2
    assert len(history.history().runs) == 1  # A replay is no run.
    assert not list(machine.runtime.iterdir())


def test_a_crash_reads_the_same_in_a_notebook(machine):
    assert machine.start(ACTORS, "crash").wait(TIMEOUT) == 1
    (finding,) = history.load().diagnose().findings
    assert (finding.kind, finding.ranks) == ("dead", [1])
    assert "SIGSEGV" in finding.message and finding.message in machine.errors()
    with Kernel() as kernel:
        assert "job.py crash" in kernel.run("%runs").result
        assert finding.message in kernel.run("%diagnose --from last").displays[0]["text/plain"]
        assert "job.py:12" in kernel.run("%stacks workers 1 --from last").displays[0]["text/plain"]
        assert "working with" in kernel.run("%logs --from last").result
        assert "needs a running job" in kernel.execute("%stacks -n --from last").stderr


def test_a_hang_that_no_call_waits_for_is_found_by_the_summaries(machine):
    faster = "from viceroy.history import _schedule as s; s.FIRST_SUMMARY = s.BETWEEN_SUMMARIES = 1"
    source = ACTORS.replace(".call(sys.argv[1]).get()", ".broadcast(sys.argv[1]); input()")
    job = machine.start(f"{faster}\n{source}", "hang")
    until(lambda: machine.files("*.vtrace"), "the trace")
    # Summaries this close together overlap, so one may see the rank at work on its trace.
    until(lambda: "[stuck] Rank 1" in history.load().finding, "the finding")
    assert history.load().ending == "running"
    job.send_signal(signal.SIGINT)
    until(lambda: history.load().ending == "interrupted")
