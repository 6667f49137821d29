"""An interrupt stops the cell and nothing else."""

import ctypes
import os
import signal

import psutil
import pytest

from kernel_client import Kernel


def interrupted(kernel, code, interrupt=None):
    cell = kernel.start(f"import asyncio, os, subprocess, time\nprint('ready')\n{code}")
    kernel.wait_until(lambda: cell.stdout)
    (interrupt or kernel.interrupt)()
    return kernel.finish(cell)


@pytest.mark.parametrize(
    "code",
    [
        "while True: pass",
        "time.sleep(1000)",
        "subprocess.run(['sleep', '1000'], check=True)",
        "while True: print('flood' * 20)",
        "while True: display(1)",
        "await asyncio.sleep(1000)",
        "await asyncio.sleep(0)\ntime.sleep(1000)",
        "async def spin():\n  while True: pass\nawait asyncio.gather(spin(), asyncio.sleep(1000))",
        "asyncio.run(asyncio.sleep(1000))",
        "input()",
        "await asyncio.to_thread(input)",
    ],
)
def test_a_busy_cell(kernel, code):
    kernel.run("kept = 1")
    cell = interrupted(kernel, code)
    assert cell.error["ename"] == "KeyboardInterrupt"
    assert kernel.run("kept").result == "1"


@pytest.mark.parametrize("wait", ["time.sleep(1000)", "await asyncio.sleep(1000)"])
def test_one_that_is_raised_in_a_finalizer(kernel, wait):
    cell = kernel.start(f"""import asyncio, time
class Slow:
    def __del__(self):
        print("ready")
        time.sleep(1000)
Slow()
{wait}""")
    kernel.wait_until(lambda: cell.stdout)
    kernel.interrupt()
    assert kernel.finish(cell).error["ename"] == "KeyboardInterrupt"
    assert "Exception ignored" not in cell.stderr


def test_a_shell_command(kernel):
    cell = kernel.start("!echo ready; sleep 1000")
    kernel.wait_until(lambda: cell.stdout)
    kernel.interrupt()
    assert "^C" in kernel.finish(cell).stdout


def test_by_message(kernel):
    def ask():
        assert kernel.request("interrupt_request", {}, "control")["status"] == "ok"

    assert interrupted(kernel, "time.sleep(1000)", ask).error["ename"] == "KeyboardInterrupt"


def test_while_idle(kernel):
    kernel.run("import asyncio; waiting = asyncio.create_task(asyncio.sleep(1000))")
    kernel.request("kernel_info_request", {})
    for _ in range(3):
        kernel.interrupt()
        kernel.request("kernel_info_request", {})
    assert kernel.run("waiting.done()").result == "False"


def test_a_task_that_holds_the_thread_between_cells(kernel):
    cell = kernel.run("""import asyncio
async def hog():
    print("hogging")
    while True: pass
task = asyncio.create_task(hog())""")
    kernel.wait_until(lambda: cell.stdout)
    kernel.interrupt()
    assert kernel.run("task.exception()").result == "KeyboardInterrupt()"


def test_a_late_answer_does_not_reach_the_next_prompt(kernel):
    cell = kernel.start("input()")
    kernel.wait_until(lambda: cell.prompts)
    kernel.interrupt()
    kernel.finish(cell)
    kernel.client.input("late")
    assert kernel.run("input()", answers=["fresh"]).result == "'fresh'"


def test_another_signal_does_not_end_a_prompt(kernel):
    cell = kernel.start("""import signal
signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
input()""")
    kernel.wait_until(lambda: cell.prompts)
    os.kill(kernel.pid, signal.SIGUSR1)
    kernel.wait_until(lambda: cell.stdout)
    kernel.client.input("answer")
    assert kernel.finish(cell).result == "'answer'"
    assert len(cell.prompts) == 1


def test_every_request_is_answered_in_a_storm(kernel):
    for number in range(200):
        cell = kernel.start(f"print({number}); {number}")
        while not cell.done:
            kernel.interrupt()
            kernel.request("kernel_info_request", {}, "control")
    assert kernel.run("print('calm')").stdout == "calm\n"


def test_while_a_cell_is_put_in_the_history(kernel):
    kernel.run("""import signal, sys, threading
def interrupt_before_unlocking(frame, event, argument):
    if event == "call" and frame.f_code is threading.Condition.__exit__.__code__:
        sys.setprofile(None)
        signal.raise_signal(signal.SIGINT)
sys.setprofile(interrupt_before_unlocking)""")
    assert kernel.execute("1").error["ename"] == "KeyboardInterrupt"
    assert kernel.run("2").result == "2"


@pytest.mark.parametrize(
    "wait",
    [
        "time.sleep(1000)",
        "threading.Event().wait()",
        "os.read(os.pipe()[0], 1)",
        "await asyncio.sleep(1000)",
        "await asyncio.to_thread(input)",
        "asyncio.run(asyncio.sleep(1000))",
        "from viceroy.actor import Channel; Channel.open()[1].recv().get()",
    ],
)
def test_a_signal_that_does_not_wake_the_main_thread(kernel, wait):
    """One sent to another thread stands for one that comes just before the wait."""
    other = kernel.run("""import asyncio, signal, threading
async def borrow_the_wakeup_descriptor():
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR2, print)
asyncio.run(borrow_the_wakeup_descriptor())
other = threading.Thread(target=threading.Event().wait, daemon=True)
other.start()
other.native_id""").result

    def interrupt_the_other_thread():
        kernel.wait_until(lambda: psutil.Process(kernel.pid).status() == psutil.STATUS_SLEEPING)
        assert ctypes.CDLL(None).tgkill(kernel.pid, int(other), signal.SIGINT) == 0

    cell = interrupted(kernel, wait, interrupt_the_other_thread)
    assert cell.error["ename"] == "KeyboardInterrupt"


def test_a_kernel_that_hangs_fails_one_test_only():
    with Kernel(setup="kept = 1") as kernel:
        cell = kernel.start("import time; time.sleep(1000)")
        with pytest.raises(AssertionError, match="timed out"):
            kernel.wait_until(lambda: cell.done, timeout=0)
        assert kernel.run("kept").result == "1"
