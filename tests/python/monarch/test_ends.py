"""Ends and open sockets, which a recorded program cannot show."""

import socket
import subprocess
import sys

import pytest

from daemons import TIMEOUT
from viceroy import config
from viceroy.actor import Actor, Channel, SupervisionError, attach_to_workers, endpoint


class Slow(Actor):
    def __init__(self, started):
        go, asked = Channel.open()
        started.send(go)
        asked.recv().get()

    @endpoint
    def ping(self):
        return "pong"


def test_a_stop_leaves_a_constructor_behind_unless_a_call_waits_for_it(spawn_procs):
    started, heard = Channel.open_ranked()
    slow = spawn_procs(2).spawn("slow", Slow, started)
    go = dict(heard.recv().get(TIMEOUT) for _ in range(2))
    waiting = slow.slice(gpus=1).ping.call_one()
    with config.configured(stop_timeout="50ms"):
        needed = slow.slice(gpus=1).stop()
        assert isinstance(needed.exception(0), TimeoutError)
        slow.slice(gpus=0).stop().get(TIMEOUT)
    with pytest.raises(SupervisionError, match="stopped"):
        slow.slice(gpus=0).ping.call_one().get(TIMEOUT)
    go[1].send(None)
    assert (waiting.get(TIMEOUT), needed.get(TIMEOUT)) == ("pong", None)


def test_a_worker_takes_the_port_of_an_open_socket():
    code = "import sys, viceroy.actor as a; a.run_worker_loop_forever(ca=sys.argv[1], address=sys.argv[2])"  # noqa: E501
    with socket.create_server(("127.0.0.1", 0)) as held:
        address = f"tcp://127.0.0.1:{held.getsockname()[1]}"
        words = ["trust_all_connections", f"tcp://127.0.0.1:fd{held.fileno()}"]
        started = subprocess.Popen(
            [sys.executable, "-c", f"input(); {code}", *words],
            pass_fds=[held.fileno()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
    with started:
        try:
            print(file=started.stdin, flush=True)
            assert started.stdout.readline().split()[-1] == address
            attach_to_workers(ca=words[0], workers=[address]).shutdown().get(TIMEOUT)
            assert started.wait(TIMEOUT) == 0
        finally:
            started.kill()


def test_a_script_may_kill_its_agents_when_its_work_is_done(run_script):
    done = run_script("""
        import subprocess, sys
        from viceroy.actor import attach_to_workers
        words = [sys.executable, "-m", "viceroy", "agent", "--listen=127.0.0.1:0"]
        agent = subprocess.Popen(words, stdout=subprocess.PIPE, text=True)
        address = agent.stdout.readline().split()[-1]
        hosts = attach_to_workers(ca="trust_all_connections", workers=[address])
        hosts.spawn_procs().initialized.get()
        agent.kill()
    """)
    assert (done.returncode, done.stderr) == (0, "")


def test_attach_with_a_workers_address_and_an_unawaited_shutdown(run_script, tmp_path):
    done = run_script(f"""
    import asyncio, os
    from monarch.actor import *

    class Probe(Actor):
        @endpoint
        def pid(self):
            return os.getpid()

    options = dict(ca="trust_all_connections")
    loop = start_worker_loop_forever(**options, address="ipc://{tmp_path}/worker")
    attach("ipc://{tmp_path}/worker")
    hosts = attach_to_workers(**options, workers=["ipc://{tmp_path}/worker"])

    async def main():
        await hosts.initialized
        await hosts.shutdown()
        print(await loop)

    asyncio.run(main())
    pid = this_host().spawn_procs().spawn("probe", Probe).pid.call_one().get()
    shutdown_context()
    print(os.path.exists(f"/proc/{{pid}}"))
    """)
    assert (done.returncode, done.stdout.splitlines()[-2:]) == (0, ["None", "False"]), done.stderr
    assert 'use attach("ssh://HOST")' in done.stderr
