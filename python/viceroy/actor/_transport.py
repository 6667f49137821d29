"""Monarch's names for reaching other machines. Viceroy's hosts are all on the controller's."""

import enum
from typing import Any, NoReturn

from viceroy import config
from viceroy._runtime import connection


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
    """Checks and records the choice. Within a machine, messages use Unix sockets whatever it is."""
    if not isinstance(transport, ChannelTransport):
        scheme = str(transport).partition("://")[0]
        if scheme not in ("tcp", "ipc", "tls", "metatls", "metatls-hostname"):
            raise ValueError(f"unknown transport {transport!r}; use 'tcp', 'ipc', 'tls' or a URL")
        transport = ChannelTransport("unix" if scheme == "ipc" else scheme)
    if connection.active() and config.get("default_transport") not in (transport, transport.value):
        raise RuntimeError("enable_transport must come before any other use of the runtime")
    config.configure(default_transport=transport.value)


def _no_remote_hosts(name: str) -> NoReturn:
    raise NotImplementedError(
        f"Viceroy does not have {name}: it runs on one machine. Use this_host(), or "
        "hosts_from_config() for several local hosts"
    )


def attach(addr: str) -> None:
    _no_remote_hosts("attach")


def attach_to_workers(*, private_key: Any = None, ca: Any, workers: Any, name: Any = None) -> Any:
    _no_remote_hosts("attach_to_workers")


def run_worker_loop_forever(*, private_key: Any = None, ca: Any, address: str) -> NoReturn:
    _no_remote_hosts("run_worker_loop_forever")


def run_worker_loop_until_shutdown(*, private_key: Any = None, ca: Any, address: str) -> None:
    _no_remote_hosts("run_worker_loop_until_shutdown")


def start_worker_loop_forever(*, private_key: Any = None, ca: Any, address: str) -> Any:
    _no_remote_hosts("start_worker_loop_forever")
