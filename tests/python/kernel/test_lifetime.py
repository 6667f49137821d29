"""However the kernel ends, nothing that it started is left."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from kernel_client import TIMEOUT, Kernel

START_THINGS = """
import atexit, subprocess, threading, time
from viceroy.actor import this_host
procs = this_host().spawn_procs({"gpus": 2})
procs.initialized.get()
threading.Thread(target=time.sleep, args=[1000]).start()
"""


def assert_all_end(processes):
    def running():
        left = []
        for process in psutil.wait_procs(processes, timeout=0.1)[1]:
            try:
                if process.status() != psutil.STATUS_ZOMBIE:
                    left.append(process)
            except psutil.NoSuchProcess:
                continue
        return left

    assert any(not running() for _ in range(10 * TIMEOUT)), running()


@pytest.mark.parametrize("busy", [False, True])
def test_a_shutdown_runs_exit_handlers_and_ends_the_children(tmp_path, busy):
    with Kernel(cwd=tmp_path) as kernel:
        kernel.run(START_THINGS + "child = subprocess.Popen(['sleep', '1000'])")
        kernel.run("atexit.register(open, 'ended', 'w'); log = open('log', 'w'); log.write('all')")
        if busy:
            cell = kernel.start("print('busy'); time.sleep(1000)")
            kernel.start("time.sleep(1000)")
            kernel.wait_until(lambda: cell.stdout)
        family = psutil.Process(kernel.pid).children(recursive=True)
        assert len(family) >= 4
        shutdown = kernel.send("shutdown_request", {"restart": False}, "control")
        assert kernel.wait_until(lambda: shutdown.reply) == {"status": "ok", "restart": False}
        assert kernel.manager.provisioner.process.wait(TIMEOUT) == 0
        assert_all_end(family)
    assert (tmp_path / "ended").exists()
    assert (tmp_path / "log").read_text() == "all"


@pytest.mark.parametrize(
    "end",
    [
        lambda kernel: os.kill(kernel.pid, signal.SIGKILL),
        lambda kernel: kernel.manager.restart_kernel(),
        lambda kernel: kernel.manager.restart_kernel(now=True),
        lambda kernel: kernel.run("exit()"),
    ],
    ids=["killed", "restarted", "killed-and-restarted", "exit"],
)
def test_no_process_outlives_the_kernel(end):
    with Kernel() as kernel:
        kernel.run(START_THINGS)
        process = psutil.Process(kernel.pid)
        family = [process, *process.children(recursive=True)]
        assert len(family) >= 4
        end(kernel)
        assert_all_end(family)


def test_the_kernel_ends_with_the_server_that_started_it():
    server = f"""
import os, psutil, sys
sys.path[:] = {sys.path}
from kernel_client import Kernel
kernel = Kernel()
print(kernel.pid, kernel.manager.connection_file, flush=True)
input()
kernel._home.cleanup()
os._exit(0)"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", server], **pipes) as process:
        pid, connection_file = process.stdout.readline().split()
        kernel = psutil.Process(int(pid))
        os.unlink(connection_file)
        process.stdin.write("\n")
    assert_all_end([kernel])


@pytest.mark.parametrize("text", [None, "not JSON", json.dumps({"ip": 5})])
def test_a_bad_connection_file_is_named(tmp_path, text):
    path = tmp_path / "connection.json"
    if text:
        path.write_text(text)
    command = [sys.executable, "-m", "viceroy.kernel", "-f", path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert result.returncode == 1
    assert f"connection file {path}" in result.stderr
    assert "Traceback" not in result.stderr
