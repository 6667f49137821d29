"""Monarch's helpers for the addresses of workers, which custom launchers use.

An agent is known by its address alone, so it accepts a service's id there and ignores it."""

import json
import os
import socket
from collections.abc import Sequence

from viceroy._monarch.inert_types import AddrType

SERVICE_PROC_IDS_ENV = "MONARCH_SERVICE_PROC_IDS"
SERVICE_PROC_RANK_ENV = "MONARCH_SERVICE_PROC_RANK"


def new_service_proc_id() -> str:
    return f"service<{os.urandom(6).hex()}>"


def serialize_service_proc_ids(proc_ids: Sequence[str]) -> str:
    return json.dumps(list(proc_ids))


def deserialize_service_proc_ids(serialized: str) -> list[str]:
    return list(json.loads(serialized))


def ranked_service_proc_id_from_env(*, rank_env: str = SERVICE_PROC_RANK_ENV) -> str | None:
    if SERVICE_PROC_IDS_ENV not in os.environ:
        return None
    return deserialize_service_proc_ids(os.environ[SERVICE_PROC_IDS_ENV])[int(os.environ[rank_env])]


def service_proc_addr(address: str, proc_id: str | None) -> str:
    return address if proc_id is None else f"{proc_id}@{address}"


def service_proc_addrs(addresses: Sequence[str], proc_ids: Sequence[str] | None) -> list[str]:
    if proc_ids is None:
        return list(addresses)
    if len(addresses) != len(proc_ids):
        raise ValueError(
            f"got {len(addresses)} worker addresses and {len(proc_ids)} service ProcIds"
        )
    return list(map(service_proc_addr, addresses, proc_ids))


def get_ipaddr(hostname: str, port: int, addr_type: AddrType = AddrType.Default) -> str:
    """By default IPv6, if the name has both."""
    family = {AddrType.IPv4: socket.AF_INET, AddrType.IPv6: socket.AF_INET6}.get(addr_type, 0)
    try:
        found = socket.getaddrinfo(hostname, port, family, socket.SOCK_STREAM)
    except socket.gaierror as error:
        raise RuntimeError(f"Unable to resolve `{hostname}`: {error.strerror}") from None
    return str(max(found, key=lambda each: each[0])[4][0])


def get_sockaddr(hostname: str, port: int) -> str:
    address = get_ipaddr(hostname, port)
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
