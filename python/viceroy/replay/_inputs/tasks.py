"""The order in which an actor's asyncio tasks resume: written down live, and imposed in a replay.

The task of message n has the number 2n, and the nth task that the actor makes has 2n + 1. A
message's own record stands for the first resumption of its task.
"""

import asyncio
import sys
import time
from collections.abc import Callable, Coroutine, Generator
from typing import TYPE_CHECKING, Any

from viceroy.replay._format import records
from viceroy.replay._inputs import taps
from viceroy.replay._inputs.journal import current
from viceroy.replay._state.progress import Progress

if TYPE_CHECKING:
    from viceroy.replay._play.player import Player

_SPINS = 20  # Turns of the loop within which a chain of callbacks reaches a task.
_SECONDS_FOR_THREADS = 60


class _Wrapped(Coroutine[Any, Any, Any]):
    """Looks like the coroutine inside it, to asyncio and to debuggers."""

    def __init__(self, inner: Any, number: int | None, owner: Any) -> None:
        self._inner, self.number, self._owner = inner, number, owner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __await__(self) -> Generator[Any, None, Any]:
        raise RuntimeError("only its task runs this coroutine")

    def close(self) -> None:
        self._inner.close()


def _wrap_tasks(loop: Any, progress: Progress, kind: type[_Wrapped], owner: Any) -> None:
    def make(loop: Any, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        name = getattr(coroutine, "__qualname__", "")
        if name == "Runner._handle_async":
            return asyncio.Task(kind(coroutine, None, owner), loop=loop, **options)
        if current.journal is None or name.startswith("Runner."):
            return asyncio.Task(coroutine, loop=loop, **options)
        progress.tasks_made += 1
        number = 2 * progress.tasks_made + 1
        progress.tasks[number] = coroutine
        task = asyncio.Task(kind(coroutine, number, owner), loop=loop, **options)
        task.add_done_callback(lambda _: progress.tasks.pop(number, None))
        return task

    def run_in_executor(executor: Any, func: Any, *args: Any) -> asyncio.Future[Any]:
        """Awaiting it always suspends. Python 3.14's does not if the thread is quick."""
        later: asyncio.Future[Any] = loop.create_future()
        inner = type(loop).run_in_executor(loop, executor, func, *args)
        asyncio.futures._chain_future(inner, later)  # type: ignore[attr-defined]
        return later

    loop.set_task_factory(make)
    if sys.version_info >= (3, 13):
        loop.run_in_executor = run_in_executor


class _Noted(_Wrapped):
    def _note(self, thrown: bool) -> None:
        progress, resumed = self._owner
        if self.number is None:
            self.number = 2 * progress.messages
        else:
            resumed(self.number, thrown)

    def send(self, value: Any) -> Any:
        self._note(False)
        return self._inner.send(value)

    def throw(self, error: Any, *rest: Any) -> Any:
        self._note(True)
        return self._inner.throw(error, *rest)


def note_order(loop: Any, progress: Progress, resumed: Callable[[int, bool], None]) -> None:
    """Calls `resumed(number, thrown)` each time that a task goes on."""
    _wrap_tasks(loop, progress, _Noted, (progress, resumed))
    loop.time = taps.tap("time.monotonic", time.monotonic)  # So that deadlines are inputs.


class _Gated(_Wrapped):
    """Each time its task wakes, it waits at a gate until the trace says that its turn has come."""

    gate: Any = None
    thrown: BaseException | None = None

    def send(self, value: Any) -> Any:
        loop: ReplayLoop = self._owner
        if self.number is None:
            self.number = 2 * loop.player.progress.messages
        elif loop.admitted is self:
            loop.admitted = None
            loop.player.take()
        else:
            self.gate = loop.create_future()
            self.gate._asyncio_future_blocking = True
            loop.waiting[self.number] = self
            return self.gate
        thrown, self.thrown = self.thrown, None
        return self._inner.send(None) if thrown is None else self._inner.throw(thrown)

    def throw(self, error: Any, *rest: Any) -> Any:
        self.thrown = error
        return self.send(None)


class ReplayLoop(asyncio.SelectorEventLoop):
    """Its clock is the recorded one, so sleeps take no time and timers fire in the same order."""

    def __init__(self, player: "Player") -> None:
        super().__init__()
        self.player = player
        self.waiting: dict[int, _Gated] = {}
        self.admitted: _Gated | None = None
        self._now = 0.0
        self._spins, self._taken, self._since = 0, -1, 0.0
        self.time = taps.tap("time.monotonic", lambda: self._now)  # type: ignore[method-assign]
        _wrap_tasks(self, player.progress, _Gated, self)
        self.set_exception_handler(self._unless_unwinding)

    def _unless_unwinding(self, loop: Any, context: dict[str, Any]) -> None:
        if isinstance(context.get("exception"), Exception) and not self.player.unwinding:
            self.default_exception_handler(context)

    def advance(self) -> None:
        """Runs until the tape has moved."""
        taken = self.player.tape.taken
        while self.player.tape.taken == taken and not self.player.unwinding:
            self.stop()
            self.run_forever()

    def _run_once(self) -> None:
        if self.player.unwinding:
            raise self.player.unwinding
        if self.player.tape.taken != self._taken:
            self._spins, self._taken, self._since = 0, self.player.tape.taken, time.monotonic()
        self._spins += 1
        if self.admitted is None:
            self._admit_next()
        self.call_soon(lambda: None)  # No timer is worth waiting for.
        super()._run_once()  # type: ignore[misc]

    def _admit_next(self) -> None:
        record = self.player.tape.peek()
        if record and record[0] == records.RESUME:
            number, thrown, now = records.RESUMPTION.unpack(record[1][0])
            task = self.waiting.get(number)
            ready = task is not None and (task.thrown is not None) == thrown
            # The clock waits for the callbacks, lest a timeout overtake a result that beat it.
            if ready or self._spins >= _SPINS:
                self._now = max(self._now, now)
            if ready:
                self.admitted = self.waiting.pop(number)
                if not self.admitted.gate.done():
                    self.admitted.gate.set_result(None)
                return
        if self._spins > 2 * _SPINS:
            threads = self._default_executor is not None  # type: ignore[attr-defined]
            if not threads or time.monotonic() > self._since + _SECONDS_FOR_THREADS:
                self.player.stalled()
            time.sleep(0.002)
