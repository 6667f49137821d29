"""One rank's dealings with the other replicas: quorums, healing, averaging and commits.

Invariants:
- A step is taken only in a quorum that has every live replica which holds the state. So a restarted
  replica never trains by itself from its constructor's weights, and the replicas never fork.
- All ranks of a replica accept or refuse a quorum together.
- A quorum that was accepted and not used is kept for the next step, by all its members.
- So is a quorum of all the replicas, until a step fails or is some member's last: nobody can be
  waiting to join it. A member that leaves it early breaks its connections, so the others follow.
"""

import contextlib
import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torchft
from torchft.checkpointing.pg_transport import PGTransport

from viceroy._runtime import pause_clock
from viceroy._runtime.core import instance
from viceroy._runtime.core.dispatch import ActorFault
from viceroy.fault_tolerance._process_group import process_group_for
from viceroy.fault_tolerance._services import (
    HEARTBEAT,
    NEVER,
    Place,
    known,
    own_address,
    url_of,
)

_CONNECT_TIMEOUT = timedelta(seconds=20)
_WORD_OF_A_DEATH = 0.25  # Seconds to wait for it, when a quorum lacks a replica.
_SECONDS_FOR_PEERS_TO_FOLLOW = 2
_MOST_FAILURES = 10  # In a row, with no death to explain them.


@dataclass(frozen=True)
class Meeting:
    """The outcome of asking for a quorum."""

    step: int
    accepted: bool
    complete: bool
    """Whether every live replica that holds the state took part."""
    rank: int
    size: int
    state: dict[str, Any] | None
    """A peer's, if this replica was behind."""


