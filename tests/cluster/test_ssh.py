"""Against a real sshd, with private keys. Its logins do not see the folder `sshd.hidden`."""

import os

import pytest

from daemons import (
    TIMEOUT,
    all_end,
    ask,
    commands_with_the_key,
    free_port,
    until,
    write,
)
from namespaces import Agent
from sshd import Sshd
from viceroy import debug
from viceroy._runtime.machine import folders
from viceroy.actor import Actor, endpoint
from viceroy.job import JobError, SSHJob


@pytest.fixture(scope="module")
def sshd():
    with Sshd() as sshd:
        sshd.serve("127.0.0.1")
        yield sshd


def job_on(sshd, hosts, **options):
    job = SSHJob(ssh_args=sshd.arguments, bind_to="127.0.0.1", **{"monarch_port": 0} | options)
    job.add_mesh("hosts", hosts)
    return job


@pytest.fixture(scope="module")
def hosts(sshd):
    job = job_on(sshd, ["one", "two"], monarch_port=free_port())  # The second takes the next.
    yield job.state(cached_path=None).hosts
    agents = ask(job.state(cached_path=None).hosts, "os.getppid()")
    job.kill()
    all_end(agents)


def test_agents_get_the_key_through_ssh_alone(hosts):
    assert len(set(ask(hosts, "os.environ['SSH_CONNECTION']"))) == 2
    assert ask(hosts, "[name for name in os.environ if 'VICEROY_KEY' in name]") == [[], []]
    assert commands_with_the_key() == []


@pytest.mark.parametrize(
    ("host", "options", "told"),
    [
        ("refusing", {}, "no agent on refusing: ssh: connect .* Connection refused"),
        ("foreign", {}, "no agent on foreign: .*Permission denied"),
        ("two", {"python_exe": "~/no such/python"}, "no such/python: not found"),
    ],
)
def test_a_failure_has_sshs_reason(sshd, host, options, told):
    job = job_on(sshd, [host], **options)
    with pytest.raises(JobError, match=told):
        job.state(cached_path=None)
    assert not job.active


def test_the_working_directory_arrives_under_its_own_path(sshd, hosts, monkeypatch):
    project = write(sshd.hidden / "my project" / "model.py", "SIZE = 1").parent
    monkeypatch.chdir(project)
    assert ask(hosts, f"os.path.exists('{project}')") == [False, False]
    hosts.sync_workspace().get(TIMEOUT)
    assert ask(hosts, "os.getcwd(), __import__('model').SIZE") == [(str(project), 1)] * 2
    write(project / "model.py", "SIZE = 2")
    hosts.sync_workspace().get(TIMEOUT)
    assert ask(hosts, "__import__('model').SIZE") == [2, 2]


class Stepper(Actor):
    @endpoint
    def step(self):
        import steps

        return steps.step(), os.getcwd()


def test_a_hosts_own_folder_of_that_path_is_left_alone(sshd, hosts, monkeypatch):
    source = write(sshd.hidden / "both" / "steps.py", "def step():\n    return 'new'\n")
    theirs = f"Path('{source}').write_text('def step(): return 0')"
    ask(hosts.slice(hosts=0), f"os.mkdir('{source.parent}'), {theirs}")
    monkeypatch.chdir(source.parent)
    monkeypatch.syspath_prepend(source.parent)
    hosts.sync_workspace().get(TIMEOUT)

    procs = hosts.slice(hosts=0).spawn_procs(bootstrap=int)
    stepper = procs.spawn("stepper", Stepper)
    point = debug.break_at(stepper, f"{source}:2")
    pending = stepper.step.call_one()
    stopped = debug.wait(count=1, timeout=TIMEOUT)
    point.remove()
    stopped.resume()
    value, directory = pending.get(TIMEOUT)
    procs.stop().get(TIMEOUT)
    assert value == "new"
    assert directory.startswith(f"{os.environ['XDG_CACHE_HOME']}/viceroy/workspaces/")
    assert ask(hosts, f"Path('{source}').read_text()") == ["def step(): return 0"] * 2


def test_a_controller_reaches_hosts_through_a_gateway(sshd, network, run_script):
    """The agent listens on the loopback interface of a machine that only ssh reaches."""
    source = """
        import os, psutil, sys
        from viceroy._runtime.machine import gateway
        from viceroy.actor import Actor, attach, attach_to_workers, endpoint

        class Probe(Actor):
            @endpoint
            def network(self):
                return os.readlink("/proc/self/ns/net")

        attach(sys.argv[1], ssh_args=sys.argv[3:])
        for _ in range(2):  # As when a cell is run again.
            hosts = attach_to_workers(ca="trust_all_connections", workers=[sys.argv[2]])
        probe = hosts.spawn_procs().spawn("probes", Probe).network
        far = probe.call_one().get()
        ((_, tunnel),) = gateway._tunnels.values()
        (ssh,) = [each for each in psutil.Process(tunnel.pid).children() if each.name() == "ssh"]
        ssh.kill()
        print(probe.call_one().get() == far != os.readlink("/proc/self/ns/net"))
    """
    host = network.add_host()
    sshd.serve(host.ipv4, host.prefix)
    agent = Agent("127.0.0.1:0", prefix=host.prefix)
    network.cleanup.callback(agent.close)
    done = run_script(source, "ssh://node0", agent.address, *sshd.arguments)
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr
    until(lambda: not list(folders.base().glob("ssh-*")), "the tunnel to end")
    refused = run_script(source, "ssh://refusing", "a:1", *sshd.arguments).stderr
    assert "cannot log in to the gateway ssh://refusing" in refused and "refused" in refused
    assert "is not a gateway" in run_script(source, "ssh://-F", "a:1").stderr
