"""The addresses of agents, as users write them."""

import ipaddress
import re
import socket
from dataclasses import dataclass

_TCP = re.compile(
    r"(?:tcp://|tcp[:!])?(?P<host>\[[\w:.%-]+\]|[\w.*-]*):(?P<first>\d{1,9})(?:-(?P<last>\d{1,9}))?/?"
)
_SERVICE_ID = re.compile(r"^\s*[\w-]+(?:<\w+>)?@(?=\w+://)")
_LONGEST_PATH = 107
_ANYWHERE = ("", "*", "0.0.0.0", "::")


class InvalidAddress(ValueError, RuntimeError):
    """Monarch's programs catch `RuntimeError`."""


@dataclass(frozen=True)
class Tcp:
    host: str
    ports: range


def parse(text: str) -> Tcp | str:
    """A host and its ports, or an `ipc://` address as it is."""
    if not isinstance(text, str):
        raise TypeError(f"an agent's address is a string such as 'tcp://node1:22222', not {text!r}")
    text = text.strip()
    if text.startswith("ipc://"):
        if not 0 < len(text.removeprefix("ipc://").encode()) <= _LONGEST_PATH:
            raise ValueError(f"the path of {text} must have from 1 to {_LONGEST_PATH} bytes")
        return text
    if not (match := _TCP.fullmatch(text)):
        raise InvalidAddress(
            f'invalid worker address "{text}": it is not an address such as HOST:PORT, '
            "tcp://HOST:PORT, tcp://[IPV6]:PORT or ipc://PATH"
        )
    first, last = int(match["first"]), int(match["last"] or match["first"])
    if not first <= last <= 65535:
        raise ValueError(f"{text!r} has an invalid port: ports are from 0 to 65535")
    return Tcp(match["host"].strip("[]"), range(first, last + 1))


def of_open_socket(text: str) -> str:
    """Monarch's `tcp://HOST:fdN` names a socket that holds a port. This frees it for the agent."""
    if not isinstance(text, str) or not (match := re.fullmatch(r"(.*:)fd(\d{1,9})", text.strip())):
        return text
    try:
        with socket.socket(fileno=int(match[2])) as held:
            return f"{match[1]}{held.getsockname()[1]}"
    except OSError as error:
        raise ValueError(f"{text!r} names no open socket: {error.strerror}") from None


def split_alias(text: str) -> tuple[str | None, str]:
    """Monarch's `advertised@bound`, which may follow a service's id."""
    text = _SERVICE_ID.sub("", text) if isinstance(text, str) else text
    if isinstance(text, str) and "@" in text and not text.lstrip().startswith("ipc://"):
        advertised, _, bound = text.partition("@")
        return advertised, bound
    return None, text


def bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def to_dial(text: str) -> str:
    """The one spelling of an agent's address."""
    advertised, bound = split_alias(text)
    address = parse(advertised or bound)
    if isinstance(address, str):
        return address
    if len(address.ports) > 1 or address.ports[0] == 0 or address.host in ("", "*"):
        raise ValueError(
            f"{text!r} is not the address of one agent: give the one that the agent printed"
        )
    return f"tcp://{bracketed(address.host.lower())}:{address.ports[0]}"


def resolve(host: str) -> str:
    """IPv4 if it has both."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        raise ValueError(
            f"{host} is not an address, interface or known name: {error.strerror}"
        ) from None
    return str(min(found, key=lambda each: each[0])[4][0])


def is_loopback(numeric: str) -> bool:
    return ipaddress.ip_address(numeric).is_loopback


def to_bind(host: str) -> tuple[str, str]:
    """What ZeroMQ binds, and the name to announce, or "" for the address that it got."""
    everywhere = "[::]" if host != "0.0.0.0" and socket.has_dualstack_ipv6() else "0.0.0.0"
    if host in _ANYWHERE:
        return everywhere, socket.gethostname()
    if host in [name for _, name in socket.if_nameindex()]:
        return host, ""
    numeric = resolve(host)
    # Debian gives a machine's own name a loopback address, but others know it by a real one.
    if host == socket.gethostname() != "localhost" and is_loopback(numeric):
        return everywhere, host
    return bracketed(numeric), bracketed(host)


def facing(numeric: str) -> str:
    """This machine's address on its route to another. Nothing is sent."""
    family = socket.AF_INET6 if ":" in numeric else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((numeric, 9))
        return str(probe.getsockname()[0])
