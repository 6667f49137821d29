"""Monarch's names for reaching other machines."""

import collections
import enum
import os
import subprocess
from collections.abc import Iterable
from typing import Any, NoReturn

from viceroy import config
from viceroy._runtime import addresses, cluster_key, connection, hosts, station
from viceroy._runtime.future import Future
from viceroy.actor._host_mesh import HostMesh


class ChannelTransport(enum.Enum):
    Unix = "unix"
    Local = "local"
    TcpWithHostname = "tcp"
    TcpWithLocalhost = "tcp(localhost)"
    Tls = "tls"
    Quic = "quic"
    MetaTlsWithHostname = "metatls-hostname"
    MetaTlsWithIpV6 = "metatls"
    MetaQuicWithHostname = "metaquic-hostname"
    MetaQuicWithIpV6 = "metaquic"


def enable_transport(transport: ChannelTransport | str) -> None:
    """Checks and records the choice. Hosts are reached as their addresses say, whatever it is."""
    if not isinstance(transport, ChannelTransport):
        scheme = str(transport).partition("://")[0]
        if scheme not in ("tcp", "ipc", "tls", "metatls", "metatls-hostname"):
            raise ValueError(f"unknown transport {transport!r}; use 'tcp', 'ipc', 'tls' or a URL")
        transport = ChannelTransport("unix" if scheme == "ipc" else scheme)
    if connection.active() and config.get("default_transport") not in (transport, transport.value):
        raise RuntimeError("enable_transport must come before any other use of the runtime")
    config.configure(default_transport=transport.value)


def attach(addr: str) -> None:
    raise NotImplementedError(
        "Viceroy does not have attach, and needs no gateway: a controller only dials out. Give "
        "attach_to_workers the agents' addresses, or local ports that are forwarded to them"
    )


def _check_trust(private_key: Any, ca: Any) -> None:
    if private_key is not None or ca != "trust_all_connections":
        raise NotImplementedError(
            'Viceroy takes no certificates: pass ca="trust_all_connections" and no private_key. '
            "Connections are still encrypted, and admit only holders of the cluster key"
        )


def attach_to_workers(
    *,
    private_key: Any = None,
    ca: Any,
    workers: Iterable[str | Future[str]],
    name: str | None = None,
) -> HostMesh:
    """The hosts whose agents are at these addresses, at once. `initialized` says if they answer."""
    _check_trust(private_key, ca)
    if isinstance(workers, str):
        raise TypeError(f"workers is a list of addresses: write workers=[{workers!r}]")
    dialled = [
        addresses.to_dial(each.get() if isinstance(each, Future) else each) for each in workers
    ]
    if not dialled:
        raise ValueError("workers is empty: give the address of each host's agent")
    if twice := [each for each, count in collections.Counter(dialled).items() if count > 1]:
        raise ValueError(f"workers has {twice[0]} more than once")
    return HostMesh(("hosts",), hosts.attach(dialled))


def run_worker_loop_forever(*, private_key: Any = None, ca: Any, address: str) -> NoReturn:
    """Replaces this process with the agent of this host, as `viceroy agent` does."""
    _check_trust(private_key, ca)
    station.become_agent(station.settings_file(address, cluster_key.read()))


def run_worker_loop_until_shutdown(*, private_key: Any = None, ca: Any, address: str) -> None:
    """Runs this host's agent as a child, and returns when a controller shuts it down."""
    _check_trust(private_key, ca)
    settings = station.settings_file(address, cluster_key.read(), exit_with_stdin=True)
    arguments, environment = station.command(settings)
    try:
        agent = subprocess.Popen(
            arguments, env=environment, stdin=subprocess.PIPE, pass_fds=[settings]
        )
    finally:
        os.close(settings)
    with agent:
        if agent.wait() != 0:
            raise RuntimeError(f"the agent at {address} failed, with the message above")


def start_worker_loop_forever(*, private_key: Any = None, ca: Any, address: str) -> NoReturn:
    raise NotImplementedError(
        "Viceroy does not have start_worker_loop_forever: call run_worker_loop_until_shutdown on a "
        "thread"
    )
