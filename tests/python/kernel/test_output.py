"""All output reaches the cell that caused it, in order and in few messages."""

import re
from pathlib import Path


def test_native_code_and_child_processes_print_in_order(kernel):
    cell = kernel.run("""import ctypes, os, subprocess, sys
print("python")
os.write(1, b"descriptor\\n")
ctypes.CDLL(None).puts(b"c")
subprocess.run("echo child; echo warning >&2", shell=True, stdout=sys.stdout)
print("original", file=sys.__stdout__)
sys.stdout.buffer.write(b"bytes\\n")
_ = ctypes.CDLL(None).printf(b"unfinished")""")
    assert cell.stdout == "python\ndescriptor\nc\nchild\noriginal\nbytes\nunfinished"
    assert cell.stderr == "warning\n"


def test_bytes_that_are_no_text_harm_nothing(kernel):
    cell = kernel.run("import os; os.write(1, b'a\\xffb '); print('\\ud800\\0')")
    assert cell.stdout == "a\ufffdb \\ud800\0\n"


def test_more_than_a_pipe_holds_can_be_written_with_the_gil_held(kernel):
    cell = kernel.run("import ctypes; _ = ctypes.PyDLL(None).puts('é'.encode() * 300_000)")
    assert cell.stdout == "é" * 300_000 + "\n"


def test_forked_children_print(kernel):
    cell = kernel.run("""import multiprocessing
child = multiprocessing.get_context("fork").Process(target=print, args=["forked"])
child.start(); child.join()""")
    assert cell.stdout == "forked\n"


def test_a_thread_stays_with_its_cell_while_idle_and_during_another(kernel):
    first = kernel.run("""import threading
go = threading.Semaphore(0)
handle = display("start", display_id=True)
def report():
    for moment in ("busy", "idle"):
        go.acquire()
        print(moment)
        handle.update(moment)
threading.Thread(target=report).start()""")
    second = kernel.start("go.release(); print(input())")
    kernel.wait_until(lambda: second.prompts and len(first.displays) == 2)
    kernel.client.input("second")
    kernel.finish(second)
    kernel.run("threading.Timer(0.1, go.release).start()")
    kernel.wait_until(lambda: len(first.displays) == 3)
    assert (first.stdout, second.stdout) == ("busy\nidle\n", "second\n")
    assert first.contents("update_display_data")[-1]["data"] == {"text/plain": "'idle'"}


def test_a_pools_threads_print_in_the_cell_that_is_running(kernel):
    kernel.run("import concurrent.futures as f; pool = f.ThreadPoolExecutor(1); pool.submit(int)")
    assert kernel.run("pool.submit(print, 'now').result()").stdout == "now\n"


def test_many_threads_lose_nothing(kernel):
    cell = kernel.run("""import sys, threading
def chatter(name):
    for i in range(2000):
        (sys.stdout, sys.stderr)[i % 2].write(f"{name} {i}\\n")
        sys.stdout.flush()
        if i % 100 == 0:
            display(i)
threads = [threading.Thread(target=chatter, args=[name]) for name in range(4)]
for thread in threads: thread.start()
for thread in threads: thread.join()""")
    lines = (cell.stdout + cell.stderr).splitlines()
    assert sorted(lines) == sorted(f"{name} {i}" for name in range(4) for i in range(2000))
    assert len(cell.displays) == 80


def test_prints_are_gathered(kernel):
    cell = kernel.run("for i in range(50_000): print(i, flush=True)")
    assert cell.stdout.split() == [str(i) for i in range(50_000)]
    assert len(cell.contents("stream")) < 2000


def test_a_flood_shows_its_start_and_end_and_keeps_the_rest(kernel):
    cell = kernel.run("""import sys
for i in range(20_000): sys.stdout.write(f"{i:999}\\n")
print("the end")
print("a warning", file=sys.stderr)""")
    assert len(cell.stdout) < 10_000_000
    assert cell.stdout.endswith("the end\n")
    assert cell.stderr == "a warning\n"
    shown, kept = re.match(r"([ \d\n]*)\[too much.*? kept in (\S+)\]", cell.stdout).groups()
    numbers = (shown + Path(kept).read_text()).split()[:-2]
    assert numbers == [str(i) for i in range(20_000)]
    assert kernel.run("print('next')").stdout == "next\n"


def test_a_burst_of_displays_is_delivered_whole(kernel):
    cell = kernel.run("for i in range(2500): display({'text/plain': str(i)}, raw=True)")
    assert [shown["text/plain"] for shown in cell.displays] == [str(i) for i in range(2500)]
