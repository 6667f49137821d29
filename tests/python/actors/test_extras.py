"""Names of Monarch's whose behaviour the shared programs cannot compare."""

import os

import pytest

from viceroy import debug
from viceroy.actor import Actor, debug_controller, default_bootstrap_cmd, endpoint
from viceroy.config import (
    configure,
    get_global_config,
    get_runtime_config,
    parametrize_config,
    parametrize_config_pointwise,
)
from viceroy.spmd import setup_torch_elastic_env


class Worker(Actor):
    @endpoint
    def pause(self):
        breakpoint()
        return "resumed"

    @endpoint
    def run(self, function):
        return function()

    @endpoint
    def respawn(self):
        return "the endpoint"


def test_the_debug_controller_lists_paused_actors(spawn_procs):
    workers = spawn_procs({"hosts": 2, "gpus": 2}).spawn("pausing", Worker)
    pending = workers.slice(hosts=1, gpus=0).pause.call_one()
    debug_controller().wait_pending_session.call_one().get(120)
    (found,) = debug_controller().list.call_one(print_output=False).get()
    debug.resume()
    assert (found.actor_name, found.rank, found.function) == ("pausing", 2, "pause")
    assert found.coords == {"hosts": 1, "gpus": 0}
    assert pending.get(120) == "resumed"
    debug_controller().stop().get()


def test_an_endpoint_may_be_named_respawn(spawn_procs):
    assert spawn_procs().spawn("workers", Worker).respawn.call_one().get() == "the endpoint"


def test_a_mesh_of_no_dimensions_is_a_world_of_one(spawn_procs):
    procs = spawn_procs({})
    setup_torch_elastic_env(procs)
    environment = procs.spawn("worker", Worker).run.call_one(lambda: dict(os.environ)).get()
    assert [environment[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")] == list("011")


def test_each_proc_keeps_its_binding_and_command_when_respawned(spawn_procs, monkeypatch):
    monkeypatch.setenv("VICEROY_PRELOAD", "torch")  # Its OpenMP would undo the binding.
    cpus = sorted(os.sched_getaffinity(0))
    procs = spawn_procs(
        2,
        proc_bind=[{"cpus": str(cpus[0])}, {"cpus": str(cpus[-1])}],
        bootstrap_command=lambda point: default_bootstrap_cmd().with_env({"AT": str(point.rank)}),
    )
    workers = procs.spawn("workers", Worker)
    assert workers.slice(gpus=1).run.call_one(os.abort).exception()
    procs.respawn().get()
    found = workers.run.call(lambda: (os.environ["AT"], os.sched_getaffinity(0))).get().values()
    assert found == [("0", {cpus[0]}), ("1", {cpus[-1]})]


def test_one_bad_setting_changes_none():
    with pytest.raises(TypeError, match="stop_timeout takes a duration"):
        configure(tail_log_lines=5, stop_timeout="5 fortnights")
    assert "tail_log_lines" not in get_runtime_config()


@parametrize_config(tail_log_lines={1, 2}, prefix_with_rank={False})
def test_settings_can_be_crossed(request):
    lines = get_global_config()["tail_log_lines"]
    assert request.node.callspec.id == f"tail_log_lines={lines},prefix_with_rank=False"


@parametrize_config_pointwise(tail_log_lines=[1, 2], read_log_buffer=[10, 20])
def test_settings_can_be_paired():
    assert get_global_config()["read_log_buffer"] == 10 * get_global_config()["tail_log_lines"]
