"""The supervisor of replica groups, and the handle on it."""

import asyncio
import itertools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from viceroy import config
from viceroy._collectives import store as meeting
from viceroy._meshes.actor_mesh import ActorMesh
from viceroy._meshes.interface import Interface
from viceroy._replication.handle import ReplicaEndpoint, Replicas, count_of, plan_for
from viceroy._replication.relay import Answer, Request
from viceroy._replication.supervisor import LANE, Plan, Slot, Supervisor, run_on
from viceroy._runtime.core import instance, services
from viceroy._runtime.core.future import Future
from viceroy._runtime.core.supervision import MeshFailure
from viceroy._runtime.messages.errors import SupervisionError
from viceroy.actor import HostMesh, ProcMesh, default_bootstrap_cmd, this_host
from viceroy.fault_tolerance import _services
from viceroy.fault_tolerance._services import Address, Place

_LONGEST_WATCH = 3.0  # Seconds between looks at whether a replica is holding up the others.


@dataclass
class _Run:
    request: Request
    since: dict[Slot, float] = field(default_factory=dict)
    """Those that are in the call, with when they got it."""
    answers: dict[Slot, Answer] = field(default_factory=dict)


class _Training(Supervisor):
    """A replica is "up" if it holds the state of the training, and "behind" until it does."""

    def __init__(self, plan: Plan, min_replicas: int, timeout: float, host: HostMesh) -> None:
        self.fewest = min_replicas
        self._timeout = timeout
        self._numbers = itertools.count()
        self._life: dict[Slot, int] = {}
        self._dead: set[int] = set()
        self._run: _Run | None = None
        self._one_call = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self._lighthouse = self.spawn_procs(host, {}, f"{plan.name}-lighthouse")
        self._addresses: asyncio.Task[tuple[Address, Address]] | None = None
        super().__init__(plan)

    def spawn_procs(self, hosts: HostMesh, sizes: dict[str, int], name: str) -> ProcMesh:
        # TorchFT reads this at its import. Otherwise it logs a dozen lines for each step.
        command = default_bootstrap_cmd().with_env({"RUST_LOG": os.environ.get("RUST_LOG", "warn")})
        return hosts.spawn_procs(sizes, name=name, bootstrap_command=command)

    async def _start_lighthouse(self) -> tuple[Address, Address]:
        proc = self._lighthouse._as_target()
        lighthouse = await run_on(proc, _services.serve_lighthouse, self.fewest)
        return lighthouse[0], (await run_on(proc, meeting.open_store))[0]

    async def __supervise__(self, failure: MeshFailure) -> bool:
        if failure._target.id == self._lighthouse._target.id:
            self.give_up(SupervisionError(f"No quorum can form any more. {failure.report()}"))
        return await super().__supervise__(failure)

    async def prepare(self, slot: Slot) -> None:
        await super().prepare(slot)
        life = self._life[slot] = next(self._numbers)
        # Not before a replica has its hosts, which decide the address that this one goes by.
        self._addresses = self._addresses or asyncio.create_task(self._start_lighthouse())
        lighthouse, store = await asyncio.shield(self._addresses)
        group_store = (await run_on(slot.target.select([0]), meeting.open_store))[0]
        myself: Any = ActorMesh(instance.here().mesh, Interface.of(type(self), set()))
        addresses, counts = (lighthouse, store, group_store), (len(self.slots), self.fewest)
        place = Place(slot.index, life, *addresses, *counts, self._timeout, myself)
        await run_on(slot.target, _services.take_place, place, self._dead)

    async def admit(self, slot: Slot) -> None:
        slot.state = "behind" if slot.restarts else "up"
        if self._run is not None and not self._run.answers and not slot.failure.done():
            self._call(self._run, slot)

    def on_down(self, slot: Slot, was_up: bool) -> None:
        if (life := self._life.pop(slot, None)) is not None:
            self._dead.add(life)
            for other in self._life:
                services.tell(other.target, _services.learn_of_deaths, {life}, lane=LANE)
        if self._run is not None:
            self._run.since.pop(slot, None)
        if was_up and not self._up():
            text = "was the last to hold the state: training starts again from the constructors"
            self.note(slot, "state_lost", text)

    def _up(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.state == "up"]

    # What replicas ask.

    async def join(self, life: int, members: frozenset[int], step: int) -> bool:
        """Whether a replica may take the state of this quorum as that of the training."""
        slot = self._slot_of(life)
        if slot is None or any(self._life[each] not in members for each in self._up()):
            return False
        if slot.state == "behind":
            source = "has been healed" if self._up() else "starts again from its constructor"
            slot.state = "up"
            self.note(slot, "healed", f"{source} at step {step}")
        return True

    async def has_worked(self, life: int) -> None:
        if slot := self._slot_of(life):
            slot.strikes = 0

    def _slot_of(self, life: int) -> Slot | None:
        return next((slot for slot, its in self._life.items() if its == life), None)

    # What the handle asks.

    async def fanout(self, request: Request) -> dict[int, Answer]:
        async with self._one_call:
            await self.until(self.has_begun)
            if not self._up():
                raise SupervisionError(
                    f"No replica of {self.plan.name} holds the state of the training. A run starts "
                    "them again from their constructors."
                )
            return await self.ask(self._up(), request)

    async def run(self, request: Request) -> dict[int, Answer]:
        async with self._one_call:
            await self.until(self.has_begun)
            run = self._run = _Run(request)
            watch = asyncio.create_task(self._watch(run))
            try:
                for slot in self.slots:
                    if slot.is_live:
                        self._call(run, slot)
                await self.until(lambda: run.answers and not self._at_work(run))
            finally:
                watch.cancel()
                self._run = None
            return {slot.index: answer for slot, answer in run.answers.items()}

    def _at_work(self, run: _Run) -> list[Slot]:
        return [slot for slot in run.since if slot.state == "up"]

    def _call(self, run: _Run, slot: Slot) -> None:
        run.since[slot] = time.monotonic()
        pending = run.request.send_to(slot.actors)
        task = asyncio.create_task(self._follow(run, slot, slot.failure, pending))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _follow(
        self, run: _Run, slot: Slot, failure: asyncio.Future[Any], pending: Future[Answer]
    ) -> None:
        answer = await pending
        if run is not self._run or failure.done():
            return
        if answer.cut_short:
            return self.fail(slot, answer.first_failure)
        del run.since[slot]
        if answer.failures and not await self._all_end_too(run):
            if not failure.done():
                self.fail(slot, answer.first_failure)
        elif not failure.done() and (slot.state == "up" or not self._up()):
            run.answers[slot] = answer
        self.changed()

    async def _all_end_too(self, run: _Run) -> bool:
        """After an exception. If the others go on they are waiting for that replica, which is then
        restarted. If not, the error is the caller's, and the replicas keep their state."""
        self.changed()
        try:
            async with asyncio.timeout(config.seconds("error_grace")):
                await self.until(lambda: not self._at_work(run))
        except (TimeoutError, SupervisionError):
            return False
        return True

    async def _watch(self, run: _Run) -> None:
        """Enforces the timeout: restarts the replicas that one which is up has waited for."""
        interval = min(self._timeout / 4, _LONGEST_WATCH)
        while True:
            await asyncio.sleep(interval)
            lives = {slot: self._life[slot] for slot in run.since}
            waits = await asyncio.gather(*(asyncio.to_thread(_waited, s.target) for s in lives))
            waited = {
                slot: wait
                for slot, wait in zip(lives, waits, strict=True)
                if slot in run.since and self._life.get(slot) == lives[slot]
            }
            longest = max((waited.get(slot) or 0 for slot in self._up()), default=0)
            if any(slot.state == "up" for slot in run.answers) and longest > interval:
                self._end_wait_for_finished(waited, interval)
            elif longest > self._timeout:
                self._end_wait(run, waited)

    def _end_wait_for_finished(self, waited: dict[Slot, float | None], patience: float) -> None:
        """No quorum can form without a replica that has returned from the call."""
        for slot, wait in waited.items():
            if slot.state == "up" and (wait or 0) > patience:
                self.fail(slot, "it was still training when another had returned from the call")

    def _end_wait(self, run: _Run, waited: dict[Slot, float | None]) -> None:
        late = [slot for slot, wait in waited.items() if wait is None]
        for slot in late:
            if time.monotonic() - run.since[slot] > self._timeout:
                self.fail(slot, f"it has kept the others waiting for over {self._timeout:g} s")
        if not late:  # All wait for each other, so the fault is in a connection.
            for slot in waited:
                services.tell(slot.target, _services.interrupt, lane=LANE)

    def patience(self, slot: Slot) -> float | None:
        """One that is in a run would wait for peers that have gone."""
        return None if slot.state == "up" and not self._one_call.locked() else 0


