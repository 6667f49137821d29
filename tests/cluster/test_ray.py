"""Against a real Ray cluster of two nodes.

It and its clients are in a network namespace with only loopback, since Ray listens widely and asks
cloud metadata servers where it is."""

import importlib.util
import os
import subprocess
import sys

import pytest

from daemons import (
    MEETING,
    MET,
    TIMEOUT,
    VICEROY,
    Daemons,
    all_end,
    needs_namespaces,
    program,
    write,
)

CLUSTER = """
import pathlib, signal, sys
import ray._private.node, ray.cluster_utils
# That process has the dashboard, and the usage statistics with their look for a cloud.
ray._private.node.Node.start_api_server = lambda *args, **kwargs: None
cluster = ray.cluster_utils.Cluster()
bare = {"include_log_monitor": False, "no_monitor": True}
for _ in range(2):
    cluster.add_node(num_cpus=1, num_gpus=0, temp_dir=sys.argv[1], **bare)
pathlib.Path(sys.argv[1], "draft").write_text(cluster.address)
pathlib.Path(sys.argv[1], "draft").rename(pathlib.Path(sys.argv[1], "address"))
signal.pause()
"""
START = """
import os, sys, ray
from daemons import ask, commands_with_the_key, until
from viceroy.job import JobError, RayJob
"""


@pytest.fixture(scope="module")
def inside():
    """Runs a command in the cluster's namespace."""
    if not importlib.util.find_spec("ray"):
        pytest.skip("needs ray")
    needs_namespaces()
    environment = os.environ | {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # It takes loopback for its address.
        "RAY_enable_worker_prestart": "0",
        "RAY_memory_monitor_refresh_ms": "0",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    with Daemons() as daemons:
        environment["RAY_TMPDIR"] = str(daemons.folder)
        (daemons.folder / "ray").mkdir()  # Ray notes its address there, whatever `temp_dir` is.
        start = f'{program("ip")} link set lo up && exec "$@"'
        command = ["sh", "-c", start, "sh", sys.executable, "-c", CLUSTER, daemons.folder]
        head = daemons.start("unshare", "--net", *command, env=environment)
        daemons.until((daemons.folder / "address").exists)
        environment["RAY_ADDRESS"] = (daemons.folder / "address").read_text()

        def run(*command, cwd):
            entering = [program("nsenter"), f"--net=/proc/{head.pid}/ns/net", *command]
            done = subprocess.run(
                entering, cwd=cwd, env=environment, capture_output=True, text=True, timeout=TIMEOUT
            )
            assert done.returncode == 0, done.stderr
            return done.stdout

        yield run


def test_agents_are_placed_found_again_and_released(inside, tmp_path):
    first = """
too_large = RayJob({"hosts": 2}, gpus_per_host=8, timeout=0)
too_large.apply()
until(lambda: "INFEASIBLE" in too_large._poll().reason)
for job, told in (
    (too_large, "PENDING (INFEASIBLE): 2 × {'CPU': 1, 'GPU': 8}"),
    (RayJob({"hosts": 1}, python_exe="/no/python"), "No such file or directory: '/no/python'"),
):
    try:
        sys.exit(f"it gave {job.state()}")
    except JobError as error:
        assert told in str(error), error

hosts = RayJob({"hosts": 2}).state().hosts
assert len(set(ask(hosts, "os.environ['RAY_RAYLET_PID']"))) == 2
assert commands_with_the_key() == []
print(*ask(hosts, "os.getppid()"))
"""
    second = """
job = RayJob({"hosts": 2})
hosts = job.state().hosts
print(*ask(hosts, "os.getppid()"))
hosts.shutdown().get()
until(lambda: ray.available_resources().get("CPU") == 2)
job.kill()
"""
    agents = inside(sys.executable, "-c", START + first, cwd=tmp_path)
    assert inside(sys.executable, "-c", START + second, cwd=tmp_path) == agents
    all_end([int(pid) for pid in agents.split()])


def test_a_torchrun_script_runs_on_ray(inside, tmp_path):
    write(tmp_path / "train.py", MEETING)
    flags = ["--launcher=ray", "--nnodes=2", "--nproc-per-node=2"]
    assert inside(*VICEROY, "run", *flags, "train.py", cwd=tmp_path) == MET
