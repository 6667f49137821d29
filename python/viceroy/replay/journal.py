"""What the taps talk to: a recorder in a live actor, a player in a replay."""

import abc
import os
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from viceroy.collectives import Collective, Rendezvous


class Journal(abc.ABC):
    """The side of one actor's inputs that differs between recording and replaying."""

    @abc.abstractmethod
    def input[T](self, name: str, fetch: Callable[[], T], draws: bool = False) -> T:
        """What `fetch` returns or raises; a replay does not call it. With `draws`, it may use the
        global random generators."""

    @abc.abstractmethod
    async def awaited_input[T](self, name: str, fetch: Callable[[], Awaitable[T]]) -> T: ...

    @abc.abstractmethod
    def variable(self, name: str, value: str | None, own: bool) -> str | None:
        """The environment variable that is `value` here, read by `own` code or by a library."""

    @abc.abstractmethod
    def reading(self, path: str) -> None:
        """The actor is about to open a file to read it."""

    @abc.abstractmethod
    def step(self, optimizer: Any, frame: FrameType) -> None:
        """An iteration of a training loop has ended. `optimizer` may be None."""

    @abc.abstractmethod
    def collective(self, collective: Collective) -> None:
        """Before the backend sees it. To be given its outputs, or its error, put a function of the
        collective and the error in `collective.notes[Journal]`."""

    @abc.abstractmethod
    def joined(self, rendezvous: Rendezvous, error: BaseException | None) -> None:
        """`init_process_group` has found its peers, or failed to."""


class _Current(threading.local):
    #: Set on an actor's thread, except within an input or Viceroy's own work.
    journal: Journal | None = None


current = _Current()


@contextmanager
def journal_set_to(journal: Journal | None) -> Iterator[None]:
    previous, current.journal = current.journal, journal
    try:
        yield
    finally:
        current.journal = previous


# A forked child shares the log's mapping, and must not write to it.
os.register_at_fork(after_in_child=lambda: setattr(current, "journal", None))
