"""A result that can be waited for or awaited."""

import asyncio
import time
import warnings
from collections.abc import Callable, Generator
from typing import Any

from viceroy._runtime.core import instance
from viceroy._runtime.core.waiting import Source
from viceroy._runtime.messages.wire import Reply

type Steps[R] = Generator[Source, list[Reply], R]
"""Work that yields each source that it must wait for, and is sent its replies."""

_PENDING: Any = object()


class Future[R]:
    """The result of a call or a stop. It can be read any number of times, and a timeout or an
    interrupt leaves it usable."""

    __slots__ = ("__weakref__", "_error", "_finish", "_source", "_steps", "_value")

    def __init__(self, source: Source | None, finish: Callable[[list[Reply]], R]) -> None:
        self._source = source
        self._finish = finish
        self._steps: Steps[R] | None = None
        self._value: R = _PENDING
        self._error: Exception | None = None

    @staticmethod
    def _of[T](steps: Steps[T]) -> "Future[T]":
        """Runs `steps` once the future is waited for."""
        future: Future[T] = Future(None, lambda replies: _PENDING)
        future._steps = steps
        return future

    def _advance(self, replies: list[Reply] | None) -> None:
        """Takes the replies of the present source. Then the future is settled, or has another."""
        try:
            if self._steps is None:
                self._value = self._finish(replies or [])
            else:
                self._source = self._steps.send(replies)  # type: ignore[arg-type]
                return
        except StopIteration as done:
            self._value = done.value
        except Exception as error:
            self._error = error
        self._source = self._steps = None

    def _pending(self) -> Source | None:
        if self._source is None and self._value is _PENDING and self._error is None:
            self._advance(None)
        return self._source

    def _outcome(self) -> R:
        if self._error is not None:
            raise self._error.with_traceback(None)
        return self._value

    def _settle(self, timeout: float | None) -> None:
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"a timeout is a number of seconds from 0, not {timeout}")
        link = instance.here().link
        deadline = None if timeout is None else time.monotonic() + timeout
        source = self._source or self._pending()
        while source is not None:
            left = None if deadline is None else max(0, deadline - time.monotonic())
            replies = link.wait(source, left) if source.observed else source.wait(left, None)
            if self._source is source:  # Unless another thread has got further.
                if replies is None:
                    raise TimeoutError(f"no result after {timeout:g} s")
                self._advance(replies)
            source = self._source

    def get(self, timeout: float | None = None) -> R:
        """Blocks for the result. Raises `TimeoutError` after `timeout` seconds."""
        if asyncio._get_running_loop() is not None and not instance.constructing():
            warnings.warn(
                "Future.get() blocks the running event loop; use `await` in async code",
                stacklevel=2,
            )
        self._settle(timeout)
        return self._value if self._error is None else self._outcome()

    result = get

    def exception(self, timeout: float | None = None) -> Exception | None:
        """What `get` would raise, its timeout included."""
        try:
            self._settle(timeout)
        except TimeoutError as error:
            return error
        return self._error

    async def _wait(self) -> R:
        link = instance.here().link
        while (source := self._pending()) is not None:
            replies = await (
                link.wait_async(source) if source.observed else source.wait_async(None)
            )
            if self._source is source:
                self._advance(replies)
        return self._outcome()

    def __await__(self) -> Generator[Any, None, R]:
        return self._wait().__await__()

    def as_asyncio(self) -> asyncio.Future[R]:
        """A future of the running loop, with the same result."""
        return asyncio.get_running_loop().create_task(self._wait())

    def _as_steps(self) -> Steps[R]:
        """For `yield from` in the steps of another future."""
        while (source := self._pending()) is not None:
            self._advance((yield source))
        return self._outcome()

    def __reduce__(self) -> Any:
        raise TypeError("a Future cannot be sent; send its result, or pass a Port")


def ready[R](value: R) -> Future[R]:
    return Future(None, lambda replies: value)
