"""Actors on meshes of processes, with the names and behaviour of `monarch.actor`."""

from typing import Any

from viceroy._meshes import actor_logging as _logging
from viceroy._meshes.actor_logging import config
from viceroy._meshes.endpoint import Accumulator, Endpoint, as_endpoint, send
from viceroy._meshes.host_mesh import HostMesh, hosts_from_config, this_host
from viceroy._meshes.interface import Actor
from viceroy._meshes.proc_mesh import ProcMesh, this_proc
from viceroy._meshes.value_mesh import ValueMesh
from viceroy._monarch import aliases as _alias
from viceroy._monarch.inert_types import ChannelTransport
from viceroy._runtime.core import connection as _connection
from viceroy._runtime.core import supervision as _supervision
from viceroy._runtime.core.channel import Channel, Port, PortReceiver
from viceroy._runtime.core.coroutines import returns_future
from viceroy._runtime.core.future import Future
from viceroy._runtime.core.future import ready as _ready
from viceroy._runtime.core.instance import Context, Instance, context
from viceroy._runtime.core.supervision import MeshFailure, unhandled_fault_hook
from viceroy._runtime.messages.coordinates import Extent, Point
from viceroy._runtime.messages.endpoints import concurrent_endpoint, endpoint
from viceroy._runtime.messages.errors import ActorError, SupervisionError
from viceroy._runtime.messages.identity import ProcId, Uid
from viceroy._runtime.procs.launch import BootstrapCommand, default_bootstrap_cmd
from viceroy.actor._controllers import debug_controller, get_or_spawn_controller
from viceroy.actor._telemetry import get_meter, span, traced
from viceroy.actor._transport import (
    attach,
    attach_to_workers,
    enable_transport,
    run_worker_loop_forever,
    run_worker_loop_until_shutdown,
    start_worker_loop_forever,
)

__all__ = [
    "Accumulator",
    "Actor",
    "ActorError",
    "BootstrapCommand",
    "Channel",
    "ChannelTransport",
    "Context",
    "Endpoint",
    "Extent",
    "Future",
    "HostMesh",
    "Instance",
    "MeshFailure",
    "Point",
    "Port",
    "PortReceiver",
    "ProcId",
    "ProcMesh",
    "SupervisionError",
    "Uid",
    "ValueMesh",
    "as_endpoint",
    "attach",
    "attach_to_workers",
    "concurrent_endpoint",
    "config",
    "context",
    "current_actor_name",
    "current_rank",
    "current_size",
    "debug_controller",
    "default_bootstrap_cmd",
    "enable_transport",
    "endpoint",
    "get_meter",
    "get_or_spawn_controller",
    "hosts_from_config",
    "returns_future",
    "run_worker_loop_forever",
    "run_worker_loop_until_shutdown",
    "send",
    "shutdown_context",
    "span",
    "start_worker_loop_forever",
    "this_host",
    "this_proc",
    "traced",
    "unhandled_fault_hook",
]


def current_rank() -> Point:
    """This actor's position in the slice that was called."""
    return context().message_rank


def current_size() -> dict[str, int]:
    """The sizes of the slice that was called."""
    return dict(context().message_rank.extent)


def current_actor_name() -> str:
    """This actor's identifier, as text."""
    return str(context().actor_instance.actor_id)


def shutdown_context(host_timeout: float | None = None) -> Future[None]:
    """Stops every mesh and the agent, waited for or not. It also happens at exit.

    `host_timeout` is Monarch's, and only checked: the setting `stop_timeout` bounds the wait."""
    if host_timeout is not None and not 0 <= host_timeout < 2**64:
        raise ValueError(
            "host_timeout must be finite, non-negative and less than 2**64 seconds, not "
            f"{host_timeout}"
        )
    _connection.shut_down()
    return _ready(None)


def __getattr__(name: str) -> Any:
    return _alias.lacking(__name__, name)


_logging.install()
_supervision.public_names = globals()
