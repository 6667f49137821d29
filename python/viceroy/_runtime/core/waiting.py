"""What a future waits for: the replies to a call, or the next value of a stream or a channel."""

import itertools
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Hashable

from viceroy import config
from viceroy._native.node import Inbox, Mailbox
from viceroy._runtime.core import hooks
from viceroy._runtime.core.awaiting import until_ready
from viceroy._runtime.messages import wire
from viceroy._runtime.messages.wire import Reply

_TICK = 1.0
_ALL = 1 << 62
_BRIEF = 0.02  # Seconds. A much shorter sleep would need a timer interrupt of its own.

next_moment = itertools.count(1).__next__
"""Orders the waits and the reads of this process."""
waits: set["Wait"] = set()
"""Those that are in progress."""
channels: "weakref.WeakValueDictionary[int, ChannelSource]" = weakref.WeakValueDictionary()
"""Those that this process has open, by their port."""


def _waiter(mailbox: Mailbox | None) -> Hashable:
    """An actor is known by its mailbox, and other code by its thread."""
    return threading.get_ident() if mailbox is None else mailbox


class Source:
    """Replies arriving at an inbox."""

    observed = True
    """False for control traffic, which bypasses the actor's link."""

    def __init__(self, inbox: Inbox, describe: Callable[[], hooks.CallInfo] | None) -> None:
        self.inbox = inbox
        self.describe = describe

    def poll(self, seconds: float) -> list[Reply] | None:
        """Waits that long at most, and returns what there is to give, if anything."""
        return self.inbox.take(seconds, 1) or None

    def patience(self) -> float:
        """How long `poll` may be left uncalled while the inbox is quiet."""
        return _TICK

    def answered(self) -> int:
        return 0

    def wait(self, timeout: float | None, mailbox: Mailbox | None) -> list[Reply] | None:
        """None at the timeout. Meanwhile the status of `mailbox`'s actor shows the wait."""
        with Wait(self, timeout, mailbox) as wait:
            while (replies := self.poll(wait.next_slice())) is None and wait.goes_on():
                pass
            return replies

    async def wait_async(self, mailbox: Mailbox | None) -> list[Reply]:
        with Wait(self, None, mailbox) as wait:
            while (replies := self.poll(0)) is None:
                await until_ready(self.inbox, wait.next_slice())
                wait.goes_on()
            return replies


class ChannelSource(Source):
    """The values of a channel. Until another reads it, its reader is the one that opened it."""

    def __init__(self, inbox: Inbox, mailbox: Mailbox | None) -> None:
        super().__init__(inbox, None)
        self._note_read(mailbox)
        channels[inbox.port[3]] = self

    def _note_read(self, mailbox: Mailbox | None) -> None:
        self.reader, self.last_read = _waiter(mailbox), next_moment()

    def wait(self, timeout: float | None, mailbox: Mailbox | None) -> list[Reply] | None:
        self._note_read(mailbox)
        return super().wait(timeout, mailbox)

    async def wait_async(self, mailbox: Mailbox | None) -> list[Reply]:
        self._note_read(mailbox)
        return await super().wait_async(mailbox)


class Gathered(Source):
    """All the replies to a call.

    Peers of a rank that raised may wait for it for ever in a collective, so after a failure the
    rest are given only a short grace, and after a death none."""

    _give_up = math.inf

    def __init__(self, inbox: Inbox, describe: Callable[[], hooks.CallInfo] | None) -> None:
        self.inbox = inbox
        self.describe = describe
        self.replies: list[Reply] = []

    def wait(self, timeout: float | None, mailbox: Mailbox | None) -> list[Reply] | None:
        """Most calls are answered before anything could ask who waits, so no `Wait` is made until
        a moment has passed. An actor's status must show even a brief one."""
        brief = _BRIEF if mailbox is None and (timeout is None or timeout >= _TICK) else 0
        try:
            if (replies := self.poll(brief)) is not None:
                return replies
        except KeyboardInterrupt:
            with Wait(self, timeout, mailbox):
                raise
        return super().wait(timeout, mailbox)

    def poll(self, seconds: float) -> list[Reply] | None:
        arrived = self.inbox.take(seconds, _ALL)
        self.replies += arrived
        if len(self.replies) == self.inbox.expected:
            return self.replies
        if arrived and (worst := max((outcome for _, outcome, _ in arrived))):
            grace = 0 if worst >= wire.DEAD else config.seconds("error_grace")
            self._give_up = time.monotonic() + grace
        return self.replies if time.monotonic() >= self._give_up else None

    def patience(self) -> float:
        return _TICK if self._give_up == math.inf else min(_TICK, self._give_up - time.monotonic())

    def answered(self) -> int:
        return len(self.replies)


class Complete(Gathered):
    """All the replies, however many are failures."""

    reminder: tuple[float, Callable[[], None]] | None = None
    """A time, and what a wait that is still going on then calls once."""

    def poll(self, seconds: float) -> list[Reply] | None:
        if (reminder := self.reminder) and time.monotonic() >= reminder[0]:
            self.reminder = None
            reminder[1]()
        self.replies += self.inbox.take(seconds, _ALL)
        return self.replies if len(self.replies) == self.inbox.expected else None


class Wait:
    """One wait for a source. It tells the plugins when that grows long, or is interrupted."""

    _probes: dict[Hashable, int] | None = None

    def __init__(self, source: Source, timeout: float | None, mailbox: Mailbox | None) -> None:
        self.source = source
        self.waiter = _waiter(mailbox)
        self.begun = next_moment()
        self._mailbox = mailbox
        self._start = self._told = time.monotonic()
        self._deadline = math.inf if timeout is None else self._start + timeout
        self._call: hooks.CallInfo | None = None

    def is_new_probe(self, sender: Hashable, serial: int) -> bool:
        """So that each passes a wait once. See backpressure.py."""
        if self._probes is None:
            self._probes = {}
        is_new = serial > self._probes.get(sender, 0)
        if is_new:
            self._probes[sender] = serial
        return is_new

    def __enter__(self) -> "Wait":
        waits.add(self)
        if self._mailbox is not None:
            self.source.inbox.show_wait(self._mailbox)
        return self

    def next_slice(self) -> float:
        return min(self.source.patience(), self._deadline - time.monotonic())

    def goes_on(self) -> bool:
        now = time.monotonic()
        if now - self._told >= _TICK and (call := self._described()):
            self._told = now
            if call.answered < call.expected:
                hooks.run("waiting", call, now - self._start)
        return now < self._deadline

    def _described(self) -> hooks.CallInfo | None:
        if self._call is None and self.source.describe is not None:
            self._call = self.source.describe()
        if self._call is not None:
            self._call.expected = self.source.inbox.expected
            self._call.answered = self.source.answered()
        return self._call

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        waits.discard(self)
        if self._mailbox is not None:
            self.source.inbox.show_wait(None)
        if self._call is not None:
            hooks.run("waited", self._described())
        if kind is KeyboardInterrupt and (call := self._described()):
            hooks.run("interrupted", call)


os.register_at_fork(after_in_child=waits.clear)