class Member:
    def __init__(
        self, place: Place, device: torch.device, get_state: Callable[[], dict[str, Any]]
    ) -> None:
        self.group = process_group_for(place, device)
        self._place = place
        self._device = device
        self._get_state = get_state
        self._received: dict[str, Any] | None = None
        self._peers: frozenset[int] = frozenset()  # Of the last quorum that it accepted.
        self._holding = False
        self._has_just_committed = False
        self._leavers: torch.Tensor | None = None  # How many members' last step this is.
        self._has_committed = False
        self._failures = 0
        self._transport = PGTransport(self.group, NEVER, device)
        rank, size = instance.root.rank.rank, instance.root.rank.extent.nelements
        # It logs a traceback for each wait that a death cuts short. The supervisor tells of those.
        if (logger := logging.getLogger("torchft.manager")).level == logging.NOTSET:
            logger.setLevel(logging.CRITICAL)
        harmless = ".*LeafSpec|The given buffer is not writable"
        warnings.filterwarnings("ignore", harmless, module=PGTransport.__module__)
        self.manager = torchft.Manager(
            pg=self.group,
            load_state_dict=self._receive,
            state_dict=get_state,
            min_replica_size=place.min_replicas,
            use_async_quorum=False,
            timeout=NEVER,
            quorum_timeout=NEVER,
            connect_timeout=_CONNECT_TIMEOUT,
            rank=rank,
            world_size=size,
            store_addr=place.group_store[0],
            store_port=place.group_store[1],
            lighthouse_addr=url_of(place.lighthouse),
            replica_id=f"{place.index:06}-{place.life}",  # Quorums are in the order of these.
            port=0,
            hostname=url_of((own_address(), 0)).removeprefix("http://").removesuffix(":0"),
            heartbeat_interval=HEARTBEAT,
            checkpoint_transport=self._transport,
            init_sync=False,
        )
        self._siblings = None
        if size > 1:
            store = dist.PrefixStore("siblings", dist.TCPStore(*place.group_store, timeout=NEVER))
            self._siblings = dist.ProcessGroupGloo(store, rank, size, NEVER)

    def _receive(self, state: dict[str, Any]) -> None:
        self._received = state

    def meet(self, step: int) -> Meeting:
        """Waits for a quorum, unless it still holds one."""
        manager = self.manager
        known.waiting_since = known.waiting_since or pause_clock.clock()
        configurations = self.group.configurations
        if not self._holding or step != manager.current_step():
            self._start_quorum(step)
        state, self._received = self._received, None
        complete = self._is_complete()
        sound = not (manager.errored() or self.group.interrupted)
        accepted = sound and complete and self._join()
        if accepted and self.group.configurations != configurations:
            # So that no peer finishes its call before the supervisor knows who has been healed.
            manager.allreduce(torch.zeros(1, device=self._device)).wait()
            accepted = sound = not manager.errored()
        accepted, complete = self._agree(accepted, complete)
        self._holding = accepted
        if accepted:
            self._peers = self.group.lives
            known.waiting_since = None
        else:
            self._has_just_committed = False
            self.group.interrupt()
            manager.report_error(manager.errored() or ConnectionError("the quorum was refused"))
            manager.should_commit()  # Its failure makes the next quorum connect anew.
            if complete and not sound:
                self._count_failure()
        rank, size = manager.participating_rank() or 0, manager.num_participants()
        return Meeting(manager.current_step(), accepted, complete, rank, size, state)

    def _start_quorum(self, step: int) -> None:
        # A program that has set the step here has most likely set it on the others too. If it has
        # not, they come only once their step fails.
        fail_step = threading.Timer(_SECONDS_FOR_PEERS_TO_FOLLOW, self.group.interrupt)
        if self._holding:
            fail_step.start()
        self._set_step(step)
        try:
            self.manager.start_quorum()
        finally:
            fail_step.cancel()
        if self.manager.current_step() == 0 and not self.manager.errored():
            self._share_first_state()

    def _set_step(self, step: int) -> None:
        self.manager.load_state_dict(self.manager.state_dict() | {"step": step})

    def _share_first_state(self) -> None:
        """TorchFT's own `init_sync` takes each rank's state from a different replica."""
        rank, size = self.manager.participating_rank(), self.manager.num_participants()
        try:
            if rank:
                self._received = self._transport.recv_checkpoint(0, "", 0, NEVER)
            elif size > 1:
                self._transport.send_checkpoint([*range(1, size)], 0, self._get_state(), NEVER)
        except RuntimeError as error:
            self.manager.report_error(error)

    def _is_complete(self) -> bool:
        absent = self._peers - self.group.lives
        with known.changed:
            return bool(known.changed.wait_for(lambda: absent <= known.dead, _WORD_OF_A_DEATH))

    def _join(self) -> bool:
        """At its first quorum it has no peers to look for, so the supervisor must judge."""
        if self._peers:
            return True
        return bool(self._tell("join", self.group.lives, self.manager.current_step()))

    def _tell(self, operation: str, *args: Any) -> Any:
        asked = self._place.supervisor.serve.call_one(operation, self._place.life, *args)
        asked._settle(None)  # `get` would warn in an async endpoint.
        return asked._outcome()

    def _agree(self, accepted: bool, complete: bool) -> tuple[bool, bool]:
        if self._siblings is None:
            return accepted, complete
        step = self.manager.current_step()
        votes = torch.tensor([accepted, complete, step, -step], device="cpu")
        self._siblings.allreduce(votes, dist.ReduceOp.MIN).wait()
        if votes[2] != -votes[3]:
            raise ActorFault("only some of its ranks were healed, since a peer died meanwhile")
        return bool(votes[0]), bool(votes[1])

    def _count_failure(self) -> None:
        self._failures = 0 if self.group.lives & known.dead else self._failures + 1
        if self._failures >= _MOST_FAILURES:
            self._failures = 0
            cause = self.manager.errored()
            raise ConnectionError(
                f"the replicas failed to communicate {_MOST_FAILURES} times in a row, though none "
                "has died. Check that they reach each other, and have the same parameters"
            ) from (cause and cause.original_exception)

    def average(self, tensors: list[torch.Tensor], is_last_step: bool) -> torch.Tensor:
        """Their means, end to end. After a failure those are rubbish, and `commit` says so."""
        vote = tensors[0].new_full((1,), is_last_step)
        flat = torch.cat([*(each.reshape(-1) for each in tensors), vote])
        if not self.manager.errored():
            try:  # The manager's own `allreduce` passes the result through three more futures.
                with _waiting():
                    self.group.allreduce([flat], dist.AllreduceOptions()).wait()
            except Exception as error:
                self.manager.report_error(error)
        self._leavers = flat[-1].clone()
        return flat[:-1].div_(self.manager.num_participants())

    def _should_commit(self) -> bool:
        manager = self.manager
        if manager.errored():
            self.group.interrupt()  # Peers that the dead one did not talk to are still waiting.
        elif self._siblings is None and self._has_just_committed and not self.group.errored():
            # TorchFT would only poll this replica's ranks, and reset its count of failures.
            self._set_step(manager.current_step() + 1)
            return True
        with _waiting():
            return bool(manager.should_commit())

    def commit(self) -> bool:
        self._holding = False
        self._has_just_committed = self._should_commit()
        if not self._has_just_committed:
            self.group.interrupt()  # Peers that have committed may have kept the quorum.
            self._count_failure()
            return False
        self._holding = len(self._peers) == self._place.replicas and not self._leavers
        self._failures = 0
        if not self._has_committed:
            self._has_committed = True
            self._tell("has_worked")
        return True


@contextlib.contextmanager
def _waiting() -> Iterator[None]:
    known.waiting_since = pause_clock.clock()
    try:
        yield
    finally:
        known.waiting_since = None
