"""Diagnosis as people meet it: unasked, in a notebook, at a terminal, and in a saved file."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from kernel_client import Kernel

NOTEBOOK = """
import os, threading
from viceroy.actor import Actor, current_rank, endpoint, this_host

class Worker(Actor):
    @endpoint
    def work(self):
        lock = threading.Lock()
        for _ in range(1 + (current_rank().rank == 1)):
            lock.acquire()

workers = this_host().spawn_procs({"gpus": 3}).spawn("workers", Worker)
"""

TORCHRUN_SCRIPT = """
import datetime, sys, time
import torch, torch.distributed as dist

dist.init_process_group("gloo")
dist.all_reduce(torch.ones(4))
if dist.get_rank() == 1:
    print("hanging", flush=True)
    time.sleep(600)
dist.barrier(timeout=datetime.timedelta(seconds=float(sys.argv[1])))
"""


def test_a_notebook_is_told_of_a_stall_by_itself_at_an_interrupt_and_on_request():
    with Kernel() as kernel:
        assert kernel.run("%diagnose").result == "No findings in 0 procs."
        kernel.run(NOTEBOOK + "os.environ['VICEROY_STALL_SECONDS'] = '2'")
        cell = kernel.start("workers.work.call().get()")
        kernel.wait_until(lambda: "[stuck] Rank 1" in str(cell.displays))
        kernel.interrupt()
        assert kernel.finish(cell).error["ename"] == "KeyboardInterrupt"
        # The interrupt's diagnosis redraws the stall's card.
        shown = [each["data"].get("text/html", "") for each in cell.contents("display_data")]
        (card,) = [each for each in shown if "<code>lock.acquire()</code>" in each]
        assert "workers.work() has 2 of 3 answers" in card and cell.stderr == ""
        assert "[stuck] Rank 1" in str(cell.contents("update_display_data"))

        (shown,) = kernel.run("%diagnose workers gpus=1:3").displays
        assert "waiting for a lock at Cell In[2]:10 (`lock.acquire()`)" in shown["text/plain"]
        assert "<code>lock.acquire()</code>" in shown["text/html"]
        assert kernel.run("%diagnose workers 0").result == "No findings in 1 proc."
        assert "no mesh named 'wrokers'" in kernel.execute("%diagnose wrokers").stderr


@pytest.fixture
def hung_job(tmp_path):
    """Starts a torchrun script in which rank 1 falls asleep, and returns once it has."""
    started = []

    def start(timeout):
        (tmp_path / "train.py").write_text(TORCHRUN_SCRIPT)
        job = subprocess.Popen(
            [sys.executable, "-m", "viceroy", "run", "--nproc-per-node", "3", "train.py", timeout],
            cwd=tmp_path,
            env=os.environ | {"VICEROY_REPORT_DIR": "reports"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        started.append(job)
        assert any("hanging" in line for line in job.stdout), job.stderr.read()
        return job

    yield start
    for job in started:
        job.terminate()  # After SIGKILL, its ranks would go on.
        job.communicate()


def saved_report(folder):
    (path,) = (folder / "reports").iterdir()
    return path.read_text()


@pytest.mark.also_on_fake_gpu
def test_a_torchrun_job_saves_its_diagnosis_before_a_timeout_ends_it(hung_job, tmp_path):
    job = hung_job("2")
    _, errors = job.communicate(timeout=120)
    assert job.returncode == 1
    assert "Rank 1 has not entered barrier #2" in errors
    findings, stacks = saved_report(tmp_path).split("\nStacks\n")
    assert "barrier is timing out after 2 s" in findings
    assert "Rank 1 is asleep at train.py:9" in findings
    assert "train.py:9" in stacks and "train.py:10" in stacks


@pytest.mark.parametrize("whom", ["the controller", "every process"])
@pytest.mark.also_on_fake_gpu
def test_a_torchrun_job_saves_its_diagnosis_at_sigterm(hung_job, tmp_path, whom):
    job = hung_job("600")
    command = [sys.executable, "-m", "viceroy", "diagnose", "--controller", str(job.pid), "--json"]
    findings = []
    while not findings:
        output = subprocess.check_output([*command, "--timeline", tmp_path / "timeline.json"])
        findings = json.loads(output)["findings"]
    assert (findings[0]["kind"], findings[0]["ranks"]) == ("missing_from_collective", [1])
    assert "all_reduce" in (tmp_path / "timeline.json").read_text()

    family = psutil.Process(job.pid).children(recursive=True)
    job.terminate()
    for process in family if whom == "every process" else []:
        process.terminate()
    job.communicate(timeout=120)
    assert job.returncode == 1  # As torchrun's.
    report = saved_report(tmp_path)
    assert "[missing_from_collective] Rank 1 has not entered barrier #2" in report
    assert "asleep at train.py:9" in report
    assert psutil.wait_procs(family, timeout=60)[1] == []
