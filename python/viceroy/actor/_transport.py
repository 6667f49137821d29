"""Monarch's names for reaching other machines."""

import asyncio
import collections
import concurrent.futures
import subprocess
import threading
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from viceroy import config
from viceroy._meshes.host_mesh import HostMesh
from viceroy._monarch.inert_types import ChannelTransport
from viceroy._monarch.refusals import check_trust
from viceroy._runtime.core import connection, hosts
from viceroy._runtime.core.future import Future
from viceroy._runtime.core.waiting import Source
from viceroy._runtime.machine import addresses, agent_process, cluster_key, gateway


def enable_transport(transport: ChannelTransport | str) -> None:
    """Checks and records the choice. Hosts are reached as their addresses say, whatever it is."""
    if not isinstance(transport, ChannelTransport):
        scheme = str(transport).partition("://")[0]
        if scheme not in ("tcp", "ipc", "tls", "metatls", "metatls-hostname"):
            raise ValueError(
                f"invalid str for BindSpec {transport!r}: use 'tcp', 'ipc', 'tls' or a URL"
            )
        transport = ChannelTransport("unix" if scheme == "ipc" else scheme)
    if connection.active() and config.get("default_transport") not in (transport, transport.value):
        raise RuntimeError("`enable_transport()` must be called before any other calls of the API")
    config.configure(default_transport=transport.value)


def attach(addr: str, *, ssh_args: Sequence[str] = ()) -> None:
    """Has hosts that are attached from now on be reached through `ssh://[USER@]HOST[:PORT]`.

    Monarch's takes a worker's address, so that workers need not reach the controller. Here they
    never need to, so that form only warns."""
    if not str(addr).startswith(("tcp://", "ipc://")):
        gateway.choose(addr, ssh_args)
        return
    warnings.warn(
        f"Viceroy connects to each worker itself, and not through {addresses.to_dial(addr)}. If "
        'this machine cannot reach them all, use attach("ssh://HOST") with a host that can',
        stacklevel=2,
    )


def attach_to_workers(
    *,
    private_key: Any = None,
    ca: Any,
    workers: Iterable[str | Future[str]],
    name: str | None = None,
) -> HostMesh:
    """The hosts whose agents are at these addresses, at once. `initialized` says if they answer."""
    check_trust(private_key, ca)
    if isinstance(workers, str):
        raise TypeError(f"workers is a list of addresses: write workers=[{workers!r}]")
    dialled = [
        addresses.to_dial(each.get() if isinstance(each, Future) else each) for each in workers
    ]
    if not dialled:
        raise ValueError("workers is empty: give the address of each host's agent")
    if twice := [each for each, count in collections.Counter(dialled).items() if count > 1]:
        raise ValueError(f"workers has {twice[0]} more than once")
    return HostMesh(("hosts",), hosts.attach(gateway.routes_to(dialled)))


def run_worker_loop_forever(*, private_key: Any = None, ca: Any, address: str) -> NoReturn:
    """Replaces this process with the agent of this host, as `viceroy agent` does."""
    check_trust(private_key, ca)
    agent_process.become_agent(agent_process.settings_file(address, cluster_key.read()))


def run_worker_loop_until_shutdown(*, private_key: Any = None, ca: Any, address: str) -> None:
    """Runs this host's agent as a child, and returns when a controller shuts it down."""
    check_trust(private_key, ca)
    with agent_process.start_child(address, cluster_key.read()) as agent:
        _check_exit(agent.wait(), address)


def start_worker_loop_forever(*, private_key: Any = None, ca: Any, address: str) -> Future[None]:
    """Starts this host's agent as a child, which serves until a controller shuts it down or this
    process ends. The future is done when it has ended."""
    check_trust(private_key, ca)
    end = _End(agent_process.start_child(address, cluster_key.read()))
    return Future(end, lambda _: _check_exit(end.status.result(), address))


def _check_exit(status: int, address: str) -> None:
    if status != 0:
        raise RuntimeError(f"the agent at {address} failed, with the message above")


class _End(Source):
    """That of a child. Its thread keeps the child's input open, whoever holds the future."""

    observed = False

    def __init__(self, child: subprocess.Popen[Any]) -> None:
        self.status = concurrent.futures.Future[int]()
        self.status.set_running_or_notify_cancel()
        threading.Thread(None, self._reap, "viceroy-worker-loop", [child], daemon=True).start()

    def _reap(self, child: subprocess.Popen[Any]) -> None:
        with child:
            self.status.set_result(child.wait())

    def wait(self, timeout: float | None, mailbox: Any) -> list[Any] | None:
        return [] if concurrent.futures.wait([self.status], timeout).done else None

    async def wait_async(self, mailbox: Any) -> list[Any]:
        await asyncio.wrap_future(self.status)
        return []
