"""What all jobs share, on `ProcessJob`."""

import asyncio
import os
import pty
import signal
import socket
import subprocess
import sys
import threading

import pytest

from daemons import TIMEOUT, VICEROY, all_end, ask, free_port, is_gone, is_listening, write
from viceroy.actor import ActorError, this_host, this_proc
from viceroy.job import (
    JobError,
    JobState,
    JobTrait,
    LocalJob,
    PortForwarder,
    ProcessJob,
    exec_command,
    job_load,
    job_loads,
    load_current_job,
    set_current_job,
)

AGENT = "os.getppid()"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def hosts():
    job = ProcessJob({"hosts": 2}, env={"COLOUR": "red"})
    yield job.state(cached_path=None).hosts
    job.kill()


def test_a_cached_job_is_reused_until_it_is_released_or_ends(faults):
    job = ProcessJob({"a": 1})
    assert not job.active
    first = ask(job.state().a, AGENT)
    assert ask(ProcessJob({"a": 1}).state().a, AGENT) == first
    assert ask(job_loads(job.dumps()).state(None).a, AGENT) == first

    other = ProcessJob({"a": 1}, env={"X": "1"})
    with pytest.raises(JobError, match="has other arguments"):
        other.state()
    applied = ProcessJob({"a": 1})
    applied.apply()
    with pytest.raises(JobError, match="has asked for hosts of its own"):
        applied.state()
    applied.kill()
    assert ask(job_load().state().a, AGENT) == first
    assert os.path.exists(".monarch/job_state.pkl.lock")

    job_load().kill()
    second = ask(other.state().a, AGENT)
    assert is_gone(first[0]) and job_load().apply_id == other.apply_id

    other.state().a.shutdown().get(TIMEOUT)
    third = ask(other.state().a, AGENT)
    assert len({*first, *second, *third}) == 3
    job_load().kill()
    assert is_gone(third[0]) and os.listdir(".monarch") == []
    assert faults.empty()


def test_a_second_controller_leaves_a_live_ones_job_alone(run_script):
    job = ProcessJob({"hosts": 1})
    hosts = job.state().hosts
    done = run_script("""
        import viceroy
        from viceroy.job import *
        viceroy.configure(host_spawn_ready_timeout="3s")
        jobs = ProcessJob({"hosts": 1}), LocalJob(), job_load()
        for job, path in zip(jobs, [DEFAULT_JOB_PATH, DEFAULT_JOB_PATH, None]):
            try:
                job.state(path)
            except JobError as error:
                print(error)
    """)
    assert done.stdout.count(f"is in use by process {os.getpid()} on") == 2, done.stderr
    assert "serving another controller" in done.stdout
    assert ask(hosts, "1 + 1") == [2]
    job.kill()


def test_a_saved_job_keeps_its_hosts_when_a_controller_cannot_attach(run_script):
    source = "from viceroy.job import ProcessJob; ProcessJob({'hosts': 1}).state()"
    assert run_script(source).returncode == 0
    saved = job_load().apply_id
    refused = run_script(source, env=os.environ | {"VICEROY_KEY": "not the key of its agents"})
    assert "keeps its hosts" in refused.stderr
    job = ProcessJob({"hosts": 1})
    assert ask(job.state().hosts, "1 + 1") == [2] and job.apply_id == saved
    job.kill()


@pytest.mark.filterwarnings("error")
def test_a_job_is_started_and_killed_from_async_code():
    async def main():
        job = ProcessJob({"hosts": 1})
        assert await exec_command(job.state().hosts, ["true"]) == 0
        job.kill()

    asyncio.run(main())


def test_a_job_that_was_never_saved_ends_with_its_controller():
    source = """
from daemons import ask
from viceroy.job import ProcessJob
print(*ask(ProcessJob({"hosts": 1}).state(None).hosts, "os.getppid()"), flush=True)
input()
"""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", source], env=environment, **options) as controller:
        agent = int(controller.stdout.readline())
        controller.send_signal(signal.SIGKILL)
    assert all_end([agent])


class Counted(JobTrait):
    log = []

    def __init__(self, size):
        self.size = size

    def _create(self, client_script):
        self.log.append(f"create {self.size}")

    def _state(self):
        return JobState({"hosts": this_host()})

    def can_run(self, spec):
        return spec.size == self.size

    def _kill(self):
        self.log.append(f"kill {self.size}")


def test_a_subclass_writes_four_methods():
    for _ in range(2):
        Counted(1).state()
    job = Counted(2)
    with pytest.raises(JobError, match="Counted that is saved .* other arguments"):
        job.state()
    job_load().kill()
    state = job.state()
    job.kill()
    assert Counted.log == ["create 1", "kill 1", "create 2", "kill 2"]
    with pytest.raises(AttributeError, match="'gpus' is not a valid .*: hosts"):
        state.gpus  # noqa: B018


@pytest.mark.parametrize("content", [b"", b"\x80\x04N.", LocalJob().dumps()[:-9]])
def test_an_unreadable_cache_is_named_and_kept(tmp_path, content):
    (tmp_path / "cache").write_bytes(content)
    with pytest.raises(JobError, match="cannot load .*cache"):
        LocalJob().state("cache")
    assert (tmp_path / "cache").read_bytes() == content


