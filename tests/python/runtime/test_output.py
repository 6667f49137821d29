"""What ranks print, in a notebook and in a script; `%logs`, `viceroy logs` and `%%on`."""

import json
import os
import subprocess

import pytest

from kernel_client import Kernel

SETUP = """
import ctypes, os, sys, threading
from viceroy.actor import Actor, current_rank, endpoint, this_host

class Talker(Actor):
    mood = "calm"

    @endpoint
    def run(self, function):
        return function(current_rank().rank)

procs = this_host().spawn_procs({"gpus": 4})
talkers = procs.spawn("talkers", Talker)
talkers.initialized.get()
"""


@pytest.fixture(scope="module")
def kernel():
    with Kernel(setup=SETUP) as kernel:
        yield kernel


def lines_by_rank(text):
    """Unfolds "[ranks 0-2] line", since how much folds depends on timing."""
    lines = {}
    for line in text.splitlines():
        prefix, _, rest = line.partition("] ")
        for part in prefix.split()[-1].split(","):
            first, _, last = part.partition("-")
            for rank in range(int(first), int(last or first) + 1):
                lines.setdefault(rank, []).append(rest)
    return lines


def test_python_c_and_child_output_reach_the_cell_before_the_result(kernel):
    cell = kernel.run("""
def talk(rank):
    print("python", rank)
    ctypes.CDLL(None).puts(b"native")
    os.system("echo child")
    os.write(2, b"bad \\xff byte\\n")

talkers.run.call(talk).get()
print("after")
""")
    assert cell.stdout.endswith("\nafter\n")
    assert lines_by_rank(cell.stdout.removesuffix("after\n")) == {
        rank: [f"python {rank}", "native", "child"] for rank in range(4)
    }
    assert lines_by_rank(cell.stderr) == dict.fromkeys(range(4), ["bad \ufffd byte"])


def test_late_output_goes_to_the_cell_that_caused_it(kernel, tmp_path):
    first = kernel.run(f"""
gate = "{tmp_path}/gate"
os.mkfifo(gate)
one = talkers.slice(gpus=1)
one.run.broadcast(lambda rank: print(open(gate).read()))
""")
    second = kernel.run("""
pending = one.run.call(lambda rank: print("for the second"))
with open(gate, "w") as file:
    file.write("for the first")
pending.get();
""")
    assert second.stdout == "[rank 1] for the second\n"
    assert kernel.wait_until(lambda: first.stdout) == "[rank 1] for the first\n"


def test_logs_filter_by_rank_and_pattern_and_outlive_their_mesh(kernel):
    kernel.run("""
brief = this_host().spawn_procs({"gpus": 3}, name="brief")
brief.spawn("talkers", Talker).run.call(lambda rank: print(f"same\\nloss {rank}\\n<b>")).get()
brief.stop().get()
""")
    assert kernel.run("%logs brief 1:3 -g 'same|loss [2]{1}'").result == (
        "[ranks 1,2] same\n[rank 2] loss 2"
    )
    command = ["viceroy", "logs", "brief", "--tail", "1", "--json", "--controller", str(kernel.pid)]
    assert json.loads(subprocess.check_output(command, timeout=120)) == {
        "lines": [{"mesh": "brief", "ranks": [0, 1, 2], "stream": "stdout", "text": "<b>"}]
    }
    for line, why in [("-g (", "not a regular expression"), ("nothing", "no mesh named")]:
        failed = kernel.execute(f"%logs {line}")
        assert failed.error and why in failed.stderr + failed.traceback


def test_a_flood_stalls_neither_other_ranks_nor_the_notebook(kernel):
    cell = kernel.run("""
def flood(rank):
    while True:
        os.write(1, b"flood\\n" * 1000)

noisy = this_host().spawn_procs({"gpus": 2}, name="noisy")
pair = noisy.spawn("pair", Talker)
pair.slice(gpus=0).run.broadcast(flood)
for number in range(200):
    pair.slice(gpus=1).run.call_one(lambda rank: print(number)).get(60)
noisy.stop(timeout=0.5).get()
""")
    assert lines_by_rank(cell.stdout)[1] == [str(number) for number in range(200)]
    assert "too much output to show here; %logs" in cell.stdout
    assert len(cell.stdout) < 1 << 20
    assert kernel.run("%logs noisy 0 -n 1").result.startswith("[rank 0] f")


def test_on_runs_a_cell_on_each_rank_and_keeps_its_variables(kernel):
    kernel.run("%%on talkers 0,1,3\nodd = rank % 2\nself.mood = 'seen'")
    assert kernel.run("%%on talkers 0,1,3\nodd").stdout == "[rank 0] 0\n[ranks 1,3] 1\n"
    assert kernel.run("%%on talkers\nself.mood").stdout == "[ranks 0,1,3] 'seen'\n[rank 2] 'calm'\n"
    awaiting = "%%on procs gpus=2:4\nimport asyncio\nawait asyncio.sleep(0, rank)"
    assert kernel.run(awaiting).stdout == "[rank 2] 2\n[rank 3] 3\n"


def test_on_reports_errors_by_rank_with_their_line(kernel):
    failed = kernel.execute("%%on talkers\nx = 1\n1 / (rank - 2)")
    assert "rank 2: ZeroDivisionError" in failed.traceback
    assert "line 3" in failed.traceback and "1 / (rank - 2)" in failed.traceback
    assert kernel.execute("%%on talkers\n1 +").error["ename"] == "SyntaxError"


SCRIPT = """
    import logging
    from monarch.actor import Actor, endpoint, this_host

    class Talker(Actor):
        @endpoint
        def talk(self, lines):
            print(lines, end="")
            logging.debug("detail")

    procs = this_host().spawn_procs({"gpus": 3})
    talkers = procs.spawn("talkers", Talker)
"""


def test_a_script_gets_all_output_unchanged(run_script):
    done = run_script(
        SCRIPT
        + """
    talkers.talk.broadcast("".join(f"line {n}\\n" for n in range(100_000)))
    """
    )
    assert sorted(done.stdout.splitlines()) == sorted([f"line {n}" for n in range(100_000)] * 3)
    assert done.stderr == ""


def test_what_the_terminal_cannot_encode_is_escaped_not_lost(run_script):
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = run_script(SCRIPT + "    talkers.talk.choose('café\\n').get()", env=ascii_only)
    assert done.stdout == "caf\\xe9\n"


def test_logging_option_labels_and_folds(run_script):
    done = run_script(
        SCRIPT
        + """
    procs.logging_option(True, aggregate_window_sec=600, level=logging.DEBUG).get()
    talkers.talk.call("hello\\n").get()
    """
    )
    assert done.stdout == "[ranks 0-2] hello\n"
    assert done.stderr.count("detail") == 3
