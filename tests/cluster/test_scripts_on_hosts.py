"""torchrun scripts on hosts with their own names, addresses and files, with default settings."""

import subprocess

from daemons import MEETING, MET, TIMEOUT, VICEROY, run, write
from sshd import Sshd


def test_the_hosts_of_a_file_get_the_working_directory_and_meet(network):
    with Sshd() as sshd:
        for host in (network.add_host(), network.add_host()):
            sshd.serve(host.ipv4, host.prefix)
        project = write(sshd.hidden / "project" / "meeting.py", MEETING).parent
        write(project / "train.py", "import os, meeting\nassert os.environ['TOKEN'] == 'a b'")
        write(project / "hostfile", "node0 slots=2\nnode1 slots=2\n")
        flags = ["--hostfile=hostfile", "--env=TOKEN=a b", f"-ossh_args={' '.join(sshd.arguments)}"]
        done = run(*flags, "train.py", cwd=project)
        assert done.returncode == 1
        assert "has no train.py; --sync-workspace" in done.stderr
        done = run(*flags, "--sync-workspace", "train.py", cwd=project)
        assert (done.returncode, done.stdout, done.stderr) == (0, MET, "")


def test_the_node_at_the_endpoint_controls_a_gloo_job(network):
    source = """
        import socket, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(total)
        print(socket.gethostname(), dist.get_rank(), total.item())
        dist.destroy_process_group()
    """
    command = [*VICEROY, "run", "--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=node1"]
    nodes = []
    for host in (network.add_host(), network.add_host()):
        write(host.private / "train.py", source)
        started = [*host.prefix, *command, "train.py"]
        nodes.append(subprocess.Popen(started, stdout=subprocess.PIPE, text=True))
        network.cleanup.callback(nodes[-1].kill)
    shown = [sorted(node.communicate(timeout=TIMEOUT)[0].splitlines()) for node in nodes]
    assert shown == [[], ["node0 1 3", "node1 0 3"]]
    assert [node.returncode for node in nodes] == [0, 0]
