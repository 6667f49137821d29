"""`viceroy run` on each of two nodes, with torchrun's flags."""

import os
import signal
import socket
import subprocess

import psutil
import pytest

from daemons import MEETING, MET, TIMEOUT, VICEROY, all_end, free_port, is_listening, until, write

WAITING = """
    import os, signal, sys, time
    def save(number, frame):
        open(f"saved-{os.environ['RANK']}", "w").close()
        sys.exit(0)
    signal.signal(signal.SIGTERM, save)
    print(os.getpid(), flush=True)
    while True:
        time.sleep(0.1)
"""


@pytest.fixture
def node(tmp_path):
    """`node(FLAGS...)` starts one."""
    started = []

    def start(*flags, arguments=(), **environment):
        meeting = ["--nnodes=2", "--nproc-per-node=2", f"--rdzv-endpoint=localhost:{start.port}"]
        process = subprocess.Popen(
            [*VICEROY, "run", *meeting, "--local-addr=127.0.0.1", *flags, "train.py", *arguments],
            cwd=tmp_path,
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        started.append(process)
        return process

    start.port = free_port()
    yield start
    for process in started:
        with process:
            process.kill()


def end(process):
    return *process.communicate(timeout=TIMEOUT), process.returncode


def test_a_rank_that_fails_ends_every_node_and_restarts_restart_all(node, tmp_path):
    source = """
        import os, sys, time
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        own = sys.argv[1], os.environ["MASTER_ADDR"], os.environ.get("NCCL_SOCKET_IFNAME")
        if (os.environ["LOCAL_RANK"], *own) == ("1", "second", "127.0.0.1", None):
            raise ValueError(f"attempt {attempt}")
        time.sleep(1000)
    """
    write(tmp_path / "train.py", source)
    second = node("--node-rank=1", f"--rdzv-endpoint=127.0.0.1:{node.port}", arguments=["second"])
    first = node(
        "--node-rank=0", "--max-restarts=1", arguments=["first"], NCCL_SOCKET_IFNAME="eth7"
    )
    _, errors, code = end(first)
    assert code == 1 and "rank 3" in errors
    assert "ValueError: attempt 0" in errors and "ValueError: attempt 1" in errors
    assert end(second) == ("", "", 1)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_one_node_ends_the_job(node, tmp_path, number):
    write(tmp_path / "train.py", WAITING)
    first, second = node("--node-rank=0"), node("--node-rank=1")
    ranks = [int(first.stdout.readline()) for _ in range(4)]
    second.send_signal(number)
    _, errors, code = end(first)
    if number == signal.SIGTERM:
        assert (code, end(second)[2], len(list(tmp_path.glob("saved-*")))) == (143, 143, 4)
    else:
        assert code == 1 and "its agent's launcher has ended" in errors
    all_end(ranks)


def test_ranks_have_time_to_save_when_a_scheduler_signals_every_process(node, tmp_path):
    slowly = "signal.signal(number, signal.SIG_IGN); time.sleep(4); open("
    write(tmp_path / "train.py", WAITING.replace("open(", slowly))
    nodes = [node("--rdzv-conf=is_host=1"), node("--rdzv-conf=is_host=0")]
    ranks = [int(nodes[0].stdout.readline()) for _ in range(4)]
    agents = {psutil.Process(rank).ppid() for rank in ranks}
    for pid in (*(each.pid for each in nodes), *agents, *ranks):
        os.kill(pid, signal.SIGTERM)
    assert [end(each)[2] for each in nodes] == [143, 143]
    assert len(list(tmp_path.glob("saved-*"))) == 4


def test_nodes_with_different_keys_run_apart(node, tmp_path):
    write(tmp_path / "train.py", MEETING)
    first = node()
    until(lambda: is_listening(node.port))
    with socket.create_connection(("127.0.0.1", node.port)) as stray:
        stray.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert stray.recv(1) == b""
    _, errors, code = end(node("--rdzv-id=other"))
    assert code == 1 and "node 0 has --rdzv-id" in errors
    second = node(VICEROY_KEY="another key, long enough")
    output, errors, code = end(first)
    assert (output, code, end(second)) == (MET, 0, ("", "", 0))
    assert "the same VICEROY_KEY" in errors


@pytest.mark.parametrize(
    ("rank", "told"), [(0, "1 of 2 nodes did not come"), (1, "node 0 does not answer")]
)
def test_a_node_that_is_alone_gives_up(node, tmp_path, rank, told):
    write(tmp_path / "train.py", MEETING)
    _, errors, code = end(node(f"--node-rank={rank}", "--rdzv-conf=join_timeout=1"))
    assert code == 1 and told in errors
