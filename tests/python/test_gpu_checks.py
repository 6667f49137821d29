"""The checks of `viceroy doctor --gpu` and of the GPU bundle."""

import os
import subprocess
import sys

import psutil
import pytest

from viceroy import _doctor
from viceroy._doctor import gpu

HANGS = """
import subprocess, threading
print(subprocess.Popen(["sleep", "600"]).pid)
threading.Event().wait()
"""


def test_one_that_hangs_is_killed_with_its_children_and_shows_its_stack(tmp_path):
    for seconds in (0.5, 5, 50):  # Until Python has had the time to start.
        outcome = gpu.run_limited([sys.executable, "-Sc", HANGS], seconds, tmp_path, os.environ)
        if outcome.output[:1].isdigit():
            break
    assert outcome.status == "timed out" and "in <module>" in outcome.output
    child = int(outcome.output.split()[0])
    with pytest.raises(psutil.NoSuchProcess):
        while psutil.Process(child).status() != psutil.STATUS_ZOMBIE:
            pass
        raise psutil.NoSuchProcess(child)


@pytest.mark.parametrize("has_gpu", [False, True])
def test_doctor_fails_if_a_check_does_or_cannot_run(monkeypatch, has_gpu):
    found = _doctor.Check("ok" if has_gpu else "missing", "")
    monkeypatch.setattr(_doctor, "_CHECKS", dict.fromkeys(["GPU", "torch"], lambda: found))
    outcomes = {"graphs": gpu.Outcome("failed", 1, "Traceback\nRuntimeError: capture failed\n")}
    fine = gpu.Outcome("passed", 1, "fine")
    monkeypatch.setattr(gpu, "run", lambda name, *_, **__: outcomes.get(name, fine))
    assert not _doctor.examine().is_broken
    report = _doctor.examine(on_gpu=True)
    assert report.is_broken
    assert ("RuntimeError: capture failed" if has_gpu else "without a GPU") in str(report)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", gpu.ALL)
def test_the_variant_for_a_cpu_passes(name):
    outcome = gpu.run(name, "cpu", quick=True, seconds=280)
    assert outcome.status == "passed", outcome.output


# With time for a busy machine, and without the check of gloo, which the stand-in takes for NCCL.
DOCTOR = """
import functools, sys, torch
from viceroy import _doctor, cli
_doctor.gpu.run = functools.partial(_doctor.gpu.run, seconds=280)
_doctor._CHECKS = {"torch": lambda: _doctor.Check("ok", ""), "GPU": _doctor._gpu}
sys.exit(cli.main())
"""


@pytest.fixture
def on_one_fake_gpu(on_fake_gpu, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
def test_doctor_passes_on_the_stand_in(on_one_fake_gpu):
    command = [sys.executable, "-c", DOCTOR, "doctor", "--gpu"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(f"GPU {name} " in done.stdout for name in gpu.QUICK), done.stdout


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["fsdp", "hangs", "replay", "large_model", "pause"])
def test_the_rest_of_the_bundles_checks_pass_on_the_stand_in(on_one_fake_gpu, name):
    """But for `transfers`, which needs the driver."""
    outcome = gpu.run(name, "cuda", quick=name not in gpu.QUICK, seconds=280)
    assert outcome.status == "passed", outcome.output
