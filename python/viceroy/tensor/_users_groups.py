"""Ends the waits, in process groups that the user has made, for a rank whose function has failed.

Such a group cannot be made anew, so it is broken only if a peer does wait in it. Until it knows,
the rank that failed takes no other command: a later collective would be paired with the peer's.
"""

import functools
import time
from collections.abc import Mapping

import torch.distributed as dist

from viceroy._runtime import instance, services
from viceroy.collectives import Collective, Group, Subscriber, subscribe, watchdog
from viceroy.collectives.events import known_groups
from viceroy.tensor import _groups
from viceroy.tensor._commands import Scope

_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 2.0  # Seconds between two looks at the peers.

_progress: dict[int, tuple[int, bool]] = {}
"""For each mesh's worker in this proc: the number of its latest call, and whether that is over."""


class _OfFunctions(Subscriber):
    """Notes the calls under way on each collective, but for those of the proc's other actors."""

    def issued(self, collective: Collective) -> None:
        mesh = instance.here().mesh
        if mesh.kind != "actors" or mesh.id in _progress:
            collective.notes[_OfFunctions] = dict(_progress)


@functools.cache
def _mark_collectives() -> None:
    subscribe(_OfFunctions())


class running:
    """Around a call on a worker. Not a generator, whose frame would hold the error's tensors."""

    def __init__(self, scope: Scope | None) -> None:
        self._scope = scope

    def __enter__(self) -> None:
        if scope := self._scope:
            _mark_collectives()
            _progress[scope.layout.workers] = (scope.number, False)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if scope := self._scope:
            _progress[scope.layout.workers] = (scope.number, True)
            if kind and issubclass(kind, Exception):
                release = functools.partial(_release_peers, scope)
                instance.here().link.outside("release of the other ranks", release)


def _release_peers(scope: Scope) -> None:
    """Returns once the other ranks of the call have left it."""
    if not (groups := _users_groups()):
        return
    here, me = instance.here(), dist.get_rank()
    members = here.mesh.select(rank for _, rank in scope.layout.along(scope.layout.labels, {}))
    ask = functools.partial(services.gather_on, members, timeout=_groups.TO_ANSWER, lane="tensors")
    issued = {name: group.issued for name, group in groups.items()}
    why = f"a remote function has failed on rank {here.description.proc_rank}; make the group again"
    pause, began = _FIRST_PAUSE, time.monotonic()
    while True:
        answers = ask(_waits_for, here.mesh.id, scope.number, me, issued)
        busy = [each for each in answers.values() if isinstance(each, set)]
        if not busy and len(answers) == len(members.ranks):
            return
        if (names := set().union(*busy)) and time.monotonic() > began + _groups.GRACE:
            ask(_give_up, me, names, why)
            _give_up(me, names, why)
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


def _users_groups() -> dict[str, Group]:
    registered = dist.distributed_c10d._world.pg_map if dist.is_initialized() else ()
    return {group.name: group for each in list(registered) if (group := known_groups.get(each))}


def _waits_for(workers: int, number: int, rank: int, issued: Mapping[str, int]) -> set[str] | None:
    """The groups in which the call's collectives here wait for `rank`. None once the call is over
    and none does: on a GPU they may outlast it."""
    if not (groups := _users_groups()):
        return None
    names = {
        each.group.name
        for each in (flight.collective for flight in watchdog.flights())
        if each.notes.get(_OfFunctions, {}).get(workers) == (number, False)
        if each.group in groups.values() and rank in each.group.ranks and not each.group.fault
        if each.sequence > issued.get(each.group.name, each.sequence)
        or (not each.sequence and each.peer in (rank, None))
    }
    return names if names or _progress.get(workers, (0, True)) < (number, True) else None


def _give_up(rank: int, names: set[str], why: str) -> None:
    for name, group in _users_groups().items():
        if name in names and rank in group.ranks:
            _groups.break_off(group, why)
