"""Controller programs under `viceroy run`: how they end, and what `monarch` means in them."""

import gzip

import pytest

WORKER = """
    import os, subprocess, sys, time
    import monarch.actor
    from monarch.actor import Actor, current_rank, endpoint, this_host

    class Worker(Actor):
        @endpoint
        def run(self, function):
            return function(current_rank().rank)

        def __cleanup__(self, error):
            print("cleaned up")

    workers = this_host().spawn_procs({"gpus": 3}).spawn("workers", Worker)
"""


def test_a_fault_ends_a_script_that_is_blocked_with_the_first_cause(run_script):
    done = run_script(
        WORKER
        + """
    workers.run.broadcast(lambda rank: rank == 0 or {}["the cause"])
    try:
        time.sleep(1000)
    finally:
        print("unwound")
    """
    )
    assert done.returncode == 1
    assert "KeyError: 'the cause'" in done.stderr and "workers" in done.stderr
    assert "KeyboardInterrupt" not in done.stderr
    assert "unwound" in done.stdout and done.stdout.count("cleaned up") == 3


@pytest.mark.parametrize(
    "rest",
    [
        "time.sleep(1000)",
        "pass",
        "signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(1000)",
        "threading.Thread(target=time.sleep, args=[1000]).start(); time.sleep(1000)",
    ],
)
def test_a_fault_lets_every_exit_handler_run_once(run_script, rest):
    done = run_script(
        """
    import atexit, signal, threading
    from viceroy._runtime.core import supervision
    supervision._LAST_CHANCE = 1
    atexit.register(print, "saved early")"""
        + WORKER
        + f"""
    atexit.register(lambda: (time.sleep(2), print("saved late")))  # It outlasts the last chance.
    workers.run.broadcast(lambda rank: 1 / rank)
    {rest}
    """
    )
    saved = [line for line in done.stdout.splitlines() if line.startswith("saved")]
    assert (done.returncode, saved) == (1, ["saved late", "saved early"]), done.stderr


def test_a_fault_lets_open_files_be_flushed(run_script, tmp_path):
    source = "    log = open('log', 'w'); log.write('all'); workers.run.broadcast(lambda n: 1 / n)"
    assert run_script(WORKER + source).returncode == 1
    assert (tmp_path / "log").read_text() == "all"


def test_open_files_are_flushed_when_a_script_swallows_the_interrupt(run_script, tmp_path):
    source = """
    import atexit, contextlib, gzip
    from viceroy._runtime.core import supervision
    supervision._LAST_CHANCE = 0.1
    log, packed = open("log", "w"), gzip.open("log.gz", "wt")
    log.write("early"), packed.write("all")
    atexit.register(log.write, " and late")
    workers.run.broadcast(lambda rank: 1 / rank)
    while True:
        with contextlib.suppress(BaseException):
            time.sleep(1000)
    """
    assert run_script(WORKER + source).returncode == 1
    assert (tmp_path / "log").read_text() == "early and late"
    assert gzip.decompress((tmp_path / "log.gz").read_bytes()) == b"all"


def test_a_fault_just_before_the_end_is_not_lost(run_script):
    done = run_script(WORKER + "    workers.run.broadcast(lambda rank: 1 / rank)")
    assert done.returncode == 1
    assert "rank 0: ZeroDivisionError" in done.stderr


def test_a_script_does_not_wait_for_ranks_that_hang_after_a_death(run_script):
    done = run_script(
        WORKER
        + """
    monarch.configure(stop_timeout="100ms")
    workers.run.call(lambda rank: os._exit(7) if rank == 2 else time.sleep(1000)).get()
    """
    )
    assert done.returncode == 1
    assert "rank 2: its process" in done.stderr and "exited with code 7" in done.stderr


@pytest.mark.parametrize(("hook", "status"), [("print('heard')", 0), ("sys.exit(1)", 1)])
def test_the_hook_decides(run_script, hook, status):
    done = run_script(
        WORKER
        + f"""
    monarch.actor.unhandled_fault_hook = lambda failure: {hook}
    workers.run.broadcast(lambda rank: 1 / rank)
    """
    )
    assert done.returncode == status
    assert "heard" in done.stdout if status == 0 else "ZeroDivisionError" in done.stderr


def test_an_error_of_the_script_itself_is_shown_as_python_shows_it(run_script):
    done = run_script("import sys\nraise ValueError(sys.argv[1:])", "--nproc-per-node", "2")
    assert done.returncode == 1
    assert done.stderr.count("File ") == 1
    assert "ValueError: ['--nproc-per-node', '2']" in done.stderr
    assert run_script("raise SystemExit(5)").returncode == 5


def test_monarch_is_viceroy_in_procs_and_in_the_interpreters_that_they_start(run_script):
    done = run_script(
        WORKER
        + """
    SAME = "import monarch.actor, viceroy.actor; print(monarch.actor is viceroy.actor)"
    exec(SAME)
    first = workers.slice(gpus=0)
    first.run.call_one(lambda _: exec(SAME)).get()
    first.run.call_one(lambda _: subprocess.run([sys.executable, "-c", SAME], check=True)).get()
    """
    )
    assert done.stdout.split()[:3] == ["True"] * 3, done.stderr


def test_what_viceroy_lacks_says_so(run_script):
    statements = [
        "import monarch.distributed_telemetry",
        "from monarch import distributed_telemetry",
        "from monarch._src.job.job import BatchJob",
        "from monarch._src.actor.mock import patch_tensor_engine",
        "from monarch import Simulator",
        "monarch.grad_generator",
        "from monarch.actor import something_new",
        "from monarch.job.spmd import serve; serve()",
    ]
    done = run_script(f"""
    import monarch.actor, monarch.spmd
    for statement in {statements}:
        try:
            exec(statement)
        except (ImportError, AttributeError, NotImplementedError) as error:
            print(statement, "Viceroy does not have" in str(error))
    """)
    assert done.stdout.splitlines() == [f"{each} True" for each in statements], done.stderr