def _waited(procs: Any) -> float | None:
    """How long all its ranks have waited for other replicas. None unless all say that they are."""
    said = services.gather_on(procs, _services.seconds_waited, timeout=_LONGEST_WATCH, lane=LANE)
    waits = [wait for wait in said.values() if isinstance(wait, float)]
    return min(waits) if len(waits) == len(procs.ranks) else None


class GroupEndpoint(ReplicaEndpoint):
    def run(self, /, *args: Any, **kwargs: Any) -> Future[dict[int, Any]]:
        """Calls every replica, and again each that is restarted meanwhile: for the endpoint with
        the training loop. Gives, by index, the results of those that hold the final state."""
        return self._relay("run", args, kwargs)


class ReplicaGroups(Replicas):
    """Starts `replicas` groups of `Class(*args, **kwargs)`, each of which makes a `Replica`.

    Training goes on while `min_replicas` are alive. One that keeps the others waiting for `timeout`
    seconds, pauses in the debugger aside, is restarted. TorchFT's lighthouse runs on the host
    `lighthouse`, or on this one. The other arguments are as for `viceroy.replicas.Router`.
    """

    _Endpoint = GroupEndpoint

    def __init__(
        self,
        name: str,
        Class: type,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        replicas: int,
        procs: Mapping[str, int] | None = None,
        hosts: HostMesh | None = None,
        job: Callable[[int], Any] | None = None,
        max_restarts: int = 5,
        min_replicas: int = 1,
        timeout: float = 300,
        lighthouse: HostMesh | None = None,
    ) -> None:
        plan = plan_for(name, Class, args, kwargs, replicas, procs, hosts, job, max_restarts)
        if count_of("min_replicas", min_replicas, 1) > replicas:
            raise ValueError(f"min_replicas is {min_replicas}, and there are only {replicas}")
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise ValueError(f"timeout must be a number of seconds over 0, not {timeout!r}")
        host = this_host() if lighthouse is None else lighthouse
        if not isinstance(host, HostMesh) or len(host) != 1:
            raise ValueError(f"lighthouse takes one host, such as hosts.slice(hosts=0), not {host}")
        super().__init__(_Training, plan, min_replicas, timeout, host)