def test_a_local_job_runs_its_client_script(tmp_path):
    job = LocalJob()
    job.apply(client_script=str(write(tmp_path / "client.py", "import monarch; exit(4)")))
    assert job.process.wait(TIMEOUT) == 4 and job_loads(job.dumps()).process is None


def test_the_current_job_is_a_variable_of_the_project(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(FileNotFoundError, match="set_current_job"):
        load_current_job()
    write(
        tmp_path / "my_cluster.py", "from viceroy.job import LocalJob\njob = LocalJob(['a', 'b'])"
    )
    set_current_job("my_cluster.job")
    assert load_current_job().state().b.sizes == {}


def test_monarchs_names_are_there_or_say_that_they_are_not(run_script):
    done = run_script("""
        import pytest, monarch.job, viceroy.job
        from monarch._src.job.job import JobState, JobTrait, SSHJob
        from monarch._src.job.kubernetes import _WORKER_BOOTSTRAP_SCRIPT
        from monarch._src.job.process import ProcessJob
        from monarch._src.tools.commands import load_current_job
        from monarch.job import LocalJob, MeshAdminConfig, SlurmJob, TelemetryConfig, spmd
        from monarch.job.kubernetes import ImageSpec, KubeConfig, KubernetesJob
        from monarch.tools.config import Workspace
        from monarch.tools.config.workspace import Workspace

        assert monarch.job is viceroy.job and ProcessJob is viceroy.job.ProcessJob
        job = LocalJob()
        with pytest.warns(match="does not have"):
            assert job.enable_telemetry(TelemetryConfig()).enable_admin(MeshAdminConfig()) is job
        for lacking in (spmd.serve, job.gather_mount):
            pytest.raises(NotImplementedError, lacking).match("Viceroy does not have")
        with pytest.raises(ImportError, match="Viceroy does not have"):
            from monarch.job import NoSuchJob
    """)
    assert done.returncode == 0, done.stderr


def test_a_command_runs_on_the_chosen_ranks(hosts, tmp_path):
    command = ["sh", "-c", 'echo "$COLOUR $1 $PWD"; exit $CODE', "sh", "a; b"]
    assert exec_command(hosts, command, {"CODE": "3"}, "/", str(tmp_path / "all")).get() == 3
    assert (tmp_path / "all/hosts_1/stdout.txt").read_text() == "red a; b /\n"
    one = {"output_dir": str(tmp_path / "one"), "rank": 3, "per_host": {"gpus": 2}}
    assert exec_command(hosts, ["sh", "-c", "kill -9 $$"], **one).get() == 137
    assert sorted(os.listdir(tmp_path / "one")) == ["stderr.txt", "stdout.txt"]
    assert exec_command(hosts, ["no-such-program"], **one).get() == 127
    assert (tmp_path / "one/stderr.txt").read_text().startswith("no-such-program: No such file")
    with pytest.raises(ActorError, match="no-such-folder"):
        exec_command(hosts, ["true"], workdir="no-such-folder", point={"hosts": 1}).get()


def test_a_shell_has_a_terminal_of_its_own(tmp_path):
    source = """
        import sys
        from monarch.job import LocalJob, shell
        sys.exit(shell(LocalJob().state(None).hosts, env={"SHELL": "sh", "PS1": "ready> "}))
    """
    master, slave = pty.openpty()
    command = [*VICEROY, "run", write(tmp_path / "open.py", source)]
    process = subprocess.Popen(command, stdin=slave, stdout=slave, stderr=slave)
    os.close(slave)

    def expect(text):
        seen = b""
        while text not in seen:
            seen += os.read(master, 1)

    try:
        expect(b"ready> ")
        os.write(master, b"sh -c 'echo $((6 * 7)); exec sleep 1000'\n")
        expect(b"42")
        os.write(master, b"\x03")  # It ends the sleep, and not the controller.
        expect(b"ready> ")
        os.write(master, b"exit 5\n")
        assert process.wait(TIMEOUT) == 5
    finally:
        process.kill()
        process.wait()
        os.close(master)


def test_a_port_is_forwarded_until_the_forwarder_stops(hosts):
    def echo_reversed(server):
        with server, server.accept()[0] as peer:
            peer.sendall(peer.makefile("rb").read()[::-1])

    server, port, data = socket.create_server(("127.0.0.1", 0)), free_port(), os.urandom(3 << 20)
    threading.Thread(target=echo_reversed, args=[server], daemon=True).start()
    procs = hosts.spawn_procs(bootstrap=int)
    near, far = procs.slice(hosts=0), procs.slice(hosts=1)
    forwarder = this_proc().spawn("forwarder", PortForwarder)
    with pytest.raises(ActorError, match="one shape"):
        forwarder.forward.call_one(procs, 1, near, "127.0.0.1:1").get(TIMEOUT)
    with pytest.raises(ActorError, match="from 1 to 65535, not 'http'") as refusal:
        forwarder.forward.call_one(far, 1, near, "127.0.0.1:http").get(TIMEOUT)
    assert isinstance(refusal.value.exception, ValueError)
    forwarder.forward.call_one(far, server.getsockname()[1], near, f"127.0.0.1:{port}").get(TIMEOUT)
    with socket.create_connection(("127.0.0.1", port), TIMEOUT) as client:
        client.sendall(data)
        client.shutdown(socket.SHUT_WR)
        assert client.makefile("rb").read() == data[::-1]
    forwarder.stop().get(TIMEOUT)
    assert not is_listening(port)
    procs.stop().get(TIMEOUT)
