"""What the supervisor runs in procs. It needs neither torch nor TorchFT to name these."""

import os
import threading
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from viceroy._collectives import network
from viceroy._collectives.variables import rank_variables
from viceroy._runtime import pause_clock
from viceroy._runtime.core import connection, instance

if TYPE_CHECKING:
    from viceroy.fault_tolerance._member import Member

NEVER = timedelta(days=20)
"""For TorchFT's and gloo's timeouts, which a pause in the debugger cannot stop. The supervisor ends
waits instead. TCPStore's milliseconds overflow at 24 days."""
HEARTBEAT = timedelta(milliseconds=40)
# The lighthouse waits this long for a dead replica. A live one that it overlooks costs only another
# quorum, since members accept none that lacks a replica which the supervisor holds to be alive.
_HEARTBEAT_TIMEOUT = 5 * HEARTBEAT
_TICK = timedelta(milliseconds=20)

type Address = tuple[str, int]


@dataclass(frozen=True)
class Place:
    """One life of one replica."""

    index: int
    life: int
    """A number that no other life of any of the replicas has."""
    lighthouse: Address
    store: Address
    """Where the members of a quorum find each other. It outlives them all."""
    group_store: Address
    replicas: int
    min_replicas: int
    timeout: float
    supervisor: Any


class Knowledge:
    """What this proc shares with its supervisor. `changed` guards it."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.place: Place | None = None
        self.dead: set[int] = set()
        """Lives that have ended."""
        self.member: Member | None = None
        self.waiting_since: float | None = None
        """On `pause_clock`, while it waits for other replicas."""


known = Knowledge()
_servers: list[Any] = []


def url_of(address: Address) -> str:
    host, port = address
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def own_address() -> str:
    return connection.current().host_address()


def serve_lighthouse(min_replicas: int) -> Address:
    from torchft.coordination import LighthouseServer

    def milliseconds(duration: timedelta) -> int:
        return duration // timedelta(milliseconds=1)

    host = own_address()
    lighthouse = LighthouseServer(
        bind=url_of((host, 0)).removeprefix("http://"),
        min_replicas=min_replicas,
        join_timeout_ms=milliseconds(NEVER),
        quorum_tick_ms=milliseconds(_TICK),
        heartbeat_timeout_ms=milliseconds(_HEARTBEAT_TIMEOUT),
    )
    _servers.append(lighthouse)
    return host, int(lighthouse.address().rpartition(":")[2])


def take_place(place: Place, dead: set[int]) -> None:
    """Also sets torchrun's variables, in which the world is this replica group."""
    os.environ.update(
        rank_variables(instance.root.mesh, instance.root.rank.rank) | network.backend_variables(),
        MASTER_ADDR=place.group_store[0],
        MASTER_PORT=str(place.group_store[1]),
        TORCHELASTIC_USE_AGENT_STORE="True",  # The store is being served already.
    )
    known.place = place
    learn_of_deaths(dead)


def learn_of_deaths(lives: set[int]) -> None:
    with known.changed:
        known.dead |= lives
        if known.member is not None and lives & known.member.group.lives:
            known.member.group.interrupt()
        if lives and known.waiting_since is not None:
            known.waiting_since = pause_clock.clock()
        known.changed.notify_all()


def interrupt() -> None:
    """Fails the present step, so that the replicas connect anew."""
    with known.changed:
        if known.member is not None and known.waiting_since is not None:
            known.waiting_since = pause_clock.clock()
            known.member.group.interrupt()


def seconds_waited() -> float | None:
    """For other replicas, less any pauses in the debugger. None if it is not waiting."""
    since = known.waiting_since
    return None if since is None else pause_clock.clock() - since
