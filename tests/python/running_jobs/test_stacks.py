"""Finding and reading ranks that need no torch, on each Python that this machine has."""

import functools
import glob
import os
import signal
import subprocess
import sys

import pytest

from daemons import VICEROY, program, until, write
from machines import places

JOB = """
import multiprocessing, os, sys, threading

def block(name, rank):
    with open(f"{name}.{rank}", "w") as file:
        file.write(str(os.getpid()))
    threading.Event().wait()

def odd(name, rank):
    step = 7
    block(name, rank)

def load(name):
    block(name + "-worker", 0)

def main(name, rank):
    if "fork" in sys.argv and rank == 0:
        multiprocessing.get_context("fork").Process(target=load, args=(name,)).start()
    odd(name, rank) if rank == 1 else block(name, rank)

if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
"""
MEETING = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500}


@pytest.fixture(autouse=True)
def script(machine):
    write(machine.folder / "job.py", JOB)


def start(machine, name, variables, ranks=range(3), python=sys.executable, more=()):
    """The pids, once every rank waits. `variables` gives each rank's."""
    for rank in ranks:
        machine.start(python, "job.py", name, rank, *more, **variables(rank))
    return asleep(machine, name, len(ranks))


def asleep(machine, name, count):
    pids = machine.ready(name, count)
    until(lambda: all(machine.state(pid) == "S" for pid in pids.values()))
    return pids


def by_rank(rank):
    return MEETING | {"RANK": rank, "WORLD_SIZE": 3}


def callers(report, mesh="ranks"):
    return {
        tuple(group["ranks"]): [f["function"] for f in group["frames"] if "job.py" in f["file"]][2:]
        for group in report["groups"]
        if group["mesh"] == mesh
    }


SPLIT = {(1,): ["odd", "block"], (0, 2): ["block"]}


@functools.cache
def pythons():
    """Debian's and conda-forge's are static, and pyenv's shared. VICEROY_TEST_PYTHONS adds more."""
    found = glob.glob(os.path.expanduser("~/.pyenv/versions/3.1[0-4]*/bin/python"))
    found += glob.glob("/usr/bin/python3.1[0-4]")
    return [sys.executable, *sorted(found), *os.environ.get("VICEROY_TEST_PYTHONS", "").split()]


@pytest.mark.parametrize("python", pythons())
def test_ranks_of_any_python_are_merged_with_their_children(machine, python):
    pids = start(machine, "job", by_rank, python=python, more=["fork"])
    asleep(machine, "job-worker", 1)
    machine.run("kill", "-STOP", pids[1], check=True)
    until(lambda: machine.state(pids[1]) == "T")

    report = machine.viceroy("stacks", "--pid", pids[2], "--locals")
    assert callers(report) == SPLIT
    odd = report["groups"][0]
    assert odd["state"] == "stopped"
    frame = next(frame for frame in odd["frames"] if frame["function"] == "odd")
    assert (frame["source"], frame["locals"]["step"]) == ("block(name, rank)", {"1": "7"})
    assert odd["frames"][-1]["place"].startswith("threading.py:")
    (worker,) = report["others"]
    assert (worker["kind"], worker["ranks"]) == ("child", [0])
    assert worker["frames"][0]["function"] == "load"
    assert [machine.state(pid) for pid in pids.values()] == ["S", "T", "S"]


def another_python():
    others = [path for path in pythons()[1:] if f"3.{sys.version_info.minor}" not in path]
    return others[-1] if others else pytest.skip("needs another version of Python")


def test_native_frames_of_another_python(machine):
    pids = start(machine, "job", by_rank, [0], another_python())
    frames = machine.viceroy("stacks", "--pid", pids[0], "--native")["groups"][0]["frames"]
    kinds = [frame["native"] for frame in frames]
    assert kinds == sorted(kinds) and not kinds[0]
    assert any("PyThread_acquire_lock" in frame["function"] for frame in frames)


@pytest.mark.parametrize("other", [False, True])
def test_a_job_in_a_container_is_read_from_outside(machine, other):
    python = another_python() if other else sys.executable
    container = ["unshare", "--pid", "--fork", "--mount-proc"]
    outer = machine.start(*container, python, "job.py", "job", 1)
    machine.ready("job")
    assert callers(machine.viceroy("stacks", "--pid", outer)) == {(0,): ["odd", "block"]}


