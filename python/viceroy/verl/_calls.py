"""Sends a call to workers, and gives a reference to each one's result.

A call that is given another's result returns at once. Its other arguments are sent then, and a
thread sends the rest when they exist. Later calls to that mesh queue behind it, as under Ray."""

import collections
import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from verl.protocol import DataProtoFuture

from viceroy._runtime.core import instance
from viceroy._runtime.core.waiting import Gathered, Source
from viceroy._runtime.messages import wire
from viceroy.actor import ActorError, Future
from viceroy.verl._actors import Arguments
from viceroy.verl._batches import packed
from viceroy.verl._references import Reference, holding

_RECHECK_SECONDS = 0.02

_lock = threading.Lock()
_queues: dict[int, collections.deque["_Call"]] = {}
"""The unsent calls of each mesh that has any. One thread empties each."""


class _OwnReply(Source):
    """One rank's value as soon as it arrives. If there is none, all that the failed call got."""

    def __init__(self, call: Gathered, index: int) -> None:
        super().__init__(call.inbox, call.describe)
        self._call, self._index = call, index

    def _value(self) -> list[wire.Reply]:
        return [each for each in self._call.replies if each[:2] == (self._index, wire.VALUE)]

    def poll(self, seconds: float) -> list[wire.Reply] | None:
        if own := self._value():
            return own
        is_whole = len(self._call.replies) == self.inbox.expected
        ended = self._call.poll(0 if is_whole else seconds)
        return self._value() or (ended and list(ended)) or None

    def patience(self) -> float:
        """A thread that waits for another rank may take this one's reply."""
        return _RECHECK_SECONDS

    def answered(self) -> int:
        return self._call.answered()


@dataclasses.dataclass
class _Arrived(DataProtoFuture):  # type: ignore[misc]
    """A worker's share of a future."""

    collect_fn: Any
    futures: list[Reference]

    def get(self) -> Any:
        return self.futures[0].get()


def _fetched(value: Any, wholes: dict[int, Any]) -> Any:
    if isinstance(value, Reference):
        return value.get()
    if id(value.futures) not in wholes:  # The chunks of a future share that list.
        wholes[id(value.futures)] = DataProtoFuture(value.collect_fn, value.futures).get()
    whole = wholes[id(value.futures)]
    share = value.dispatch_fn(whole) if value.dispatch_fn else whole
    return _Arrived(value.collect_fn, [holding(share)])


class _Call:
    """Each rank's arguments go in a message of their own, and then one call goes to all ranks. So
    it fails as any does: with the rank where that began, though the others wait for that one."""

    def __init__(self, actors: Any, method: str) -> None:
        self._actors, self._method = actors, method
        self._id = instance.here().link.new_id()
        self._given: list[tuple[int, Future[None]]] = []
        self.late: list[Arguments] = []
        self._is_sent = threading.Event()
        self._results: list[Future[Any]] = []
        self._error: BaseException | None = None

    def _give(self, rank: int, arguments: Arguments) -> None:
        sendable = {key: packed(value) for key, value in arguments.items()}
        self._given.append((rank, self._actors.slice(ranks=rank).give.call_one(self._id, sendable)))

    def give(self, each: Sequence[Arguments]) -> None:
        for rank, arguments in enumerate(each):
            late = {
                k: x for k, x in arguments.items() if isinstance(x, Reference | DataProtoFuture)
            }
            self.late.append(late)
            self._give(rank, {key: x for key, x in arguments.items() if key not in late})

    def send(self) -> None:
        wholes: dict[int, Any] = {}
        late, self.late = self.late, []
        for rank, arguments in enumerate(late if any(late) else []):
            self._give(rank, {key: _fetched(x, wholes) for key, x in arguments.items()})
        run = self._actors.run
        stream = run._request((self._method, self._id, 1 + any(late)), {}, Source)
        call = Gathered(stream.inbox, stream.describe)
        finish = functools.partial(_result, run._callee, self._given)
        self._results = [Future(_OwnReply(call, rank), finish) for rank in range(len(late))]
        self._is_sent.set()

    def abandon(self, error: BaseException) -> None:
        self._error = error
        self._is_sent.set()
        with contextlib.suppress(ConnectionError):
            self._actors.drop.call(self._id)

    def _raise(self) -> None:
        assert self._error is not None
        raise self._error

    def settle(self, rank: int, timeout: float | None) -> Callable[[], Any] | None:
        began = time.monotonic()
        if not self._is_sent.wait(timeout):
            return None
        if self._error is not None:
            return self._raise
        result = self._results[rank]
        try:
            result._settle(timeout and max(0, timeout - (time.monotonic() - began)))
        except TimeoutError:
            return None
        return result._outcome


def _result(callee: Any, given: list[tuple[int, Future[None]]], replies: list[wire.Reply]) -> Any:
    try:
        callee.check(replies)
    except ActorError as error:
        for rank, receipt in given:
            if rank in error.ranks:
                receipt.get()  # If its arguments did not unpickle, that is the cause.
        raise
    return callee.value(replies)


def _send_in_turn(mesh: int) -> None:
    while True:
        with _lock:
            if not _queues[mesh]:
                del _queues[mesh]
                return
            next_call = _queues[mesh].popleft()
        try:
            next_call.send()
        except Exception as error:
            next_call.abandon(error)


def call(actors: Any, method: str, each: Sequence[Arguments]) -> list[Reference]:
    """`each` has the arguments of each rank of `actors`."""
    new, mesh = _Call(actors, method), actors._target.id
    try:
        new.give(each)
        with _lock:
            if any(new.late) and mesh not in _queues:
                threading.Thread(None, _send_in_turn, "viceroy-verl", [mesh], daemon=True).start()
                _queues[mesh] = collections.deque()
            if is_queued := mesh in _queues:
                _queues[mesh].append(new)
        if not is_queued:
            new.send()
    except BaseException as error:
        new.abandon(error)
        raise
    return [Reference(functools.partial(new.settle, rank)) for rank in range(len(each))]
