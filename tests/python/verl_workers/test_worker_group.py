"""VERL from its package, with `./dev test peers`."""

import os
import signal
import sys
from pathlib import Path

import pytest

pytest.importorskip("verl", reason="needs VERL, which `./dev test peers` installs")
sys.path.insert(0, str(Path(__file__).parent))

import ray
import workers
from verl.single_controller.ray import RayResourcePool, RayWorkerGroup
from verl.single_controller.ray.base import ResourcePoolManager, split_resource_pool

from viceroy import debug, replay
from viceroy.actor import ActorError, SupervisionError, hosts_from_config
from viceroy.verl import WorkerGroup, _pools

PROGRAMS = [workers.every_mode, workers.colocated, workers.interleaved, workers.split_and_merged]


@pytest.fixture
def make():
    groups = []
    yield lambda *args, **options: groups.append(WorkerGroup(*args, **options)) or groups[-1]
    for group in groups:
        group.stop()


@pytest.mark.timeout(900)
def test_results_equal_those_of_its_ray_group(make, monkeypatch):
    ours = [program(make) for program in PROGRAMS]
    assert not ray.is_initialized()
    assert ours[0]["all to all"] == [15, 15] and ours[0]["dp"] == [12, 24]
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("PYTHONPATH", f"{Path(__file__).parent}:{os.environ['PYTHONPATH']}")
    with ray.init("local", num_cpus=13, include_dashboard=False, _node_ip_address="127.0.0.1"):
        assert ours == [program(RayWorkerGroup) for program in PROGRAMS]


def test_a_worker_is_stopped_named_and_replayed(make):
    group = make(workers.pool(), workers.scaler(2), name_prefix="scalers")
    source = Path(workers.__file__).read_text().splitlines()
    line = next(n for n, text in enumerate(source, 1) if "* self.factor + self.rank" in text)
    point = debug.break_at("scalers 1", f"{workers.__file__}:{line}")
    later = group.scale_later(workers.batch(4))
    stopped = debug.wait(timeout=60)
    assert stopped.eval("self.rank") == {1: 1}
    point.remove()
    stopped.resume()
    assert len(later.get()) == 4

    with pytest.raises(ActorError, match="On rank 1: TypeError"):  # Its error is passed on.
        group.own(group.note([[], 1]), plus=[0, 0])
    assert group.execute_all_sync("__ray_call__", lambda self: self.rank) == [0, 1]
    assert group.total([1, 1]) == [20, 20]
    with pytest.raises(ActorError, match="On rank 1: ZeroDivisionError") as failure:
        group.total([1, 0])  # Rank 0 waits for it in a collective.
    result = replay.run(failure.value.trace)
    assert (result.outcome, type(result.error)) == ("reproduced", ZeroDivisionError), str(result)


def test_a_dead_worker_fails_the_call(make, faults):
    options = {"hosts": hosts_from_config("two"), "master_port_range": [23450, 23500]}
    group = make(RayResourcePool([1, 1], False), workers.scaler(2), **options)
    assert int(group.master_port) in range(23450, 23500)
    assert group.total([1, 2]) == [15, 15]
    os.kill(group.execute_func_rank_zero(os.getpid), signal.SIGKILL)
    with pytest.raises(SupervisionError, match="SIGKILL"):
        group.place("word")
    assert [group._is_worker_alive(each) for each in group.workers] == [False, True]


def test_pools_get_hosts_and_gpus_of_their_own():
    def place(pool, hosts=None):
        procs, ranks, gpus = _pools.spawn(pool, hosts, True, bootstrap=int)
        spawned.append(procs)
        spans = ranks._target.route.select(ranks._ranks).spans()
        return [end - begin for _, begin, end in spans], gpus

    spawned = []
    manager = ResourcePoolManager({"a": [2], "b": [1, 2]}, {0: "a", 1: "b"})
    manager.create_resource_pool()
    first, second = map(manager.get_resource_pool, (0, 1))
    assert [place(pool)[1] for pool in (first, second, first)] == [[0, 1], [2, 3, 4], [0, 1]]
    assert [place(part)[1] for part in split_resource_pool(second, [2, 1])] == [[2, 3], [4]]

    hosts, wide = hosts_from_config("two"), RayResourcePool([2, 2])
    head, tail = split_resource_pool(wide, [1, 3])
    assert [place(tail, hosts), place(head)] == [([1, 2], [1, 0, 1]), ([1], [0])]
    with pytest.raises(ValueError, match="has workers on other hosts"):
        place(first, hosts.slice(hosts=0))
    while spawned:
        spawned.pop().stop().get()
    assert place(RayResourcePool([1]))[1] == [0]  # Stopped groups hold none.
    spawned.pop().stop().get()
    assert not ray.is_initialized()


def test_bad_input_gets_its_cause(make, faults):
    with pytest.raises(ValueError, match=r"this one has \[2\], and `hosts` has 2"):
        make(workers.pool(), workers.scaler(2), hosts=hosts_from_config("two"))
    with pytest.raises(ValueError, match="Cannot override protected system env: {'RANK'}"):
        make(workers.pool(), workers.scaler(2), worker_env={"RANK": "0"})
    with pytest.raises(SupervisionError, match=r"needs GPU \d+, and .* use_gpu=False"):
        make(RayResourcePool([1]), workers.scaler(2))