def test_each_launchers_worlds_are_told_apart(machine):
    launchers = {
        "torchrun": lambda rank: (
            by_rank(rank)
            | {"TORCHELASTIC_RUN_ID": "none"}
            | {"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 1, "SLURM_STEP_ID": 1}
        ),
        "Slurm": lambda rank: (
            {"SLURM_PROCID": rank, "SLURM_STEP_NUM_TASKS": 3, "SLURM_STEP_ID": 0}
            | (by_rank(rank) if rank != 1 else {})  # Rank 1 has not got that far.
        ),
        "MPI": lambda rank: {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_SIZE": 3},
    }
    pids = {name: start(machine, name, variables) for name, variables in launchers.items()}
    for name in launchers:
        report = machine.viceroy("stacks", "--pid", pids[name][0])
        assert (callers(report), len(report["groups"])) == (SPLIT, 2)
        listed = ", ".join(map(str, pids[name].values()))
        assert f"numbered by {name}." in report["notes"][-1] and listed in report["notes"][-1]

    report = machine.viceroy("stacks", "--hosts", "localhost")
    assert [callers(report, mesh) for mesh in ("ranks", "ranks (2)", "ranks (3)")] == [SPLIT] * 3


def test_a_rank_that_numbers_itself_and_starts_its_peers_as_lightning_does(machine):
    launcher = """
        import os, subprocess, sys, job
        if "LOCAL_RANK" not in os.environ:
            os.environ.update(LOCAL_RANK="0", WORLD_SIZE="3", MASTER_ADDR="127.0.0.1")
            for rank in "12":
                subprocess.Popen([sys.executable, *sys.argv], env=os.environ | {"LOCAL_RANK": rank})
        job.main("job", int(os.environ["LOCAL_RANK"]))
    """
    machine.start(sys.executable, write(machine.folder / "fit.py", launcher))
    report = machine.viceroy("stacks", "--pid", asleep(machine, "job", 3)[2])
    assert ([group["ranks"] for group in report["groups"]], report["others"]) == ([[1], [0, 2]], [])


def test_ranks_left_by_an_earlier_run_are_another_world(machine):
    def launch(name, ranks):
        each = f"RANK=$r {sys.executable} job.py {name} $r"
        loop = f"for r in {' '.join(ranks)}; do {each} & done; wait"
        machine.start("sh", "-c", loop, WORLD_SIZE=3, **MEETING)
        return asleep(machine, name, len(ranks))

    launch("earlier", "12")
    report = machine.viceroy("stacks", "--pid", launch("later", "02")[0])
    assert places(report) == {(1,): "dead", (0, 2): "block"}


def test_ranks_on_other_hosts_are_not_called_dead(machine):
    node = {"WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 2, "MASTER_ADDR": "node0"}
    pids = start(machine, "job", lambda rank: node | {"RANK": rank, "LOCAL_RANK": rank - 2}, [2])
    report = machine.viceroy("stacks", "--pid", pids[2])
    assert places(report) == {(2,): "block", (3,): "dead"}
    assert any(note.startswith("ranks 0,1: not found") for note in report["notes"])


def test_the_function_and_the_magic_in_the_jobs_own_parent(machine):
    """A thread that waits for a child is told of its ptrace stops too, if they are its own."""
    parent = """
        import subprocess, sys, threading
        from IPython.core.interactiveshell import InteractiveShell
        from viceroy import debug
        spin = "print(flush=True)\\nfor step in range(10**12): pass"
        job = subprocess.Popen([sys.executable, "-c", spin], stdout=-1, stderr=-1)
        job.stdout.readline()
        threading.Thread(target=job.wait, daemon=True).start()
        shell = InteractiveShell()
        shell.run_line_magic("load_ext", "viceroy.magics")
        assert debug.stacks(pid=job.pid).groups[0].frames[0].line == 2
        assert "&lt;module&gt;" in shell.run_line_magic("stacks", f"--pid {job.pid}")._repr_html_()
        report = shell.run_line_magic("diagnose", f"--pid {job.pid}")
        assert not report.findings and "no ledger" in report._repr_html_()
        assert job.returncode is None
    """
    done = machine.run(sys.executable, write(machine.folder / "parent.py", parent))
    assert done.returncode == 0, done.stderr


def test_bad_input_gets_one_line_with_the_cause(machine):
    sleeper = machine.start("sleep", 1000)
    until(lambda: (machine.proc(sleeper) / "comm").read_text() == "sleep\n")
    for arguments, cause in [
        (["stacks", "--pid", sleeper], "(sleep) and its children do not run Python"),
        (["diagnose", "--pid", 99999], "there is no process 99999"),
        (["stacks", "--pid", 0], "a pid is a number above 0"),
        (["stacks", "--pid", 1, "trainers"], "a mesh cannot be combined with --pid"),
        (["stacks", "--pid", 1, "--hosts", "a,b"], "a pid belongs to one host"),
        (["stacks", "--slurm-job", "1;id"], "a Slurm job's id is like 1234"),
        (["stacks", "--hosts=-oProxyCommand=id"], "-oProxyCommand"),
        (["diagnose", "--hosts", "localhost"], "no rank of yours runs on localhost"),
    ]:
        assert cause in machine.refusal(*arguments)


def test_a_job_that_may_not_be_read_says_how_to_allow_it(machine):
    without_ptrace = [program("setpriv"), "--bounding-set=-sys_ptrace"]
    for name, change in [("other", "os.setuid(65534)"), ("closed", "CDLL(None).prctl(4, 0)")]:
        code = f"import os, time; from ctypes import CDLL; f = open('{name}.0', 'w'); {change}"
        machine.start(
            sys.executable, "-c", f"{code}; print(os.getpid(), file=f); f.close(); time.sleep(999)"
        )

    told = machine.refusal("stacks", "--pid", machine.ready("other")[0], prefix=without_ptrace)
    assert "belongs to the user nobody" in told
    told = machine.refusal("diagnose", "--pid", machine.ready("closed")[0], prefix=without_ptrace)
    assert "forbids reading" in told and "SYS_PTRACE" in told


@pytest.mark.parametrize("other", [False, True])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_reader_that_is_killed_while_it_holds_a_thread_leaves_it_running(machine, other, number):
    spin = "import os; open('job.0', 'w').write(str(os.getpid()))\nwhile True: pass"
    machine.start(another_python() if other else sys.executable, "-c", spin)
    pid = machine.ready("job")[0]
    status = os.open(machine.proc(pid) / "status", os.O_RDONLY)

    def is_held():
        return b"TracerPid:\t0\n" not in os.pread(status, 4096, 0)

    def caught_holding():
        command = [*machine.enter, *VICEROY, "stacks", "--native", "--pid", str(pid)]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True) as reader:
            while reader.poll() is None:
                if is_held():
                    os.killpg(reader.pid, number)
                    return True
        return False

    until(caught_holding, "a look at the held thread")
    until(lambda: not is_held())
    assert machine.state(pid) == "R"
    until(lambda: "viceroy" not in machine.run("ps", "-eo", "args").stdout, "the reader's end")
    os.close(status)


# Runs its arguments with process_vm_readv refused. Classic BPF: load, compare, refuse, allow.
WITHOUT_READV = """
import ctypes, os, platform, struct, sys
number = {"x86_64": 310, "aarch64": 270}[platform.machine()]
steps = 0x20, 0, 0, 0, 0x15, 0, 1, number, 6, 0, 0, 0x50001, 6, 0, 0, 0x7FFF0000
code = ctypes.create_string_buffer(struct.pack("HBBI" * 4, *steps))
assert ctypes.CDLL(None).prctl(22, 2, struct.pack("HP", 4, ctypes.addressof(code))) == 0
os.execvp(sys.argv[1], sys.argv[1:])
"""


@pytest.mark.parametrize("other", [False, True])
def test_ranks_that_can_be_listed_but_not_read_as_under_yama(machine, other):
    python = pythons()[1] if other and another_python() else sys.executable
    pid = start(machine, "job", by_rank, [0], python)[0]
    (machine.folder / "closed").touch(0)
    machine.run("mount", "--bind", "closed", f"/proc/{pid}/mem", check=True)
    without_override = [program("setpriv"), "--bounding-set=-dac_override,-dac_read_search"]
    prefix = [sys.executable, "-c", WITHOUT_READV, *without_override]
    told = machine.refusal("diagnose", "--pid", pid, prefix=prefix)
    assert f"process {pid} on" in told and "forbids reading its memory" in told and "sudo" in told


def test_ranks_of_another_python_are_watched_too(machine):
    pids = start(machine, "job", by_rank, python=another_python())
    machine.run("kill", "-STOP", pids[1], check=True)
    (finding,) = machine.viceroy("diagnose", "--pid", pids[0])["findings"]
    assert (finding["kind"], finding["ranks"]) == ("frozen", [1])
    assert f"(pid {pids[1]} on " in finding["message"] and "job.py:7" in finding["message"]
