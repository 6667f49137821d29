"""SIGINT in the kernel: ignoring it, putting it off, and seeing that it arrives.

Python's own handler only sets a flag, which the main thread looks at between instructions and when
a system call is interrupted. A signal that goes to another thread, or comes just before the main
thread blocks, therefore does nothing until that wait ends. A user at a terminal presses Ctrl-C
again, but a client waits for ever.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator

# Ignored by default, and of no use to programs. `kernel/server.cpp` sends it too.
_NUDGE = signal.SIGURG


class Watcher:
    """Breaks the main thread's waits after an interrupt, until that has run its handlers."""

    def __init__(self) -> None:
        self._signals, self._wakeup = os.pipe()
        os.set_blocking(self._wakeup, False)
        self._handled = False
        # Handlers run in the order of their numbers, so SIGINT's has run before this one.
        signal.signal(_NUDGE, lambda number, frame: setattr(self, "_handled", True))
        threading.Thread(target=self._watch, name="viceroy-interrupts", daemon=True).start()

    def resume(self) -> None:
        """A cell's event loop may have borrowed the descriptor. One that still has it keeps it."""
        other = signal.set_wakeup_fd(self._wakeup, warn_on_full_buffer=False)
        if other not in (-1, self._wakeup):
            signal.set_wakeup_fd(other)

    def _watch(self) -> None:
        main = threading.main_thread().ident or 0
        while signals := os.read(self._signals, 4096):
            self._handled = signal.SIGINT not in signals
            pause = 0.01
            while not self._handled:
                signal.pthread_kill(main, _NUDGE)
                time.sleep(pause)
                pause = min(2 * pause, 1)


def ignore() -> None:
    # Child processes would inherit SIG_IGN.
    signal.signal(signal.SIGINT, lambda number, frame: None)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """An interrupt of the main thread meanwhile takes effect at the end."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught = []
    previous = signal.signal(signal.SIGINT, lambda number, frame: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if caught:
            signal.raise_signal(signal.SIGINT)
