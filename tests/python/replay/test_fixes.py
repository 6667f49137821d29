"""Trying a fix against a trace, and keeping the trace as a test."""

import subprocess
import sys
from pathlib import Path

import pytest

import viceroy.replay
from viceroy._runtime import sources
from viceroy.replay.command import Options, perform

CELL = """
import math
from viceroy.actor import Actor, endpoint

FLOOR = 0
UNUSED = 5

class Scaler(Actor):
    def __init__(self):
        self.total = 0

    @endpoint
    def add(self, amount):
        self.total += amount
        return self.total

    @endpoint
    def per(self, count):
        return self.total / max(count, FLOOR)
"""
LAST_LINE = "return self.total / max(count, FLOOR)"


@pytest.mark.parametrize(
    ("old", "new", "outcome"),
    [
        ("FLOOR = 0", "FLOOR = 1", "completed"),
        (LAST_LINE, "return self.total / count if count else math.nan * UNUSED", "completed"),
        (
            LAST_LINE,
            "return self.safe(count)\n    def safe(self, n):\n        return n",
            "completed",
        ),
        ("self.total += amount", "self.total += 2 * amount", "reproduced"),
        (LAST_LINE, "return self.totl", "diverged"),
    ],
)
def test_says_whether_an_edit_of_a_cell_mends_the_failure(job, old, new, outcome):
    cell = job.cell(CELL)
    scaler = job.spawn(cell["Scaler"])
    scaler.add.call_one(3).get()
    trace = job.error_of(scaler.per.call_one(0)).trace
    source_map = viceroy.replay.extract(trace, job.root / "sources")
    path = Path(source_map[cell["label"]])
    path.write_text(path.read_text().replace(old, new))

    result = job.replay(trace, source_map=source_map)
    assert result.outcome == outcome, str(result)
    assert ("the failure is gone" in result.summary) == (outcome == "completed")
    assert ("still raised" in result.summary) == (outcome == "reproduced")
    assert f"edited source in place of {cell['label']}" in str(result)


def test_fix_takes_the_cell_that_ran_last_even_if_it_had_run_before(job):
    trace = job.error_of(job.spawn(job.cell(CELL)["Scaler"]).per.call_one(0)).trace
    for number, floor in enumerate([1, -1, 1], 100):  # A kernel names a cell for its text.
        text = CELL.replace("FLOOR = 0", f"FLOOR = {floor}")
        sources.register(f"{job.folder}/floor{floor}.py", text, f"Cell In[{number}]")
    job.end()
    assert perform(Options(trace, fix=True)).outcome == "completed"


def test_a_trace_becomes_a_test_that_fails_until_the_module_is_fixed(job):
    account = job.spawn(job.load("plain_jobs").Account)
    account.add.call_one(4).get()
    trace = job.error_of(account.share.call_one(0)).trace
    checkout = job.root / "laptop"
    checkout.mkdir()
    module = checkout / "plain_jobs.py"
    module.write_text((job.folder / "plain_jobs.py").read_text())
    test = checkout / "tests" / "test_share.py"
    done = job.command(trace, "--map", f"{job.folder}={checkout}", "--pytest", test)
    assert done.returncode == 0, done.stderr

    def run_test():
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", test]
        return subprocess.run(command, capture_output=True, text=True, timeout=240)

    before = run_test()
    assert before.returncode == 1 and "ZeroDivisionError" in before.stdout
    module.write_text(module.read_text().replace("balance // people", "balance // (people or 1)"))
    assert run_test().returncode == 0


def test_a_mapping_that_matches_nothing_is_pointed_out(job):
    trace = job.error_of(job.spawn(job.cell(CELL)["Scaler"]).per.call_one(0)).trace
    result = job.replay(trace, source_map={"Cell In[999]": __file__})
    assert "the mapping of Cell In[999] matched no source" in str(result)
    with pytest.raises(FileNotFoundError, match="absent.py, which does not exist"):
        job.replay(trace, source_map={"x": "absent.py"})
